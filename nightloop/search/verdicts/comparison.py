"""`nightloop compare`: every arm runs on the same fresh seeds, and is compared with the first, seed by seed."""

from dataclasses import replace

from nightloop.runs.ledger.comparison import Entry, entries_of, seeds_of
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Role
from nightloop.search.design import Design
from nightloop.search.proposal import Proposal, Situation, proposal_of


def next_trial(seeds: int, situation: Situation) -> Proposal | None:
    """The next trial of a comparison of the start candidates on `seeds` seeds.

    They run seed by seed, and within a seed in random order, so that a slow minute is spread over the arms.
    """
    history = situation.history
    for seed in seeds_of(history, situation.config.search.seed, seeds):
        shuffled = situation.rng("compare", seed).sample(situation.starts, len(situation.starts))
        for name, design in shuffled:
            if all(trial.seed != seed for trial in history.trials_of(design.id)):
                return replace(proposal_of(situation, design, Role.COMPARE, name), seed=seed)
    return None


def results(history: History, arms: list[tuple[str, Design]], search_seed: int, seeds: int) -> list[Entry]:
    """A row for each arm. All but the first have their difference from the first."""
    return entries_of(history, [(name, design.id) for name, design in arms], search_seed, seeds)
