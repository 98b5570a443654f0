"""One trial of a command: its view of the project, a run from a fresh start, and what it leaves."""

import errno
import os
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from nightloop.config.placeholders import as_json
from nightloop.runs.capped_log import CappedLog
from nightloop.runs.code.protect import Seal, Seals, describe_change, seal
from nightloop.runs.ledger.records import FOUL, State
from nightloop.runs.mirror.script_runs import write_script_runs
from nightloop.runs.secrets import mask_for
from nightloop.system.files import remove_folder
from nightloop.tasks.base import RESTARTING
from nightloop.tasks.command.fresh_start import FreshStart
from nightloop.tasks.command.isolation.choice import VARIABLE, view_of
from nightloop.tasks.command.isolation.layer import layer_of
from nightloop.tasks.command.isolation.project_view import ProjectView, ProjectViewError, UnsafeCopyError
from nightloop.tasks.command.job import CommandJob
from nightloop.tasks.command.mlflow_runs import runs_among
from nightloop.tasks.command.outputs import collect
from nightloop.tasks.command.program import run_program
from nightloop.tasks.command.project import project_info_on_node, result_names
from nightloop.training.job import HEARTBEAT_SECONDS, Outcome, Progress

MOST_RUNS = 6
"""How often one trial may run the program, while it is found out which files are an earlier run's."""
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Run:
    """One run of the program, in a view of its own."""

    outcome: Outcome
    complaint: str | None
    """Its last line, if it ended by itself without a score."""
    log: CappedLog
    written: Mapping[str, Path]
    """The files that it made or changed, by name, with where they lie."""


def run_command(
    job: CommandJob, make_trial: Callable[[], "CommandTrial"] | None = None
) -> Iterator[Progress | Outcome]:
    """Run one trial of a command. It yields signs of life, and last of all the outcome."""
    job.log.parent.mkdir(parents=True, exist_ok=True)
    job.params_file.write_text(as_json(job.params))
    try:
        trial = yield from with_heartbeat("preparing", make_trial or partial(CommandTrial, job))
        run = yield from trial.run_afresh()
        yield from with_heartbeat("collecting", partial(trial.keep_outputs, run))
        outcome = run.outcome
    except UnsafeCopyError as error:
        outcome = Outcome(State.FAILED, reason=str(error))
    except ProjectViewError as error:
        outcome = Outcome(State.FAILED, reason=str(error), machine_fault=True)
    finally:
        remove_folder(job.scratch)
    yield outcome


