"""Every candidate, trial and verdict of a search, in memory, with the ranking that follows from them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import islice
from statistics import fmean
from typing import Any, Self

from nightloop.config.budget import describe_rung
from nightloop.config.constraints import first_breach
from nightloop.config.kinds.table import recorded_kind, traits_of
from nightloop.config.objective import Objective
from nightloop.errors import InputError
from nightloop.runs.ledger.ranking import Ranking, RankKey
from nightloop.runs.ledger.records import (
    CONFIRMING,
    Candidate,
    ImportedTrial,
    InputChange,
    Ruling,
    SeedUse,
    State,
    Submission,
    Trial,
    Verdict,
)
from nightloop.runs.ledger.repeats import Repeats

SCORES_TO_REPEAT = {True: 3, False: 2}
"""How many equal scores show that no seed matters, by whether the code seems to read it. A coarse metric may tie."""


def hardware_key(hardware: Mapping[str, Any]) -> str:
    """Describe, in words, all of a worker's hardware that decides how far a timed trial gets."""
    words = [str(hardware[key]) for key in ("device", "precision") if key in hardware]
    if hardware.get("threads", 1) > 1:
        words.append(f"{hardware['threads']} threads")
    if "cpu_share" in hardware:
        words.append(f"{hardware['cpu_share']:.0%} of a core each")
    if hardware.get("kernels") == "off":
        words.append("no C kernels")
    if "kernels_edition" in hardware:
        words.append(f"C kernels {hardware['kernels_edition']}")
    return ", ".join(words)


@dataclass
class _Rung:
    """What follows from the trials and the verdicts at one budget."""

    trial_ids: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    present_ranking: Ranking = field(default_factory=Ranking)
    earlier_ranking: Ranking = field(default_factory=Ranking)
    spoiled: dict[str, Trial] = field(default_factory=dict)
    last_verdict: Verdict | None = None
    last_crowning: Verdict | None = None


