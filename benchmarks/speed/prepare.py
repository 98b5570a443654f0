"""`nightloop data prepare` against the batch encoding of `tokenizers` alone. About a minute on two cores.

python -m benchmarks.speed.prepare

The command is timed whole: it reads, splits, trains a tokenizer, encodes, and counts the baselines with their 5-gram.
The text is made of short runs of words from the standard library's source, drawn at random. One word in
sixteen is from a list of half a million made-up ones, so that rare words keep coming as they do in real text.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from tokenizers import Tokenizer

from benchmarks.timing import print_table, ratio

WORDS_PER_RUN = 3
RARE_WORDS = 500_000
RUNS_PER_RARE_WORD = 5
BATCH_BYTES = 2**22
WATCH_SECONDS = 0.01


@dataclass(frozen=True)
class Seconds:
    """What one contestant took."""

    wall: float
    cpu: float


@dataclass(frozen=True, kw_only=True)
class Round:
    """One round of the race."""

    whole: Seconds
    again: Seconds
    """With the token files in the cache, so that only the baselines are counted."""
    library: Seconds
    peak_memory: int


def documents(total_bytes: int, usual_bytes: int, copies: int) -> Iterator[str]:
    """Yield documents of log-normal length. Each comes in `copies` that differ by a first line."""
    source_files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    words = [word for file in source_files for word in file.read_text("utf-8").split() if word.isalpha()]
    runs = [" ".join(words[start : start + WORDS_PER_RUN]) for start in range(0, len(words), WORDS_PER_RUN)]
    rng = np.random.default_rng(0)
    letters = rng.integers(ord("a"), ord("z") + 1, (RARE_WORDS, 8), np.uint8)
    rare_words = [word.tobytes().decode() for word in letters]
    runs = runs * round(RUNS_PER_RARE_WORD * RARE_WORDS / len(runs)) + rare_words
    run_bytes = sum(map(len, runs)) / len(runs)
    endings = [" "] * 12 + [", ", ", ", ". ", ". ", "’s ", ".\n\n"]
    runs = [run + ending for run, ending in zip(runs, rng.choice(endings, len(runs)).tolist(), strict=True)]
    while total_bytes > 0:
        count = 1 + int(rng.lognormal(0, 0.7) * usual_bytes / run_bytes)
        text = "".join([runs[index] for index in rng.integers(len(runs), size=count).tolist()])
        for copy in range(copies):
            total_bytes -= len(text)
            yield f"Copy {copy}\n{text}"


def timed(work: Callable[[], object]) -> Seconds:
    cpu_before = sum(os.times()[:4])  # with that of child processes
    began = time.perf_counter()
    work()
    return Seconds(wall=time.perf_counter() - began, cpu=sum(os.times()[:4]) - cpu_before)


def peak_memory_of(command: list[str]) -> int:
    """Run a command, and give the most bytes that were seen resident in it."""
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(WATCH_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak


def race(folder: Path, texts: list[str], options: argparse.Namespace) -> Round:
    """Time the whole command from an empty cache, then the library on the same documents with the same tokenizer."""
    shutil.rmtree(folder / "runs", ignore_errors=True)
    command = [sys.executable, "-m", "nightloop", "-C", str(folder), "data", "prepare"]
    peaks: list[int] = []
    whole = timed(lambda: peaks.append(peak_memory_of(command)))
    again = timed(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))

    tokenizer = Tokenizer.from_file(str(next(folder.glob("runs/.cache/corpora/*/tokenizer.json"))))
    batch = max(1, BATCH_BYTES // options.document_bytes)

    def encode() -> None:
        for start in range(0, len(texts), batch):
            tokenizer.encode_batch_fast(texts[start : start + batch], add_special_tokens=False)

    return Round(whole=whole, again=again, library=timed(encode), peak_memory=peaks[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--document-bytes", type=int, default=1500, help="their median length")
    parser.add_argument("--copies", type=int, default=1, help="near-copies of each document")
    parser.add_argument("--plain", action="store_true", help="one text file without marks, in place of JSON Lines")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()

    texts = list(documents(options.megabytes * 10**6, options.document_bytes, options.copies))
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    with tempfile.TemporaryDirectory() as name:
        path = Path(name, "text.txt" if options.plain else "text.jsonl")
        with path.open("w", encoding="utf-8") as file:
            for text in texts:
                print(text if options.plain else json.dumps({"text": text}), file=file)
        path.with_name("loop.yaml").write_text(f"task: {{kind: lm, data: {path.name}}}\nworkers: {{gpus: 0}}\n")
        rounds = [race(path.parent, texts, options) for _ in range(options.rounds)]

    ours = [one.whole for one in rounds]
    library = [one.library for one in rounds]
    rows = []
    for title, laps in {"`encode_batch_fast` alone": library, "`nightloop data prepare`": ours}.items():
        wall = [lap.wall for lap in laps]
        by_wall = ratio([lap.wall for lap in library], wall)
        by_cpu = ratio([lap.cpu for lap in library], [lap.cpu for lap in laps])
        rows.append([title, f"{megabytes / median(wall):.1f}", f"{by_wall:.0%}", f"{by_cpu:.0%}"])
    heading = (
        f"{megabytes:.0f} MB in {len(texts):,} documents; {os.cpu_count()} cores; tokenizers {version('tokenizers')}."
    )
    print_table(heading, ["Work", "MB a second", "Of the library's rate", "The same by CPU time"], rows)
    print(f"\nIts peak resident size was {max(one.peak_memory for one in rounds) / 1e6:.0f} MB.")
    again_wall = median(one.again.wall for one in rounds)
    again_cpu = median(one.again.cpu for one in rounds)
    print(f"Run again, it only counts the baselines, in {again_wall:.1f} s ({again_cpu:.1f} s of CPU time).")


if __name__ == "__main__":
    main()
