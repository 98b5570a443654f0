"""Every reason for which a search stops by itself."""

from nightloop.orchestrator.engine.attempts import Attempts
from nightloop.orchestrator.engine.input_versions import InputVersions
from nightloop.orchestrator.engine.pacing import Pacing
from nightloop.orchestrator.engine.plan import Plan
from nightloop.orchestrator.engine.scheduler import Scheduler
from nightloop.runs.ledger.recorder import Recorder
from nightloop.runs.ledger.records import State
from nightloop.search.retries import is_too_busy
from nightloop.search.verdicts.target import target_reached
from nightloop.tasks.base import Doubt
from nightloop.units import format_duration

LOST_IN_A_ROW = 3
"""When so many trials in a row have lost all their attempts, the machine is taken to be broken."""
FAILURES_TO_GIVE_UP = 10
"""A search with no score at all stops after so many trials, beyond its start candidates and its queue."""


class StopRules:
    """Says why a search should stop. A reason is stored, and shown as the end of a sentence."""

    def __init__(
        self,
        plan: Plan,
        recorder: Recorder,
        pacing: Pacing,
        attempts: Attempts,
        scheduler: Scheduler,
        inputs: InputVersions,
    ) -> None:
        self._plan = plan
        self._target = plan.workspace.config.target
        self._recorder = recorder
        self._pacing = pacing
        self._attempts = attempts
        self._scheduler = scheduler
        self._inputs = inputs
        self._give_up_at = len(recorder.history.trials) + len(plan.starts) + FAILURES_TO_GIVE_UP

    def reason(self, doubt: Doubt | None) -> str | None:
        """The first reason that holds, if any does."""
        if self._has_reached_the_target():
            return f"the target of {self._target} is reached"
        history = self._recorder.history
        limits = self._pacing.limits
        if history.finished >= limits.trials:
            return f"the limit of {limits.trials} trials is reached"
        if not history.counts[State.DONE] and history.finished >= self._give_up_at:
            return "no trial gets a score"
        if doubt and doubt.is_certain:
            return doubt.text
        trouble = self.machine_trouble()
        if trouble:
            return trouble
        has_nothing_to_run = self._has_nothing_to_run()
        if self._pacing.is_out_of_time() or (has_nothing_to_run and self._pacing.is_too_late_for_the_final_budget()):
            return f"no further trial fits the limit of {format_duration(limits.seconds)}"
        if has_nothing_to_run:
            return self._plan.exhausted_reason
        return None

    def machine_trouble(self) -> str | None:
        """How the machine keeps the search from going on, if it does."""
        if self._has_only_starved_work_left():
            return "the machine is too busy for a timed trial to count"
        if self._attempts.lost_in_a_row >= LOST_IN_A_ROW:
            return f"the machine lost {LOST_IN_A_ROW} trials in a row"
        return None

    def _has_reached_the_target(self) -> bool:
        if not target_reached(self._recorder.history, self._target):
            return False
        has_stale_scores = self._inputs.check(fresh=True)
        return not has_stale_scores

    def _has_nothing_to_run(self) -> bool:
        is_idle = self._recorder.history.counts[State.RUNNING] == 0
        return is_idle and self._scheduler.exhausted and not self._scheduler.has_queued

    def _has_only_starved_work_left(self) -> bool:
        """Whether all that is left to do is to run starved candidates again, on a machine that is still busy."""
        history = self._recorder.history
        if not self._scheduler.exhausted or history.finished < len(history.trials):
            return False
        has_spoiled = any(history.at(rung).spoiled for rung in history.rungs_in_order)
        return has_spoiled and is_too_busy(self._scheduler.situation())
