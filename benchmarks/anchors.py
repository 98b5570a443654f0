"""Every Q anchor's score under the Q protocol, as a Markdown table. 18 minutes on two cores."""

import argparse
from functools import partial

from benchmarks.common import anchor_trial, cells, q_task, run_interleaved
from nightloop.models.anchors import ANCHORS
from nightloop.models.files import load
from nightloop.models.size import size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    names = [name for name, anchor in ANCHORS.items() if anchor.group == "q"]
    with q_task() as task:
        results = run_interleaved([partial(anchor_trial, task, name, options.seconds) for name in names], options.seeds)
    print("| Anchor | Parameters | Bits per byte | Tokens/s |\n|---|--:|--:|--:|")
    for name, own in sorted(zip(names, results, strict=True), key=lambda row: sum(score for score, _ in row[1])):
        print(f"| `{name}` | {size(load(ANCHORS[name].path), 1).parameters:,} | {cells(own)} |")


if __name__ == "__main__":
    main()
