"""The search's main loop: record what has ended, give the rulings that are due, and launch what comes next.

Whatever the engine must not forget is in the ledger before it acts on it, so it may be killed at any moment.
"""

from collections.abc import Sequence
from typing import NamedTuple

from nightloop.orchestrator.engine.attempts import Attempts, ScoreSource, may_be_retried
from nightloop.orchestrator.engine.hardware import comparable_workers, is_starting
from nightloop.orchestrator.engine.input_versions import InputVersions
from nightloop.orchestrator.engine.pacing import Limits, Pacing
from nightloop.orchestrator.engine.plan import Plan
from nightloop.orchestrator.engine.scheduler import Scheduler
from nightloop.orchestrator.engine.stopping import StopRules
from nightloop.orchestrator.workers.protocol import AttemptResult, Worker
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.ledger import Ledger
from nightloop.runs.ledger.metadata import Metadata
from nightloop.runs.ledger.recorder import Recorder
from nightloop.runs.ledger.records import Ruling, Trial
from nightloop.search.strategy import starts_done
from nightloop.search.verdicts.rulings import next_ruling
from nightloop.search.verdicts.submissions import amendments, waiting
from nightloop.tasks.base import Doubt, ReadyTask


class AgentOutlook(NamedTuple):
    """Whether the built-in agent may still submit, so that having nothing to run is no reason to stop."""

    is_worth_waiting_for: bool
    trouble: str
    """If it is not, the end of a sentence about it."""