def with_heartbeat(phase: str, work: Callable[[], T]) -> Generator[Progress, None, T]:
    """Do slow work on a thread, yield signs of life meanwhile, and return its result."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work)
        while wait([future], HEARTBEAT_SECONDS).not_done:
            yield Progress(phase)
        return future.result()


class CommandTrial:
    """What the runs of one trial share: the code written out, the seals, and what is hidden from the program.

    A subclass may have its own `_run_once`.
    """

    def __init__(self, job: CommandJob) -> None:
        tree = job.tree
        self._job = job
        self._began_ms = time.time_ns() // 10**6
        self._project_info = job.project_info or project_info_on_node(job.task, tree, job.scratch / "probe")
        self._layer = layer_of(job.code, job.store, job.layers)
        self._protected = {name: Seal(*row) for name, row in job.store.table(job.seals).items()}
        self._mask = mask_for(job.task.env, job.environment, [tree.root / name for name in self._project_info.secrets])
        self._stale_result = result_names(tree, job.task)
        """`task.result` is always hidden, so that an old one is never taken for this trial's."""
        exempt = self._project_info.inputs | self._stale_result | tree.names_of(self._protected)
        self._fresh_start = FreshStart(job.file_usage, tree, self._layer, self._project_info.possible_leftovers, exempt)

    def keep_outputs(self, run: Run) -> None:
        """Keep the files that the run wrote, and beside its log any MLflow runs in them."""
        write_script_runs(self._job.log, runs_among(run.written, self._began_ms, self._mask))
        collect(run.written, self._job.folder)

    def run_afresh(self) -> Generator[Progress, None, Run]:
        """Run the program until a run is known to have had no head start, and to have missed no input."""
        fresh_start = self._fresh_start
        last_crash = None
        for _ in range(MOST_RUNS):
            run = yield from self._run_once()
            if run.outcome.machine_fault or run.outcome.state in (State.REJECTED, State.PRUNED):
                return run

            if run.outcome.score is not None:
                if last_crash and fresh_start.resumed(run.written):  # it only got past the crash with a head start
                    return _with_advice(replace(last_crash, written={}), _advice_on_hidden(fresh_start.in_doubt))
                score_stands = fresh_start.after_score(run.written)
                if score_stands:
                    return run
            elif run.complaint is None:  # it timed out, perhaps over a cache that it had to build again
                return _with_advice(run, _advice_on_hidden(fresh_start.in_doubt))
            else:
                crash_stands = fresh_start.after_crash(run.complaint, run.written)
                if crash_stands:
                    return _with_advice(run, self._advice_on_crash(run.complaint))
                last_crash = run
            yield Progress(RESTARTING)

        reason = f"{MOST_RUNS} runs did not show which files it only reads. List those in task.inputs"
        return replace(run, outcome=Outcome(State.FAILED, reason=reason))

    def _advice_on_crash(self, complaint: str) -> str | None:
        """Return how the trial's view may have caused the crash, if it may have."""
        has_overlay = not self._project_info.why_copies
        if has_overlay and os.strerror(errno.EXDEV) in complaint:
            return f"an overlay cannot make that rename. Use shutil.move, or set {VARIABLE}=copies"
        return _advice_on_hidden(self._fresh_start.hidden_in(complaint))

    def _run_once(self) -> Generator[Progress, None, Run]:
        job = self._job
        view = view_of(job.tree, self._layer, self._project_info, job.scratch / "view")
        seals = yield from with_heartbeat("preparing", partial(self._open, view))
        log = CappedLog(job.log)
        outcome, complaint = yield from run_program(job, view, log, self._mask)
        foul = yield from with_heartbeat("checking", partial(self._close, view, seals))
        if foul:
            outcome = replace(outcome, state=State.REJECTED, score=None, reason=f"{FOUL}{foul} while it ran")
        written = yield from with_heartbeat("checking", view.written)
        return Run(outcome=outcome, complaint=complaint, log=log, written=written)

    def _open(self, view: ProjectView) -> Seals:
        """Set the view up, and return the seals of the protected files in it."""
        remove_folder(self._job.scratch / "view")  # the run before has left its own
        view.open(hidden=self._fresh_start.hidden | self._stale_result)
        seals = self._seals_in(view, known=self._protected)
        _require_unchanged(self._protected, seals)
        return seals

    def _close(self, view: ProjectView, seals: Seals) -> str | None:
        """Close the view, and return what the program did to a protected file, if anything."""
        view.close()
        foul = describe_change(self._protected, self._seals_in(view, known=seals))
        if foul:
            self._require_no_change_by_the_user(view)
        return foul

    def _require_no_change_by_the_user(self, view: ProjectView) -> None:
        """Raise ProjectViewError if a protected file has changed that the program could not reach.

        An overlay also shows what the user changes meanwhile, and that is no foul of the candidate's.
        """
        tree = self._job.tree
        code = self._layer.files.keys() - self._layer.links.keys()
        data = {name: tree.home / name for name in self._protected if tree.name_of(Path(name)) not in code}
        out_of_reach = {name: path for name, path in data.items() if view.shields(path)}
        before = {name: self._protected[name] for name in out_of_reach}
        _require_unchanged(before, seal(out_of_reach, known=before))

    def _seals_in(self, view: ProjectView, known: Seals) -> Seals:
        """Seal the protected files as the program sees them."""
        located = {name: view.locate(Path(os.path.normpath(view.home / name))) for name in self._protected}
        return seal({name: path for name, path in located.items() if path}, known)


def _require_unchanged(protected: Seals, now: Seals) -> None:
    if change := describe_change(protected, now):
        raise ProjectViewError(f"{change} since the search began. Put it back, or start a new search")


def _advice_on_hidden(names: Sequence[str]) -> str | None:
    if not names:
        return None
    return f"{names[0]} is hidden from trials, as an earlier run's. If they need it, list it in task.inputs"


def _with_advice(run: Run, advice: str | None) -> Run:
    """Add the advice to a failed run's log, and to the first line of its reason."""
    if advice is None:
        return run
    run.log.add(f"[{advice}]\n".encode())
    run.log.save()
    first_line, newline, rest = (run.outcome.reason or "").partition("\n")
    return replace(run, outcome=replace(run.outcome, reason=f"{first_line} ({advice}){newline}{rest}"))
