"""The one writer of a running search, which keeps the ledger and its copy in memory in step."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nightloop.runs.ledger.ledger import Ledger
from nightloop.runs.ledger.metadata import ProposerState
from nightloop.runs.ledger.records import Candidate, InputChange, Point, SeedUse, Submission, Trial, Verdict


class Recorder:
    """Makes each change to a search: first in the ledger, as one transaction, and then in `history` and `metadata`.

    So if a write fails, memory still says what the ledger does. A change of the conditions under which trials are
    compared replaces `history` by a new object, so read it from here each time.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.history = ledger.history()
        self.metadata = ledger.metadata()

    def reload(self) -> None:
        """Build the history anew from the ledger."""
        self.history = self._ledger.history()

    def add_trial(
        self, candidate: Candidate, trial: Trial, verdict: Verdict | None, state_updates: ProposerState
    ) -> None:
        """Add a queued trial, with its candidate, the verdict that it serves, and the proposers' state after it."""
        verdict = verdict and self._at_the_final_budget(verdict)
        self._ledger.add_trial(candidate, trial, verdict, state_updates)
        self.history.add_proposal(candidate, trial, verdict)
        self._merge_proposer_state(state_updates)

    def update_trial(
        self,
        trial: Trial,
        *,
        elapsed: float,
        curve: Sequence[Point] = (),
        parameters: int | None = None,
    ) -> None:
        """Move a trial to its next state. `parameters` is its candidate's size, if only this trial could tell it."""
        self._ledger.update_trial(trial, elapsed=elapsed, curve=curve, parameters=parameters)
        if parameters is not None:
            candidates = self.history.candidates
            candidates[trial.candidate] = replace(candidates[trial.candidate], parameters=parameters)
        self.history.put_trial(trial)
        self.metadata = replace(self.metadata, elapsed=elapsed)

    def put_verdict(self, verdict: Verdict) -> None:
        """Add a verdict, or replace the open one by its next state."""
        verdict = self._at_the_final_budget(verdict)
        self._ledger.put_verdict(verdict)
        self.history.put_verdict(verdict)

    def read_new_submissions(self) -> list[Submission]:
        """Take in the submissions that other processes have written since the last look, and return them."""
        arrived = self._ledger.submissions(after=len(self.history.submissions))
        self.history.submissions += arrived
        return arrived

    def read_new_imports(self) -> bool:
        """Take in the trials that other processes have imported since the last look. Returns whether there are any."""
        arrived = self._ledger.imported(after=len(self.history.imported))
        self.history.imported += arrived
        return bool(arrived)

    def amend_submission(self, submission: Submission) -> None:
        self._ledger.amend_submission(submission)
        self.history.submissions[submission.id - 1] = submission

    def save_proposer_state(self, state_updates: ProposerState) -> None:
        """Store the proposers' state when they have proposed no trial to store it with."""
        self._ledger.update_metadata(proposers=state_updates)
        self._merge_proposer_state(state_updates)

    def save_seed_uses(self, seed_uses: dict[str, SeedUse]) -> None:
        self._update_metadata(seed_uses=seed_uses)
        self.history.seed_uses = dict(seed_uses)

    def save_target(self, target: float | None) -> None:
        self._update_metadata(target=target)

    def save_elapsed(self, elapsed: float) -> None:
        self._update_metadata(elapsed=elapsed)

    def save_workers(self, count: int) -> None:
        if count != self.metadata.workers:
            self._update_metadata(workers=count)

    def save_first_inputs(self, stamp: str) -> None:
        """Store the stamp of the inputs that the search begins with."""
        self._update_metadata(input_stamps=[stamp])

    def change_inputs(self, stamps: list[str], change: InputChange) -> None:
        """From now on, rank only the trials on this version of the inputs."""
        self._update_metadata(input_stamps=stamps, input_change=change)
        self.reload()

    def change_hardware(self, hardware_key: str) -> None:
        """From now on, rank only the trials on this kind of hardware."""
        self._update_metadata(hardware_key=hardware_key)
        self.reload()

    def begin_run(self) -> None:
        """Clear the reason for the last stop. If this run is killed, it leaves none."""
        self._update_metadata(stopped=None)

    def end_run(self, reason: str, elapsed: float) -> None:
        """Store why the run stops, and put the running trials back in the queue."""
        self._ledger.end_run(reason, elapsed)
        self.history.requeue_running()
        self.metadata = replace(self.metadata, stopped=reason, elapsed=elapsed)

    def _at_the_final_budget(self, verdict: Verdict) -> Verdict:
        return replace(verdict, budget=self.history.final_budget)

    def _update_metadata(self, **changes: Any) -> None:
        self._ledger.update_metadata(**changes)
        self.metadata = replace(self.metadata, **changes)

    def _merge_proposer_state(self, state_updates: ProposerState) -> None:
        self.metadata = replace(self.metadata, proposers=self.metadata.proposers | state_updates)
