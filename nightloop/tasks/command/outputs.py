"""The files that trials wrote. The best and the latest trials keep all of theirs, and the rest only the smallest."""

import logging
import os
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Trial
from nightloop.runs.secrets import has_secret_name
from nightloop.system.files import remove_folder

LEADERS = 3
"""The best trial of each of this many leading candidates keeps everything."""
LATEST_TRIALS = 3
"""This many of the latest other trials keep everything too, as long as it takes no more than LATEST_BYTES in all."""
LATEST_BYTES = 2**30
SMALL_BYTES = 2**18
"""Any other trial keeps its smallest files, up to this in all."""
BLOCK_BYTES = 2**12
"""The least that a file takes on a disk."""
REMOVED_NAMES_KEPT = 100
"""How many of the largest files that a trial loses are named in its record."""
_log = logging.getLogger(__name__)


def collect(written: Mapping[str, Path], folder: Path) -> None:
    """Move the files that a trial wrote, except secrets, out of its project view and into a folder."""
    remove_folder(folder)  # an earlier attempt may have left one
    # Links come last, so that no file is put through one.
    for name in sorted(written, key=lambda name: written[name].is_symlink()):
        source = written[name]
        target = folder / name
        if has_secret_name(name) or os.path.lexists(target):
            continue
        try:
            source.parent.chmod(0o700)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(source, target)
        except PermissionError as error:
            _log.debug("A trial's file %s could not be kept: %s", name, error)


class Outputs:
    """The folders that hold what a search's trials wrote."""

    def __init__(self, trials: Path) -> None:
        self._trials = trials
        self._disk_usage: dict[int, int] = {}

    def folder_of(self, trial: int) -> Path:
        return self._trials / str(trial)

    def files_of(self, trial: int) -> dict[str, int]:
        """Return the sizes of a trial's files and links, by name."""
        top = self.folder_of(trial)
        sizes = {}
        for parent, folders, files in os.walk(top):
            for name in folders + files:  # a link to a folder is among the folders
                path = Path(parent, name)
                with suppress(FileNotFoundError):  # the engine is cutting it down
                    if path.is_symlink() or not path.is_dir():
                        sizes[path.relative_to(top).as_posix()] = path.lstat().st_size
        return dict(sorted(sizes.items()))

    def removed_from(self, trial: int) -> list[str]:
        """Return the names of the largest files that were removed from a trial's folder to save space."""
        try:
            return self._removal_record(trial).read_text("utf-8", "replace").splitlines()
        except FileNotFoundError:
            return []

    def best_trial(self, history: History, candidate: str) -> Trial | None:
        """Return the trial whose files stand for a candidate.

        A trial that has all its files is preferred, then one that is comparable, then the longest rung, and then
        the best score.
        """

        def rank(trial: Trial) -> tuple[bool, bool, float, float]:
            assert trial.score is not None
            has_lost_files = self._removal_record(trial.id).exists()
            rung = trial.budget if history.final_budget and trial.budget else 0
            return has_lost_files, not history.is_comparable(trial), -rung, history.objective.loss(trial.score)

        scored = [trial for trial in history.trials_of(candidate) if trial.score is not None]
        return min(scored, key=rank, default=None)

    def bound(self, history: History, unbounded: Collection[int]) -> set[int]:
        """Cut down the folders of those of some finished trials that need not stay whole, and return the others."""
        whole = self._trials_of_leaders(history).intersection(unbounded)
        latest_first = sorted(set(unbounded) - whole, reverse=True)
        bytes_left = LATEST_BYTES
        for position, trial in enumerate(latest_first):
            if position < LATEST_TRIALS and self._disk_usage_of(trial) <= bytes_left:
                bytes_left -= self._disk_usage_of(trial)
                whole.add(trial)
            else:
                self._cut_down(trial)
        return whole

    def _trials_of_leaders(self, history: History) -> set[int]:
        """Return the best trial of the champion, of each leader, and of the challenger in an open verdict."""
        candidates = {candidate.id for candidate in history.at(history.leading_rung).ranked(top=LEADERS)}
        if champion := history.champion():
            candidates.add(champion.id)
        if verdict := history.open_verdict:
            candidates.add(verdict.challenger)
        best = (self.best_trial(history, candidate) for candidate in candidates)
        return {trial.id for trial in best if trial}

    def _disk_usage_of(self, trial: int) -> int:
        if trial not in self._disk_usage:
            self._disk_usage[trial] = sum(max(size, BLOCK_BYTES) for size in self.files_of(trial).values())
        return self._disk_usage[trial]

    def _cut_down(self, trial: int) -> None:
        """Remove all but a trial's smallest files, and record which went."""
        self._disk_usage.pop(trial, None)
        removed = _beyond_the_smallest(self.files_of(trial))
        if not removed:
            return
        largest = list(reversed(removed))[:REMOVED_NAMES_KEPT]
        try:
            self._removal_record(trial).write_text("\n".join(largest), "utf-8", "replace")
        except OSError as error:  # the disk may be full, and that is no reason to keep the files
            _log.debug("The files that trial %d loses could not be recorded: %s", trial, error)

        top = self.folder_of(trial)
        for name in removed:
            try:
                (top / name).unlink()
            except OSError as error:
                _log.debug("%s could not be removed: %s", top / name, error)
        for folder, _, _ in os.walk(top, topdown=False):
            with suppress(OSError):  # it is not empty
                Path(folder).rmdir()

    def _removal_record(self, trial: int) -> Path:
        return self._trials / f"{trial}.removed"


def _beyond_the_smallest(sizes: Mapping[str, int]) -> list[str]:
    """Return the names of the files that do not fit in SMALL_BYTES when the smallest go first, in that order."""
    total = 0
    names = []
    for name in sorted(sizes, key=lambda name: sizes[name]):
        total += max(sizes[name], BLOCK_BYTES)
        if total > SMALL_BYTES:
            names.append(name)
    return names
