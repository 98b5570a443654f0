"""Recall, which looks up what followed the last few tokens before: earlier in the sequence, and in the training text.

A suffix is the last few tokens up to a position, and its order is their number. A follower is a token that came next
after an earlier occurrence of that suffix. In shapes, O is the orders, F a position's followers and G their groups.
"""

from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nightloop.kernels.native import tuned
from nightloop.models.modules.attention import extend_caches
from nightloop.models.modules.hashing import HASH_PRIME, hash_multipliers
from nightloop.models.modules.parts import Context, State, exact, unit_rms

NO_FOLLOWER = -1
PLACE_TOKENS = 8
"""A place in the training text is known by its last so many tokens. No order is higher."""
TOKEN_BITS = 20
CHECK_BITS = 16
PLACE_BITS = 27
"""An entry of the memory is one integer. From the top down, it has a place, a check of its suffix, and a follower."""


@tuned("recall")
def suffix_hashes(ids: Tensor, multipliers: Tensor) -> Tensor:
    """Hash the suffixes of each of ids [B, T], into [B, T, len(multipliers)]. The one of order n is at index n - 1."""
    longest = len(multipliers)
    latest_first = F.pad(ids + 1, (longest - 1, 0)).unfold(1, longest, 1).flip(-1)
    return (latest_first * multipliers).cumsum(-1) % HASH_PRIME


@tuned("recall")
def latest_followers(hashes: Tensor, ids: Tensor, count: int) -> Tensor:
    """For hashes [B, T, O], give the followers of their `count` latest earlier occurrences, as [B, T, O, count]."""
    # A stable sort puts each occurrence right after the one before it.
    hashes, positions = hashes.mT.sort(stable=True)  # [B, O, T]
    next_ids = ids.roll(-1, dims=1)[:, None].expand_as(positions).gather(2, positions)

    def preceding(values: Tensor) -> Tensor:
        return F.pad(values, (count, 0), value=-1).unfold(2, count, 1)[:, :, :-1].flip(-1)

    followers = preceding(next_ids).where(preceding(hashes) == hashes[..., None], NO_FOLLOWER)
    unsorted = followers.scatter(2, positions[..., None].expand_as(followers), followers)
    return unsorted.transpose(1, 2)


@tuned("recall")
def remembered_followers(entries: Tensor, hashes: Tensor, places: Tensor, skip_own: bool) -> Tensor:
    """Read the followers [B, T, O, slots] of hashes [B, T, O] from a memory's entries [rows, slots].

    A position whose place [B, T] is negative gets none. With `skip_own`, none gets those from its own place.
    """
    row = entries[hashes % len(entries)]
    found = (row >> TOKEN_BITS) % 2**CHECK_BITS == suffix_check(hashes, len(entries))[..., None]
    places = places[..., None, None]
    found &= places >= 0
    if skip_own:
        found &= row >> (TOKEN_BITS + CHECK_BITS) != places
    return (row % 2**TOKEN_BITS).where(found, NO_FOLLOWER)


@tuned("recall")
def with_remembered(others: Tensor, entries: Tensor, hashes: Tensor, places: Tensor, skip_own: bool) -> Tensor:
    """Append the `remembered_followers` to other followers [B, T, F]."""
    return torch.cat([others, remembered_followers(entries, hashes, places, skip_own).flatten(2)], dim=2)


@tuned("recall")
def remember(entries: Tensor, hashes: Tensor, places: Tensor, next_ids: Tensor) -> Tensor:
    """Enter next_ids [B, T] into a memory's entries, as followers of hashes [B, T, O], and return the entries.

    Each slot keeps the largest entry that it is offered. As places are hashes, that is a fair sample of the text,
    whatever the order of reading, and text that is read again changes nothing.
    """
    rows, slots = entries.shape
    places = places[..., None]
    next_ids = next_ids[..., None]
    offered = places << (TOKEN_BITS + CHECK_BITS) | suffix_check(hashes, rows) << TOKEN_BITS | next_ids
    indices = hashes % rows * slots + (places + next_ids) % slots
    entries.view(-1).scatter_reduce_(0, indices.flatten(), offered.flatten(), "amax")  # a negative place never wins
    return entries


