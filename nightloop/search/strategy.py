"""Whose turn it is."""

from itertools import count
from statistics import fmean

from nightloop.runs.history import History
from nightloop.runs.leaderboard import TRUSTED_SEEDS
from nightloop.runs.records import candidate_id
from nightloop.runs.space import starting_params
from nightloop.search.chains import walk
from nightloop.search.proposal import Proposal, Proposer, Situation, new_candidate
from nightloop.search.tpe import tune

PROPOSERS: dict[str, Proposer] = {"mcmc": walk, "optuna": tune}
REPEAT_SHARE = 1 / 3


def propose(situation: Situation) -> Proposal | None:
    if proposal := _start(situation):
        return proposal
    history, strategy = situation.history, situation.config.search.strategy
    turns = {name: 0 for name in PROPOSERS if strategy in (name, "auto")}
    repeats = 0
    for trial in history.trials.values():
        repeats += trial.proposer == "repeat"
        if trial.proposer in turns:
            turns[trial.proposer] += 1
    # Repeats are paced, unless the leader seems to have reached the target: then they decide the search.
    paced = repeats + 1 <= REPEAT_SHARE * (sum(turns.values()) + repeats + 1)
    first = [_repeat] if paced or target_reached(history, situation.config.target, seeds=1) else []
    order = [*first, *(PROPOSERS[name] for name in sorted(turns, key=turns.__getitem__))]
    return next(filter(None, (proposer(situation) for proposer in order)), None)


def _start(situation: Situation) -> Proposal | None:
    params = starting_params(situation.config.space)
    for name, setting in situation.starts:
        if candidate_id(setting.id, params) not in situation.history.candidates:
            return Proposal(new_candidate(situation, setting, params, "start", name), "start")
    return None


def _repeat(situation: Situation) -> Proposal | None:
    leader = situation.history.leader()
    if leader is None or len(situation.history.trials_of(leader.id)) >= TRUSTED_SEEDS:
        return None
    return Proposal(leader, "repeat")


def target_reached(history: History, target: float | None, seeds: int = TRUSTED_SEEDS) -> bool:
    if target is None or (leader := history.leader()) is None:
        return False
    scores = history.scores(leader.id)
    return len(scores) >= seeds and fmean(scores) <= target


def next_seed(history: History, candidate: str, search_seed: int) -> int:
    """Every candidate meets the same seeds in the same order, so that none gets easier batches."""
    used = {trial.seed for trial in history.trials_of(candidate)}
    return next(seed for seed in count(search_seed) if seed not in used)
