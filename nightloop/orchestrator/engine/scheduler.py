"""Decides which trial runs next: one from the queue, or else a new one from the proposers."""

import math
from collections import deque
from dataclasses import replace

from nightloop.orchestrator.engine.attempts import may_be_retried
from nightloop.orchestrator.engine.pacing import Pacing
from nightloop.orchestrator.engine.plan import Plan
from nightloop.runs.ledger.recorder import Recorder
from nightloop.runs.ledger.records import Candidate, State, Trial
from nightloop.search.proposal import Cache, Situation
from nightloop.search.sharing import tuner_rests
from nightloop.tasks.base import ReadyTask


class Scheduler:
    """Holds the queue of trials, and asks the plan's proposer for more."""

    def __init__(self, plan: Plan, task: ReadyTask, recorder: Recorder, pacing: Pacing) -> None:
        self._plan = plan
        self._task = task
        self._recorder = recorder
        self._pacing = pacing
        self._resumed_at = recorder.history.finished
        self._proposer_cache = Cache()
        self.exhausted = False
        """Whether the proposers have said that they have nothing to try. A result or a submission clears it."""
        self.agent_is_active = False
        self.workers = 1
        """How many run trials side by side."""

        queued = recorder.history.trials_in(State.QUEUED)
        self._queue = deque(trial.id for trial in queued)
        self._crash_suspects = {trial.id for trial in queued if not may_be_retried(trial)}
        """The trials that came into this run with one attempt left."""

    @property
    def has_queued(self) -> bool:
        return bool(self._queued_that_fit())

    def next_trial(self) -> Trial | None:
        """The trial to launch now, if there is one."""
        if self._must_run_alone() and self._recorder.history.counts[State.RUNNING]:
            return None
        queued = self._queued_that_fit()
        if not queued:
            return self._propose()
        self._queue.remove(queued[0].id)
        return self._with_present_deadline(queued[0])

    def propose_ahead(self) -> None:
        """Put a new trial in the queue, if the proposers have one."""
        trial = self._propose()
        if trial:
            self._queue.append(trial.id)

    def requeue(self, trial: Trial) -> None:
        self._queue.append(trial.id)

    def start_afresh(self) -> None:
        """Forget what the proposers concluded from scores that no longer count."""
        self.exhausted = False
        self._proposer_cache = Cache()

    def check_whether_still_exhausted(self) -> None:
        """If the last run ended for want of proposals, ask once more, so that no worker is started in vain."""
        if not self._queue and self._recorder.metadata.stopped == self._plan.exhausted_reason:
            self.exhausted = self._plan.propose(self.situation(self._pacing.limits.trials)) is None

    def situation(self, horizon: float = math.inf) -> Situation:
        """The search as the proposers and the verdict rules see it."""
        situation = Situation(
            config=self._plan.workspace.config,
            starts=self._plan.starts,
            moves=self._plan.moves,
            history=self._recorder.history,
            state=self._recorder.metadata.proposers,
            horizon=horizon,
            resumed_at=self._resumed_at,
            agent_is_active=self.agent_is_active,
        )
        return self._with_times(situation) if situation.config.budget.is_ladder else situation

    def read_seed_uses(self) -> None:
        """Find out what each candidate's code does with the trial's seed, unless that is known."""
        history = self._recorder.history
        if history.seed_uses and not history.counts[State.DONE]:  # until a trial has scored, `task.run` may be edited
            self._recorder.save_seed_uses({})
        for candidate in history.candidates.values():
            self._read_seed_use(candidate)

    def _with_times(self, situation: Situation) -> Situation:
        """A ladder shares out time, so its proposers are told how much there is, and what a trial costs."""
        cost = self._pacing.cost()
        time_left = self._pacing.time_left(self.workers, self._queued_that_fit(), cost)
        return replace(
            situation,
            horizon=self._pacing.limits.trials,
            workers=self.workers,
            seconds_left=time_left.in_all,
            longest_seconds=time_left.longest,
            overhead_seconds=cost.overhead_seconds,
            seconds_per_unit=cost.seconds_per_unit,
        )

    def _queued_that_fit(self) -> list[Trial]:
        """The queue, without the long trials that no longer fit. Those wait for a run with more time."""
        queued = (self._recorder.history.trials[number] for number in self._queue)
        return [trial for trial in queued if self._fits(trial.budget)]

    def _fits(self, budget: float | None) -> bool:
        """Whether there is time for a trial of that budget. If there is none for a short one, the engine stops."""
        has_rungs = self._recorder.history.final_budget is not None
        is_long = has_rungs and budget != self._plan.workspace.config.budget.short_rung
        return not is_long or self._pacing.has_time_for(budget)

    def _with_present_deadline(self, trial: Trial) -> Trial:
        """A command's deadline may have been raised since the trial was queued. A ladder's trial keeps its rung."""
        if self._recorder.history.final_budget:
            return trial
        return replace(trial, budget=self._plan.workspace.config.budget.final_rung)

    def _must_run_alone(self) -> bool:
        """Whether a crash suspect has yet to finish. If it kills the engine, it must take no other trial with it."""
        trials = self._recorder.history.trials
        self._crash_suspects = {number for number in self._crash_suspects if not trials[number].state.finished}
        suspects = (trials[number] for number in self._crash_suspects)
        return any(trial.state is State.RUNNING or self._fits(trial.budget) for trial in suspects)

    def _propose(self) -> Trial | None:
        if self.exhausted:
            return None
        horizon = self._pacing.horizon(self.workers)
        situation = replace(self.situation(horizon), workers=self.workers, cache=self._proposer_cache)
        proposal = self._plan.propose(situation)
        if proposal is None:
            self.exhausted = True
            self._recorder.save_proposer_state(situation.state_updates)
            if tuner_rests(situation):
                self._pacing.stop_clock_if_idle()
            return None
        trial = proposal.to_trial(situation)
        if not self._fits(trial.budget):
            self.exhausted = True
            return None
        self._read_seed_use(proposal.candidate)
        self._recorder.add_trial(proposal.candidate, trial, proposal.verdict, situation.state_updates)
        return trial

    def _read_seed_use(self, candidate: Candidate) -> None:
        known = self._recorder.history.seed_uses
        if candidate.setting_id in known:
            return
        use = self._task.seed_use(candidate)
        if use:
            self._recorder.save_seed_uses(known | {candidate.setting_id: use})