def suffix_check(hashes: Tensor, rows: int) -> Tensor:
    """Give what tells apart the suffixes that share a row of a memory. It is never 0, which is an empty slot's."""
    return hashes // rows % (2**CHECK_BITS - 1) + 1


@tuned("recall")
def follower_evidence(followers: Tensor, groups: Tensor, n_groups: int) -> Tensor:
    """Describe followers [B, T, F], which belong to `groups` [F], by two numbers for each group: [B, T, 2 G].

    The first is the log of 1 + how many the group has. The second is the log of 1 + the mean number of other
    followers, in any group, that are the same token as one of them.
    """
    found = followers != NO_FOLLOWER
    followers = followers.contiguous()
    in_order = followers.sort().values
    seconders = torch.searchsorted(in_order, followers, right=True) - torch.searchsorted(in_order, followers) - 1
    zeros = followers.new_zeros(*followers.shape[:2], n_groups)
    counts = zeros.index_add(2, groups, found.long())
    agreement = zeros.index_add(2, groups, seconders * found) / counts.clamp(min=1)
    return torch.cat([counts, agreement], dim=-1).log1p()


@tuned("projections")
def add_projected(x: Tensor, features: Tensor, weight: Tensor) -> Tensor:
    """Add to x [..., d] a linear map [d, n] of features [..., n]."""
    return x + F.linear(features.to(x.dtype), weight)


