"""The trials of a test: pairs of one trial of the challenger and one of the champion, on a seed new to the challenger.

In a *borrowed* pair the champion's trial is one that it has run lately anyway, so the pair costs a single trial. The
other pairs run side by side, on a seed that is new to both, and show that the machine has not changed in between.
"""

from dataclasses import dataclass, replace

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Candidate, Role, Trial, Verdict
from nightloop.search.proposal import Proposal, Situation, unused_seed
from nightloop.search.verdicts.accounts import latest_trials
from nightloop.search.verdicts.champion import telling_trials

FEWEST_PAIRS = 3
"""No challenger wins on fewer pairs."""
MOST_PAIRS = 16
"""A test that is undecided after this many pairs ends, and the champion stays."""
TRIALS_PER_PAIR = 2
BORROWING_TURNS = (1, 2, 4, 5, 7, 8)
"""Which of a test's pairs are borrowed, if the champion has trials to lend."""
BORROWING_AGE = 32
"""A champion lends only trials that are among so many of the search's latest."""
SHORTEST_TEST = FEWEST_PAIRS * TRIALS_PER_PAIR
MOST_RESERVED = 24
"""The closing takes at most so many trials, and at most half of a search's."""


@dataclass(frozen=True, kw_only=True)
class Pair:
    """The two trials of a test on one seed. Each is None until it has been proposed."""

    challenger: Trial | None
    champion: Trial | None
    is_borrowed: bool

    @property
    def proposed(self) -> list[Trial]:
        return [trial for trial in (self.challenger, self.champion) if trial]

    @property
    def finished(self) -> bool:
        return all(trial and trial.state.finished for trial in (self.challenger, self.champion))


def pairs_of(history: History, verdict: Verdict) -> list[Pair]:
    """The pairs that the verdict's test has begun, in order.

    A pair is left out if one of its trials ran on other hardware or inputs. After such a change the test begins anew.
    """
    assert verdict.champion
    challenger_trials = {trial.seed: trial for trial in history.final_trials(verdict.challenger)}
    champion_trials = {trial.seed: trial for trial in history.final_trials(verdict.champion)}
    trials_before = history.verdicts[verdict.id - 2].trials
    pairs = []
    for seed in verdict.seeds:
        trial = champion_trials.get(seed)
        is_borrowed = trial is not None and (trial.proposer != Role.VERDICT or trial.id <= trials_before)
        pairs.append(Pair(challenger=challenger_trials.get(seed), champion=trial, is_borrowed=is_borrowed))
    return [pair for pair in pairs if all(map(history.is_comparable, pair.proposed))]


def seeds_to_borrow(history: History, challenger: Candidate, champion: Candidate) -> list[int]:
    """The seeds of the champion's recent trials that the challenger has not met, latest first."""
    met = {trial.seed for trial in history.trials_of(challenger.id)}
    recent = {trial.id for trial in latest_trials(history, BORROWING_AGE)}
    return [
        trial.seed
        for trial in reversed(telling_trials(history, champion))
        if trial.id in recent and trial.seed not in met and not trial.at_fault
    ]


def trials_for_pairs(history: History, challenger: Candidate, champion: Candidate, pairs: int) -> int:
    """How many trials the first so many pairs of a test would cost."""
    turns = [turn for turn in BORROWING_TURNS if turn <= pairs]
    borrowed = min(len(turns), len(seeds_to_borrow(history, challenger, champion)))
    return TRIALS_PER_PAIR * pairs - borrowed


def begin_test(situation: Situation, challenger: Candidate, champion: Candidate) -> Proposal:
    """The first trial of a new test, with the verdict that it opens."""
    history = situation.history
    verdict = Verdict(
        id=len(history.verdicts) + 1,
        challenger=challenger.id,
        champion=champion.id,
        test=history.challengers_met + 1,
    )
    return _begin_pair(situation, verdict, turn=1)


def continue_test(situation: Situation, verdict: Verdict, hurry: bool = False) -> Proposal | None:
    """The test's next trial, or None if it has to wait for results.

    From the third on, any pair may decide the test, so the next one waits for it. In a `hurry` none waits.
    """
    assert verdict.champion
    history = situation.history
    pairs = pairs_of(history, verdict)

    if pairs and len(pairs[-1].proposed) < TRIALS_PER_PAIR:
        missing = verdict.champion if pairs[-1].challenger else verdict.challenger
        return Proposal(history.candidates[missing], Role.VERDICT, seed=verdict.seeds[-1])

    may_begin = hurry or len(pairs) < FEWEST_PAIRS or all(pair.finished for pair in pairs)
    if not may_begin or len(pairs) == MOST_PAIRS:
        return None
    return _begin_pair(situation, verdict, turn=len(pairs) + 1)


def _begin_pair(situation: Situation, verdict: Verdict, turn: int) -> Proposal:
    """The first trial of a pair. Two that run side by side go in random order, so that a slow hour favours neither."""
    assert verdict.champion
    history = situation.history
    challenger = history.candidates[verdict.challenger]
    champion = history.candidates[verdict.champion]

    to_borrow = seeds_to_borrow(history, challenger, champion)
    if to_borrow and turn in BORROWING_TURNS:
        seed = to_borrow[0]
        first = challenger
    else:
        seed = unused_seed(situation, challenger.id, champion.id)
        first = situation.rng("pair", verdict.id, seed).choice([challenger, champion])
    return Proposal(first, Role.VERDICT, seed=seed, verdict=replace(verdict, seeds=(*verdict.seeds, seed)))
