"""One run of the user's program, from an empty folder to its score."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from nightloop.reaper import keeping
from nightloop.runs.arguments import as_json, filled
from nightloop.runs.protect import Seal, Seals, breach, seal
from nightloop.runs.records import FOUL, State
from nightloop.runs.units import format_duration
from nightloop.training.command.folder import TrialFolder
from nightloop.training.command.job import CommandJob
from nightloop.training.command.log import PIECE_BYTES, CappedLog, drain
from nightloop.training.command.metric import MetricError, MetricReader
from nightloop.training.job import HEARTBEAT_SECONDS, Outcome, Progress
from nightloop.training.watch import Watch

WHOLE_RESULT_BYTES = 2**22
T = TypeVar("T")


def run_command(job: CommandJob) -> Iterator[Progress | Outcome]:
    folder = TrialFolder(job.folder, job.tree)
    home, recorded = folder.here(job.tree.config.parent), job.store.table(job.seals)
    protected = {name: Seal(*row) for name, row in recorded.items()}
    try:
        seals = yield from _with_heartbeat("copying", partial(_prepare, job, folder, home, protected))
        if changed := breach(protected, seals):
            reason = f"{changed} since the search began. Put it back, or start a new search"
            outcome = Outcome(State.FAILED, reason=reason, machine_fault=True)
        else:
            outcome = yield from _run(job, folder, home)
            after = yield from _with_heartbeat("checking", partial(seal, home, protected, seals))
            if changed := breach(protected, after):
                outcome = replace(outcome, state=State.REJECTED, score=None, reason=f"{FOUL}{changed} while it ran")
            elif shared := folder.overwritten():
                reason = f"{shared} was written to. It is too large to copy, so trials share it. Move it, or rename it"
                outcome = replace(outcome, state=State.FAILED, score=None, reason=reason)
    finally:
        folder.tidy()
    yield outcome


def _with_heartbeat(phase: str, work: Callable[[], T]) -> Generator[Progress, None, T]:
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work)
        while wait([future], HEARTBEAT_SECONDS).not_done:
            yield Progress(phase)
        return future.result()


def _prepare(job: CommandJob, folder: TrialFolder, home: Path, protected: Seals) -> Seals:
    folder.furnish(job.store.files(job.code), job.store)
    home.mkdir(parents=True, exist_ok=True)
    job.log.with_suffix(".json").write_text(as_json(job.params))
    if job.task.result and (stale := home / job.task.result).parent.resolve().is_relative_to(folder.root):
        stale.unlink(missing_ok=True)
    return seal(home, protected, protected)


def _run(job: CommandJob, folder: TrialFolder, home: Path) -> Generator[Progress, None, Outcome]:
    log, printed, warned = CappedLog(job.log), MetricReader(job.task.metric), MetricReader(job.task.metric)
    budget, began, calendar_began = job.budget.seconds, time.monotonic(), time.time_ns()
    watch = Watch(budget, time.monotonic, 1.0, None) if budget else None  # it may not want a whole core
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    failure = None
    with keeping(_arguments(job, folder, home), _environment(job, folder, home), cwd=home, **pipes) as keeper:
        readers = [drain(keeper.stdout, log.add, printed.feed), drain(keeper.stderr, log.add, warned.feed)]
        while not failure and (status := _status(keeper)) is None:
            log.save()
            yield Progress("running")
            if budget and time.monotonic() - began > budget + job.grace:
                failure = f"timed out: killed {format_duration(job.grace)} (budget.grace) after its "
                failure += format_duration(budget)
        seconds = time.monotonic() - began
        for reader in [] if failure else readers:
            reader.join(job.grace)
    log.save()
    if watch and job.may_rerun and (disturbance := watch.disturbance()):
        return Outcome(State.FAILED, reason=disturbance, machine_fault=True)
    try:
        if failure or status:
            raise MetricError(failure or _ending(status or 0, log.last_lines()))
        source = _result_file(job, home, calendar_began) if job.task.result else printed
        if source is printed and printed.last is None and warned.last is not None:
            raise MetricError(f"{job.task.metric} is on standard error only. Print it to standard output")
        score = source.score(f"in {job.task.result}" if job.task.result else "on standard output")
        return Outcome(State.DONE, score, seconds=seconds, curve=max(source.curve, printed.curve, key=len))
    except MetricError as error:
        return Outcome(State.FAILED, None, "\n".join([str(error), *log.last_lines()]), False, seconds, printed.curve)


def _status(keeper: "subprocess.Popen[bytes]") -> int | None:
    with suppress(subprocess.TimeoutExpired):
        return keeper.wait(HEARTBEAT_SECONDS)
    return None


def _ending(status: int, lines: list[str]) -> str:
    name = next((own.name for own in signal.Signals if own == status - 128), None)
    return f"exit status {status}" + f" ({name})" * bool(name) + (f": {lines[-1]}" if lines else "")


def _result_file(job: CommandJob, home: Path, began: int) -> MetricReader:
    path, reader = home / (job.task.result or ""), MetricReader(job.task.metric)
    if not path.is_file() or path.stat().st_ctime_ns < began - 10**8:  # file times lag the clock by a tick
        raise MetricError(f"it wrote no {job.task.result}")
    if path.stat().st_size <= WHOLE_RESULT_BYTES:
        reader.whole(path.read_bytes())
        return reader
    with path.open("rb") as file:
        for piece in iter(partial(file.read, PIECE_BYTES), b""):
            reader.feed(piece)
    reader.feed(b"")
    return reader


def _provided(job: CommandJob, home: Path) -> dict[str, str]:
    seconds = job.budget.seconds
    provided = {"seed": job.seed, "trial_dir": home, "params": as_json(job.params)}
    provided |= {"params_file": job.log.with_suffix(".json")}
    provided |= {"budget": "" if seconds is None else int(seconds) if seconds.is_integer() else seconds}
    return {name: str(value) for name, value in provided.items()}


def _arguments(job: CommandJob, folder: TrialFolder, home: Path) -> list[str]:
    """A full path into the working tree would run the live code, so it is led to the snapshot."""
    return filled([_redirected(word, folder) for word in job.task.run], job.params, _provided(job, home))


def _redirected(word: str, folder: TrialFolder) -> str:
    own = folder.here(Path(word))
    return str(own) if own != Path(word) and own.exists() and own.parent.resolve() == own.parent else word


def _environment(job: CommandJob, folder: TrialFolder, home: Path) -> dict[str, str]:
    provided, env = _provided(job, home), {"PYTHONUNBUFFERED": "1", **job.environment, **job.task.env, "PWD": str(home)}
    if not shutil.which("python", path=env.get("PATH", os.defpath)):
        env["PATH"] = os.pathsep.join([env.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    if "PYTHONPATH" in env:
        env["PYTHONPATH"] = os.pathsep.join(_redirected(one, folder) for one in env["PYTHONPATH"].split(os.pathsep))
    names = {"SEED": "seed", "BUDGET_S": "budget", "PARAMS": "params", "TRIAL_DIR": "trial_dir"}
    return env | {f"NIGHTLOOP_{variable}": provided[name] for variable, name in names.items() if provided[name]}