@tuned("projections")
def project_normed(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """Scale each vector of x [..., d] to a root mean square of 1, and map it linearly by weight [n, d] and bias [n]."""
    return F.linear(unit_rms(x, None, eps), weight) + bias


@tuned("recall")
def first_positions(history: Tensor, vocab_size: int, length: int) -> Tensor:
    """Say from which of the last `length` positions of history [B, S] on each token has been seen, as [B, V].

    A token that never occurs gets `length`.
    """
    positions = torch.arange(length - history.shape[1], length, device=history.device).clamp(min=0)
    never = history.new_full((len(history), vocab_size), length)
    return never.scatter_reduce_(1, history, positions.expand_as(history), "amin")


@tuned("favour")
def favour_followers(logits: Tensor, trust: Tensor, followers: Tensor, groups: Tensor, first_seen: Tensor) -> Tensor:
    """Mix followers [B, T, F] into logits [B, T, V], as far as `trust` [B, T, 2 G + 1] says.

    Trust has three parts. Each follower adds its group's bonus to its token's logit, and after the softmax, its
    group's share to the probability. The last is a bonus for every token v from position first_seen[b, v] on.
    """
    logits = exact(logits)
    n_groups = trust.shape[2] // 2
    bonus, log_share, bonus_if_seen = trust.to(logits.dtype).split([n_groups, n_groups, 1], dim=-1)
    found = followers != NO_FOLLOWER
    tokens = followers.clamp(min=0)
    seen = first_seen[:, None] <= torch.arange(logits.shape[1], device=logits.device)[:, None]

    logits = (logits + seen * bonus_if_seen).scatter_add(2, tokens, found * bonus.index_select(2, groups))
    weights = logits.softmax(-1).scatter_add(2, tokens, found * log_share.exp().index_select(2, groups))
    return (weights + 1e-30).log()


class Memory(nn.Module):
    """A hash table from the suffixes of the training text to a sample of their followers. Training fills it."""

    entries: Tensor
    order_indices: Tensor

    def __init__(self, *, memory_rows: int, memory_slots: int, memory_orders: list[int]) -> None:
        super().__init__()
        self.register_buffer("entries", torch.zeros(memory_rows, memory_slots, dtype=torch.long))
        self.register_buffer("order_indices", torch.tensor(memory_orders) - 1, persistent=False)

    def forward(self, others: Tensor, hashes: Tensor, context: Context) -> Tensor:
        """Append the followers of the context's ids to others [B, T, F], given the hashes of all their suffixes."""
        tokens_read = context.start + 1 + torch.arange(hashes.shape[1], device=hashes.device)
        places = hashes[..., PLACE_TOKENS - 1] % 2**PLACE_BITS
        places = places.where(tokens_read >= PLACE_TOKENS, -1)  # or there are too few to know the place by
        hashes = hashes.index_select(2, self.order_indices)
        # Text that is trained on twice must not find its own answers, or the model would trust the memory blindly.
        is_learning = self.training and context.auxiliary is not None
        followers = with_remembered(others, self.entries, hashes, places, is_learning)
        if is_learning:
            remember(self.entries, hashes[:, :-1], places[:, :-1], context.ids[:, 1:])
        return followers


class Recalled(NamedTuple):
    """What was looked up for a call's ids."""

    followers: Tensor
    history: Tensor
    """All the ids of the sequence so far."""


class Recall(nn.Module):
    """Tells the stream what the lookups found, and mixes their followers into the logits.

    Followers are trusted by groups. Each order has one for its latest follower, one for the older, and one in memory.
    The state is the ids that the next suffixes reach back to, and caches of all ids so far and of their suffixes.
    """

    rates: ClassVar[dict[str, tuple[float, float]]] = {"evidence": (0.3, 0), "trust": (0.25, 0)}
    multipliers: Tensor
    order_indices: Tensor
    groups: Tensor

    def __init__(
        self, *, d_model: int, head_width: int, recall: int, recall_orders: list[int], memory: Memory | None
    ) -> None:
        super().__init__()
        self.count = recall
        self.memory = memory
        sizes = ([1, recall - 1] if recall > 1 else [1]) * len(recall_orders)
        if memory:
            sizes += [memory.entries.shape[1]] * len(memory.order_indices)
        self.n_groups = len(sizes)
        constants = {
            "multipliers": hash_multipliers(PLACE_TOKENS, head=0, longest=PLACE_TOKENS),
            "order_indices": [order - 1 for order in recall_orders],
            "groups": [group for group, size in enumerate(sizes) for _ in range(size)],
        }
        for name, values in constants.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)

        self.evidence = nn.Parameter(0.006 * torch.randn(d_model, 2 * self.n_groups))
        self.trust = nn.Parameter(torch.zeros(2 * self.n_groups + 1, head_width))
        bonuses = [0.4 / size for size in sizes]
        log_shares = [-3.0] * self.n_groups
        self.usual_trust = nn.Parameter(torch.tensor([*bonuses, *log_shares, 0.5]))

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        ids = context.ids.long()  # an embedding takes int32 too
        batch, length = ids.shape
        recent, caches = state or (ids.new_full((batch, PLACE_TOKENS - 1), -1), None)  # -1 hashes to nothing
        recent = torch.cat([recent, ids], dim=1)
        hashes = suffix_hashes(recent, self.multipliers)[:, -length:]
        ordered_hashes = hashes.index_select(2, self.order_indices)
        (suffixes, history), caches = extend_caches(caches, 0, ordered_hashes, ids[..., None])
        history = history.squeeze(-1)
        followers = latest_followers(suffixes, history, self.count)[:, -length:].flatten(2)
        if self.memory:
            followers = self.memory(followers, hashes, context)
        context.recalled = Recalled(followers=followers, history=history)
        evidence = follower_evidence(followers, self.groups, self.n_groups)
        return add_projected(x, evidence, self.evidence), (recent[:, length:], caches)

    def mix(self, logits: Tensor, x: Tensor, recalled: Recalled) -> Tensor:
        """Mix what was recalled into the logits of the last positions, as far as their hidden states x trust it."""
        _, length, vocab_size = logits.shape
        first_seen = first_positions(recalled.history, vocab_size, length)
        trust = project_normed(x, self.trust, self.usual_trust)
        return favour_followers(logits, trust, recalled.followers[:, -length:], self.groups, first_seen)