class History:
    """A search's records, and what follows from them. Methods name a candidate by its id.

    Trials are *comparable*, and ranked together, if they ran under the present conditions. Those are the inputs since
    `input_change` and, under a time budget, the hardware that `hardware_key` describes.

    On a ladder, only the trials at `final_budget` are comparable, and scores, rankings and the champion are theirs.
    `at` shows another rung in the same way.
    """

    def __init__(
        self,
        candidates: Iterable[Candidate] = (),
        trials: Iterable[Trial] = (),
        verdicts: Iterable[Verdict] = (),
        hardware_key: str | None = None,
        objective: Objective | None = None,
        input_change: InputChange | None = None,
        seed_uses: Mapping[str, SeedUse] | None = None,
        kind: str | None = None,
        final_budget: float | None = None,
        budget_is_tokens: bool = False,
    ) -> None:
        self.final_budget = final_budget
        """The rung whose trials are ranked. It is None if the search has never had a ladder: then all trials are."""
        self.budget_is_tokens = budget_is_tokens
        self.objective = objective or Objective()
        self.kind = recorded_kind(kind, self.objective)
        self.traits = traits_of(self.kind)
        self.hardware_key = hardware_key
        self.input_change = input_change
        self.inputs = input_change.version if input_change else 0
        """The present version of the data and the libraries."""
        self.seed_uses = dict(seed_uses or {})
        """What a command's code does with the seed, by the id of the code."""

        self.candidates = {candidate.id: candidate for candidate in candidates}
        self.trials: dict[int, Trial] = {}
        self.verdicts: list[Verdict] = []
        self.submissions: list[Submission] = []
        """In the order of their arrival. A submission is among the candidates from its first trial on."""
        self.imported: list[ImportedTrial] = []
        """Trials that ran elsewhere, in the order of their arrival. Only the proposers look at them."""

        # The rest is derived from the records, and kept current as they change.
        self.counts: Counter[State] = Counter()
        """How many trials are in each state."""
        self.finished_by_budget: Counter[float | None] = Counter()
        self.trials_by_proposer: Counter[str] = Counter()
        self.fouls: dict[str, Trial] = {}
        """The candidates that are disqualified, each with the trial that showed its foul play."""
        self._trial_ids: dict[str, list[int]] = defaultdict(list)
        self._unfinished: dict[int, Trial] = {}
        self._starved_ranking = Ranking()
        self._rungs: dict[float | None, _Rung] = defaultdict(_Rung)
        self._rung = self._rungs[final_budget]
        self._repeats = Repeats()

        for trial in trials:
            self.put_trial(trial)
        for verdict in verdicts:
            self.put_verdict(verdict)

    # Rungs

    @property
    def rungs(self) -> list[float]:
        """The budgets at which a ladder has trials, shortest first. A search that never had a ladder has none."""
        return sorted(budget for budget, rung in self._rungs.items() if budget and rung.trial_ids)

    @property
    def rungs_in_order(self) -> list[float | None]:
        """The final budget, and then the other rungs, longest first. That is how far their scores are trusted."""
        return [self.final_budget, *(rung for rung in reversed(self.rungs) if rung != self.final_budget)]

    @property
    def leading_rung(self) -> float | None:
        """The first of `rungs_in_order` that has a ranking."""
        return next((rung for rung in self.rungs_in_order if self.at(rung).leader()), self.final_budget)

    def describe_budget(self, budget: float) -> str:
        """A rung with its unit, as in `4m` or `200,000 tokens`."""
        return describe_rung(budget, in_tokens=self.budget_is_tokens)

    def at(self, budget: float | None) -> Self:
        """This history as it would be if that rung were the final one. It is cheap, and only to be read.

        `trials`, `trials_of`, `verdicts` and the counts still hold every rung.
        """
        if self.is_final(budget):
            return self
        view = copy(self)
        view.final_budget = budget
        view._rung = self._rungs[budget]
        return view

    def is_final(self, budget: float | None) -> bool:
        """Whether a trial's or a verdict's budget is the one that is ranked."""
        return self.final_budget is None or budget in (None, self.final_budget)

    def final_trials(self, candidate: str) -> list[Trial]:
        """A candidate's trials at the final budget, under any conditions."""
        return [self.trials[number] for number in self._rung.trial_ids.get(candidate, ())]

    # Changes. In a running search only the `Recorder` makes them.

    def add_proposal(self, candidate: Candidate, trial: Trial, verdict: Verdict | None) -> None:
        """Add a new trial, its candidate if that is new too, and the verdict that it serves."""
        self.candidates.setdefault(candidate.id, candidate)
        self.put_trial(trial)
        if verdict:
            self.put_verdict(verdict)

    def put_trial(self, trial: Trial) -> None:
        """Add a trial, or replace it by its next state."""
        at_its_rung = self.at(trial.budget)
        if earlier := self.trials.get(trial.id):
            self.counts[earlier.state] -= 1
        else:
            self._trial_ids[trial.candidate].append(trial.id)
            at_its_rung._rung.trial_ids[trial.candidate].append(trial.id)
            self.trials_by_proposer[trial.proposer] += 1
        self.counts[trial.state] += 1
        self.trials[trial.id] = trial
        if trial.state.finished:
            self._unfinished.pop(trial.id, None)
            self.finished_by_budget[trial.budget] += 1
        else:
            self._unfinished[trial.id] = trial

        if trial.foul:
            self.fouls.setdefault(trial.candidate, trial)
        at_its_rung.spoiled.pop(trial.candidate, None)
        if trial.candidate in self.fouls:
            self._disqualify(trial.candidate)
        elif trial.state.finished:
            at_its_rung._take_in_result(trial)

    def put_verdict(self, verdict: Verdict) -> None:
        """Add a verdict, or replace the open one by its next state."""
        self.verdicts[verdict.id - 1 :] = [verdict]
        rung = self.at(verdict.budget)._rung
        rung.last_verdict = verdict
        if verdict.ruling.crowns:
            rung.last_crowning = verdict

    def requeue_running(self) -> None:
        """Put the running trials back in the queue."""
        for trial in self.trials_in(State.RUNNING):
            self.put_trial(replace(trial, state=State.QUEUED, started=None))

    def _disqualify(self, candidate: str) -> None:
        self._starved_ranking.drop(candidate)
        for rung in self._rungs.values():
            rung.present_ranking.drop(candidate)
            rung.earlier_ranking.drop(candidate)
            rung.spoiled.pop(candidate, None)

    def _take_in_result(self, trial: Trial) -> None:
        self._update_rankings(trial)
        if trial.spoiled:
            self._update_spoiled(trial.candidate)
        elif trial.sound and self.traits.may_ignore_seed:
            candidate = self.candidates[trial.candidate]
            self._repeats.take_in(candidate, self.scores(candidate.id), self.has_failed(candidate.id))

    def _update_rankings(self, trial: Trial) -> None:
        if self.is_comparable(trial):
            ranking = self._rung.present_ranking
            trials = self.comparable_trials(trial.candidate)
        else:
            ranking = self._rung.earlier_ranking
            trials = self.incomparable_trials(trial.candidate)
        if losses := self.losses(trials):
            key = RankKey(
                input_age=-trials[0].inputs,
                infeasible=self.breach_in(trials) is not None,
                failed_a_seed=any(other.at_fault for other in trials),
                mean_loss=fmean(losses),
                first_trial=trials[0].id,
            )
            ranking.put(trial.candidate, key)
        if trial.starved:  # these scores say nothing, so they are in order of arrival
            first_trial = self._trial_ids[trial.candidate][0]
            key = RankKey(input_age=0, infeasible=False, failed_a_seed=False, mean_loss=0.0, first_trial=first_trial)
            self._starved_ranking.put(trial.candidate, key)

    def _update_spoiled(self, candidate: str) -> None:
        trials = self.comparable_trials(candidate)
        if trials and all(trial.spoiled for trial in trials):
            self.spoiled[candidate] = trials[-1]

    # Counts

    @property
    def finished(self) -> int:
        """How many trials have finished, with a score or without."""
        return sum(count for state, count in self.counts.items() if state.finished)

    @property
    def reruns(self) -> int:
        """How many trials were spent on confirming results."""
        return sum(self.trials_by_proposer[role] for role in CONFIRMING)

    @property
    def promotions(self) -> int:
        """How many times a challenger has beaten the champion."""
        return sum(1 for verdict in self.verdicts if verdict.ruling is Ruling.BETTER)

    @property
    def challengers_met(self) -> int:
        """How many challengers the champion has met in pairs of trials."""
        last = self._rung.last_verdict
        return 0 if last is None or last.ruling.crowns else last.test

    # Trials and their scores

    @property
    def spoiled(self) -> dict[str, Trial]:
        """The candidates all of whose comparable trials the machine has spoiled, each with the last of these."""
        return self._rung.spoiled

    def trials_in(self, state: State) -> list[Trial]:
        trials = self.trials if state.finished else self._unfinished
        return [trial for trial in trials.values() if trial.state is state]

    def trials_of(self, candidate: str) -> list[Trial]:
        """All of a candidate's trials, at every rung."""
        return [self.trials[number] for number in self._trial_ids.get(candidate, ())]

    def is_comparable(self, trial: Trial) -> bool:
        """Whether a trial is at the final budget, and under the present conditions."""
        return self.is_final(trial.budget) and self.is_current(trial)

    def is_current(self, trial: Trial) -> bool:
        """Whether a trial, at any rung, ran under the present conditions. One that has not finished will."""
        if trial.state.finished and trial.inputs != self.inputs:
            return False
        if self.hardware_key and trial.hardware:
            return hardware_key(trial.hardware) == self.hardware_key
        return True

    def comparable_trials(self, candidate: str) -> list[Trial]:
        """A candidate's trials at the final budget and under the present conditions."""
        trials = self.final_trials(candidate)
        if not (self.hardware_key or self.input_change):  # there have been no other conditions
            return trials
        return [trial for trial in trials if self.is_comparable(trial)]

    def incomparable_trials(self, candidate: str) -> list[Trial]:
        """A candidate's trials under the last conditions, other than the present, in which it got a score."""
        trials = [trial for trial in self.final_trials(candidate) if not self.is_comparable(trial)]
        if not trials:
            return []
        scored = [trial for trial in trials if trial.sound]
        last_conditions = self._conditions((scored or trials)[-1])
        return [trial for trial in trials if self._conditions(trial) == last_conditions]

    def _conditions(self, trial: Trial) -> tuple[int, str]:
        hardware = hardware_key(trial.hardware) if self.hardware_key else ""
        return trial.inputs, hardware

    def scores(self, candidate: str) -> list[float]:
        """A candidate's scores that count, under the present conditions."""
        trials = self.comparable_trials(candidate)
        return [trial.score for trial in trials if trial.score is not None and not trial.starved]

    def has_failed(self, candidate: str) -> bool:
        """Whether a candidate is itself why one of its trials under the present conditions has no score."""
        return any(trial.at_fault for trial in self.comparable_trials(candidate))

    def losses(self, trials: Iterable[Trial]) -> list[float]:
        """These trials' scores, turned so that lower is better. A starved trial's is left out."""
        return [self.objective.loss(trial.score) for trial in trials if trial.score is not None and not trial.starved]

    def losses_by_seed(self, candidate: str) -> dict[int, float]:
        return {
            trial.seed: self.objective.loss(trial.score)
            for trial in self.comparable_trials(candidate)
            if trial.score is not None and not trial.starved
        }

    def loss(self, candidate: str) -> float | None:
        """A candidate's mean loss under the present conditions, if it has one."""
        key = self._rung.present_ranking.keys.get(candidate)
        return key.mean_loss if key else None

    def gains(self, challenger: str, champion: str) -> list[float]:
        """By how much the challenger is ahead, on each seed where both have a score."""
        champion_losses = self.losses_by_seed(champion)
        return [
            champion_losses[seed] - loss
            for seed, loss in self.losses_by_seed(challenger).items()
            if seed in champion_losses
        ]

    # Metrics and constraints

    def measures(self, trial: Trial) -> dict[str, float]:
        """Every number of a trial that a constraint may name: its metrics, its score and its seconds."""
        return trial.measures(self.objective)

    def mean_measures(self, trials: Iterable[Trial]) -> dict[str, float]:
        """The mean of each measure, over those of these trials that have it and whose score counts."""
        return means_by_name(self.measures(trial) for trial in trials if trial.sound)

    def breach_in(self, trials: Iterable[Trial]) -> str | None:
        """How the means of these trials break a constraint, in words, if they do."""
        if not self.objective.constraints:
            return None
        return first_breach(self.objective.constraints, self.mean_measures(trials))

    def breach(self, candidate: str) -> str | None:
        """Why a candidate is infeasible, in words, if it is."""
        return self.breach_in(self.comparable_trials(candidate)) if self.is_infeasible(candidate) else None

    def is_infeasible(self, candidate: str) -> bool:
        """Whether a candidate has scores under the present conditions, and their trials break a constraint."""
        key = self._rung.present_ranking.keys.get(candidate)
        return key is not None and key.infeasible

    # The ranking

    def ranked(self, comparable: bool = True, top: int | None = None) -> list[Candidate]:
        """The candidates that have a score under the present conditions, or else under others.

        The best mean is first, and the infeasible are last.
        """
        ranking = self._rung.present_ranking if comparable else self._rung.earlier_ranking
        return [self.candidates[key] for key in ranking.order[:top]]

    def in_order(self) -> list[Candidate]:
        """The leaderboard's order: the champion, the others by their mean, and last those with only starved scores.

        On a ladder each candidate stands at the first rung at which it has a score: the final one, then the longest.
        """
        ranked = []
        for budget in self.rungs_in_order:
            ranked += self.at(budget).ranked() + self.at(budget).ranked(comparable=False)
        starved = [self.candidates[key] for key in self._starved_ranking.order]
        return _without_repeats([self.champion(), *ranked, *starved])

    def best_and_latest(self, best: int, latest: int) -> list[Candidate]:
        """A bounded sample for a proposer to learn from, so that it is no slower after a week than after an hour."""
        newest_first = list(islice(reversed(self.candidates.values()), latest))
        return _without_repeats([*self.ranked(top=best), *reversed(newest_first)])

    def leader(self) -> Candidate | None:
        """The candidate with the best mean, which may be luck. It is infeasible only if all are."""
        return next(iter(self.ranked(top=1)), None)

    # The champion and the verdicts

    @property
    def champion_verdict(self) -> Verdict | None:
        """The verdict that made the present champion. There is none if that is now disqualified or infeasible."""
        verdict = self._rung.last_crowning
        if verdict is None or verdict.challenger in self.fouls or self.is_infeasible(verdict.challenger):
            return None
        return verdict

    def champion(self) -> Candidate | None:
        """The champion. Until the start candidates have all run, the leader stands in, if it is feasible."""
        if verdict := self.champion_verdict:
            return self.candidates[verdict.challenger]
        leader = self.leader()
        return None if leader is None or self.is_infeasible(leader.id) else leader

    def why_no_final_score(self) -> str | None:
        """What to tell the user of a ladder on which only other rungs have scores so far."""
        rung = self.leading_rung
        leader = self.at(rung).leader()
        if not (self.final_budget and rung and leader) or rung == self.final_budget:
            return None
        final = self.describe_budget(self.final_budget)
        absence = f"There is no champion yet, as no candidate has a score at the final budget of {final}."
        return f"{absence} At {self.describe_budget(rung)}, {leader.name} leads."

    def fresh_champion_trials(self) -> list[Trial]:
        """The champion's trials that had no part in making it champion."""
        verdict = self.champion_verdict
        if verdict is None:
            return []
        return [trial for trial in self.comparable_trials(verdict.challenger) if trial.id > verdict.trials]

    @property
    def open_verdict(self) -> Verdict | None:
        if self.verdicts and self.verdicts[-1].ruling is Ruling.OPEN:
            return self.verdicts[-1]
        return None

    @property
    def rulings(self) -> int:
        """How many verdicts are closed. Only the last can be open."""
        if self.open_verdict:
            return len(self.verdicts) - 1
        return len(self.verdicts)

    def stands(self, verdict: Verdict) -> bool:
        """Whether a closed verdict was decided, at the final budget and under the present conditions."""
        if verdict.void or not self.is_final(verdict.budget):
            return False
        evidence = [trial for trial in self.final_trials(verdict.challenger) if trial.id <= verdict.trials]
        return not evidence or self.is_comparable(evidence[-1])

    # Whether seeds matter

    def seed_use(self, candidate: str) -> SeedUse:
        """What a candidate's code does with the trial's seed, as far as reading it can tell."""
        return self.seed_uses.get(self.candidates[candidate].setting_id, SeedUse())

    def repeats(self, candidate: str) -> bool:
        """Whether a rerun would only give its score again: that is declared, or has been seen of it or of its code."""
        if self.objective.exact or self._has_repeated(candidate):
            return True
        return self._repeats.speak_for(self.candidates[candidate])

    def takes_seed(self, candidate: str) -> bool:
        """Whether a candidate's trials differ by their seeds, for all that we know."""
        return self.seed_use(candidate).reaches and not self.repeats(candidate)

    def _has_repeated(self, candidate: str) -> bool:
        if not self.traits.may_ignore_seed:
            return False
        if self.has_failed(candidate):
            return False
        scores = self.scores(candidate)
        needed = SCORES_TO_REPEAT[self.seed_use(candidate).reaches]
        return len(set(scores)) == 1 and len(scores) >= needed

    # Finding candidates

    def lineage(self, candidate: Candidate) -> list[Candidate]:
        """A candidate's ancestors and itself, from the start candidate down."""
        line = [candidate]
        while parent := line[-1].parent:
            line.append(self.candidates[parent])
        return line[::-1]

    def entered(self) -> list[Candidate]:
        """The candidates, and those of submissions that have yet to run."""
        return [*self.candidates.values(), *(submission.candidate for submission in self.submissions)]

    def matching(self, text: str) -> list[Candidate]:
        """The candidates that `text` could mean: `champion`, a name, or an id or the start of one."""
        wanted = text.lower()
        champion = self.champion()
        if wanted == "champion" and champion:
            return [champion]
        named = [candidate for candidate in self.candidates.values() if candidate.name.lower() == wanted]
        if named:
            return named

        # A submission also goes by the id that its sender was told, which an amendment may since have changed.
        by_id = {submission.sent_as: submission.candidate for submission in self.submissions}
        by_id |= {submission.candidate.id: submission.candidate for submission in self.submissions}
        by_id |= self.candidates
        found = _without_repeats(candidate for key, candidate in by_id.items() if key.startswith(wanted))
        return [self.candidates.get(candidate.id, candidate) for candidate in found]

    def find(self, text: str) -> Candidate:
        """The one candidate that `text` means. It is the user's mistake if there is none, or several."""
        matches = self.matching(text)
        if len(matches) > 1:
            raise InputError(f"{text!r} could be {matches[0].id} or {matches[1].id}. Give more of the id.")
        if not matches and text.lower() == "champion":
            raise InputError(self.why_no_final_score() or "This search has no champion yet. See `nightloop status`.")
        if not matches:
            raise InputError(f"This search has no candidate {text!r}. See `nightloop trials` for their ids.")
        return matches[0]


def means_by_name(tables: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """The mean of each name's values, over the tables that have it."""
    values = defaultdict(list)
    for table in tables:
        for name, value in table.items():
            values[name].append(value)
    return {name: fmean(found) for name, found in values.items()}


def _without_repeats(candidates: Iterable[Candidate | None]) -> list[Candidate]:
    """Each candidate once, at the place where it first appears."""
    return list({candidate.id: candidate for candidate in candidates if candidate}.values())