class Engine:
    """Runs one search on the workers that it is handed at each turn.

    Making one takes up the search where the ledger says that it stands. Call `turn` until `stop_reason` gives a
    reason, and then `close`.
    """

    def __init__(self, plan: Plan, task: ReadyTask, ledger: Ledger, limits: Limits) -> None:
        self.config = plan.workspace.config
        self.task = task
        self.doubt: Doubt | None = None
        """What suggests that the search is ranking noise."""
        self.built_in_agent: AgentOutlook | None = None
        """It is kept up to date by whoever runs one beside the engine."""
        self._plan = plan
        self._recorder = Recorder(ledger)
        self._pacing = Pacing(self._recorder, limits, self.config.budget, self.config.task.traits.budget_is_deadline)
        self._attempts = Attempts(self._recorder, self._pacing)
        self._attempts.charge_for_a_crash()  # only a run that died leaves trials running
        self._scheduler = Scheduler(plan, task, self._recorder, self._pacing)
        self._inputs = InputVersions(task, self._recorder, self.config.target, on_change=self._scheduler.start_afresh)
        self._stop_rules = StopRules(plan, self._recorder, self._pacing, self._attempts, self._scheduler, self._inputs)

        self._inputs.check()
        self._recorder.save_target(self.config.target)  # after the check, which reads the last run's
        self._scheduler.read_seed_uses()
        self._knows_its_workers = False
        self._give_rulings()  # a kill may have come between a result and its ruling
        self._scheduler.check_whether_still_exhausted()
        self._update_doubt()
        self._recorder.begin_run()

    def turn(self, workers: Sequence[Worker]) -> list[Trial]:
        """Record what has ended, and give every idle worker a trial. Returns the trials that finished."""
        results = _poll(workers)
        submissions = self._recorder.read_new_submissions()
        if self._recorder.read_new_imports():
            self._scheduler.start_afresh()
        finished: list[Trial] = []
        if results or submissions:
            self._inputs.check()
            finished = self._record(results)
            self._scheduler.exhausted = False
            self._give_rulings()
            self._update_doubt()
            self.task.tidy(self.history)

        usable = workers
        if self.task.budget.seconds:
            usable = comparable_workers(workers, self._recorder)
        self._count_workers(workers, usable)
        self._launch_on_idle(usable)
        if workers:
            self._propose_ahead()
        self._pacing.save_clock_if_due()
        return finished

    def stop_reason(self) -> str | None:
        """Why the search should stop now, if it should."""
        reason = self._stop_rules.reason(self.doubt)
        agent = self.built_in_agent
        if agent is None or reason != self._plan.exhausted_reason:
            return reason
        if not agent.is_worth_waiting_for:
            return f"{reason}, and the agent {agent.trouble}"
        # The agent itself waits for a champion and for every verdict, and those would never come.
        agent_can_go_on = self.history.champion_verdict is not None and not waiting(self.history)
        return None if agent_can_go_on else reason

    def close(self, reason: str, crashed: bool = False) -> None:
        """End the run. Running trials go back to the queue, to begin again, and a crash costs each an attempt."""
        if crashed:
            self._recorder.reload()  # after a failed write, only the ledger knows whether it arrived
            self._attempts.charge_for_a_crash()
        self._recorder.end_run(reason, self.elapsed)
        if self.config.budget.is_ladder and not crashed:  # a short night crowns its best finalist only at its end
            self._knows_its_workers = True
            has_tried_everything = reason.startswith(self._plan.exhausted_reason)
            self._give_rulings(is_last_chance=has_tried_everything or self._pacing.is_too_late_for_the_final_budget())
        self.task.close()

    @property
    def history(self) -> History:
        return self._recorder.history

    @property
    def metadata(self) -> Metadata:
        return self._recorder.metadata

    @property
    def elapsed(self) -> float:
        """The search's running time over all runs, in seconds."""
        return self._pacing.elapsed

    @property
    def searches_parameters(self) -> bool:
        return self._plan.searches_parameters

    @property
    def limits(self) -> Limits:
        """They may be replaced while the search runs."""
        return self._pacing.limits

    @limits.setter
    def limits(self, limits: Limits) -> None:
        self._pacing.limits = limits

    @property
    def agent_is_active(self) -> bool:
        """Whether an agent is at work. Whoever hosts the agent sets this, and a flat tuner then rests."""
        return self._scheduler.agent_is_active

    @agent_is_active.setter
    def agent_is_active(self, is_active: bool) -> None:
        if self._scheduler.agent_is_active and not is_active:
            self._scheduler.exhausted = False
        self._scheduler.agent_is_active = is_active

    @property
    def broken(self) -> bool:
        """Whether it is the machine that keeps the search from going on, so that it is worth running again later."""
        return self._stop_rules.machine_trouble() is not None

    @property
    def first_score_source(self) -> ScoreSource | None:
        return self._attempts.first_score_source

    def _record(self, results: Sequence[AttemptResult]) -> list[Trial]:
        """Store these results, and queue the trials that get another attempt. Returns those that finished."""
        finished = []
        for result in results:
            trial = self._attempts.end(self._inputs.discount_if_outdated(result))
            if trial.state.finished:
                finished.append(trial)
            else:
                self._scheduler.requeue(trial)
        return finished

    def _count_workers(self, workers: Sequence[Worker], usable: Sequence[Worker]) -> None:
        """Tell the scheduler how many trials run side by side. A worker is not usable while it is still starting."""
        if not workers:
            return
        if not self.config.budget.is_ladder:
            self._scheduler.workers = len(usable) or len(workers)
            return
        # A ladder plans the whole night, so it counts on those too.
        expected = {*usable, *filter(is_starting, workers)}
        self._scheduler.workers = len(expected) or len(workers)
        self._recorder.save_workers(self._scheduler.workers)
        if not self._knows_its_workers:
            self._knows_its_workers = True
            self._give_rulings()

    def _may_crown(self) -> bool:
        """Whether a champion may be named. A ladder's first depends on the time left, and so on the workers."""
        if self.history.champion_verdict:
            return True
        if self.config.budget.is_ladder and not self._knows_its_workers:
            return False
        return starts_done(self._scheduler.situation())

    def _update_doubt(self) -> None:
        if self._plan.searches_parameters:
            self.doubt = self.task.doubt(self.history)

    def _give_rulings(self, is_last_chance: bool = False) -> None:
        """Give every ruling that is due. At the last chance, the first champion waits for no queued trial."""
        while True:
            # A waiting submission has the champion's parameters, and the last ruling may have changed the champion.
            for submission in list(amendments(self.history, self.config.space)):
                self._recorder.amend_submission(submission)
            verdict = next_ruling(self.history, is_last_chance or self._may_crown())
            if verdict is None:
                return
            if verdict.ruling is Ruling.BETTER and self._inputs.check(fresh=True):
                continue  # its evidence is from inputs that have since changed
            self._recorder.put_verdict(verdict)

    def _launch_on_idle(self, workers: Sequence[Worker]) -> None:
        for worker in workers:
            if not (worker.idle and self._may_launch()):
                continue
            trial = self._scheduler.next_trial()
            if trial is None:
                return
            self._pacing.start_clock()
            job = self.task.job(self.history, trial, worker.resources, may_retry=may_be_retried(trial))
            self._attempts.begin(trial)
            worker.launch(trial.id, job)

    def _propose_ahead(self) -> None:
        """Keep one trial in the queue, so that no worker has to wait for a proposal."""
        if self._scheduler.has_queued or not self._pacing.is_worth_proposing_ahead(self._scheduler.workers):
            return
        if self._may_launch() and not waiting(self.history):
            self._scheduler.propose_ahead()

    def _may_launch(self) -> bool:
        return self._pacing.has_room_for_a_trial() and self._stop_rules.reason(self.doubt) is None


def _poll(workers: Sequence[Worker]) -> list[AttemptResult]:
    polled = (worker.poll() for worker in workers)
    return [result for result in polled if result is not None]
