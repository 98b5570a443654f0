"""The grafts that are offered to `auto`: parts of one model, on a leader that lacks them.

The surrogate cannot know that a part is good before a trial has had it, or that it is good in another family. So a
part that has proved itself elsewhere raises a graft's rating, until the host's family has tried it.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nightloop.models.setting import Setting
from nightloop.runs.ledger.records import Candidate
from nightloop.search.design import Design
from nightloop.search.proposal import Situation
from nightloop.search.proposers.families import Family, family_of
from nightloop.search.proposers.features import setting_features
from nightloop.search.proposers.observations import BEST_KEPT, LATEST_KEPT
from nightloop.search.proposers.offers import Offer, RatedOffer, rate
from nightloop.search.proposers.surrogate import Surrogate
from nightloop.search.proposers.walk_offers import best_of_each_setting, favouring_the_front
from nightloop.search.walk.grafts import additions, differences, graft
from nightloop.search.walk.names import SIZES

PROPOSER = "graft"
HOSTS = 3
"""Onto how many of the leading settings parts are grafted."""
LINEAGES = 6
WINS = 4
"""Parts come from the best of so many lineages, and from so many of the edits that gained most."""
BEST_READ = 64
LATEST_READ = 32
"""Those are looked for among so many of the best candidates, and of the latest."""
RANDOM_GRAFTS = 12
PROMISE = 2.0
"""In a promising graft, each untried feature adds so many times the improvement that the surrogate expects."""


@dataclass(frozen=True, kw_only=True)
class _Donor:
    """A setting from which parts may be taken."""

    name: str
    setting: Setting
    loss: float | None = None
    """None for one that is known to be good, whatever the host."""
    parts: Sequence[str] | None = None
    """The names that it gives. None stands for all."""

    def promises(self, hosts_loss: float | None) -> bool:
        return self.loss is None or hosts_loss is None or self.loss < hosts_loss


def graft_offers(situation: Situation, surrogate: Surrogate) -> list[RatedOffer]:
    """For the leader, each promising donor's parts in bundles. For it and the runners-up, some parts at random."""
    moves = situation.moves
    hosts = [host for host in best_of_each_setting(surrogate.leaders, HOSTS) if not host.code]
    donors = [*_untried_anchors(situation), *_wins(situation), *_lineage_leaders(situation)]
    if not hosts or not donors:
        return []

    tried = _features_tried(situation)
    offers = []
    bonuses = []
    for host, donor, names in _choices(situation, hosts, donors):
        setting = graft(moves, _setting_of(situation, host), donor.setting, names)
        design = Design(setting, situation.within_space(host.params))
        if setting.id != host.setting_id:
            offers.append(Offer(design=design, proposer=PROPOSER, parent=host, donor=donor.name))
            untried = _features(situation, setting) - tried[family_of(design)]
            is_promising = donor.promises(situation.history.loss(host.id))
            bonuses.append(math.log1p(PROMISE * len(untried)) if is_promising else 0.0)
    rated = rate(surrogate, offers)
    return [RatedOffer(offer, rating + bonus) for (offer, rating), bonus in zip(rated, bonuses, strict=True)]


def _choices(
    situation: Situation, hosts: list[Candidate], donors: list[_Donor]
) -> Iterator[tuple[Candidate, _Donor, list[str]]]:
    """Each graft to try, as its host, its donor and the names that it takes."""
    leader = hosts[0]
    for donor in donors:
        names = _parts_for(situation, leader, donor)
        if donor.parts is None:
            yield leader, donor, additions(situation.moves, _setting_of(situation, leader), donor.setting)
        if donor.promises(situation.history.loss(leader.id)):
            yield leader, donor, names
            yield leader, donor, [name for name in names if name in SIZES]

    rng = situation.rng(PROPOSER, len(situation.history.trials))
    for _ in range(RANDOM_GRAFTS):
        host = favouring_the_front(hosts, rng)
        donor = favouring_the_front(donors, rng)
        yield host, donor, _some_of(_parts_for(situation, host, donor), rng)


def _parts_for(situation: Situation, host: Candidate, donor: _Donor) -> list[str]:
    """The names at which the donor has something to give to the host."""
    names = differences(situation.moves, _setting_of(situation, host), donor.setting)
    return [name for name in names if donor.parts is None or name in donor.parts]


def _some_of(names: list[str], rng: random.Random) -> list[str]:
    """One, two or three of the names, as far as there are so many."""
    return rng.sample(names, min(len(names), rng.randint(1, 3)))


def _features_tried(situation: Situation) -> dict[Family, set[str]]:
    """For each family, the features that its best and its latest candidates have. Those in flight are among them."""
    tried: dict[Family, set[str]] = defaultdict(set)
    for candidate in situation.history.best_and_latest(BEST_KEPT, LATEST_KEPT):
        design = situation.moves.design(candidate)
        if isinstance(design.setting, Setting):
            tried[family_of(design)] |= _features(situation, design.setting)
    return tried


def _features(situation: Situation, setting: Setting) -> set[str]:
    return set(setting_features(setting, situation.config.lm.context))


def _untried_anchors(situation: Situation) -> Iterator[_Donor]:
    """The anchors that are known to be good. One that is a start candidate has to go by its score."""
    starts = {name for name, _ in situation.starts}
    for name, setting in situation.moves.donors.items():
        if name not in starts:
            yield _Donor(name=name, setting=setting)


def _wins(situation: Situation) -> Iterator[_Donor]:
    """The edits of a setting that gained most over their parents."""
    history = situation.history
    wins = []
    for child in history.best_and_latest(BEST_READ, LATEST_READ):
        parent = history.candidates.get(child.parent or "")
        if parent is None or parent.setting_id == child.setting_id or parent.code or child.code:
            continue
        loss = history.loss(child.id)
        parents_loss = history.loss(parent.id)
        if loss is not None and parents_loss is not None and loss < parents_loss:
            wins.append((parents_loss - loss, parent, child))

    for _, parent, child in sorted(wins, key=lambda win: -win[0])[:WINS]:
        setting = _setting_of(situation, child)
        edited = differences(situation.moves, _setting_of(situation, parent), setting)
        yield _Donor(name=child.name, setting=setting, parts=edited)


def _lineage_leaders(situation: Situation) -> list[_Donor]:
    """The best descendant of each start candidate, or that candidate itself, best first."""
    history = situation.history
    starts = [history.candidates[start] for start in situation.start_ids if start in history.candidates]
    losses = {}
    for candidate in (*history.best_and_latest(BEST_READ, LATEST_READ), *starts):
        loss = history.loss(candidate.id)
        if loss is not None and not candidate.code:
            losses[candidate.id] = loss

    by_start: dict[str, _Donor] = {}
    for candidate_id, loss in sorted(losses.items(), key=lambda entry: entry[1]):
        candidate = history.candidates[candidate_id]
        donor = _Donor(name=candidate.name, setting=_setting_of(situation, candidate), loss=loss)
        by_start.setdefault(history.lineage(candidate)[0].id, donor)
    return list(by_start.values())[:LINEAGES]


def _setting_of(situation: Situation, candidate: Candidate) -> Setting:
    setting = situation.moves.design(candidate).setting
    assert isinstance(setting, Setting)
    return setting
