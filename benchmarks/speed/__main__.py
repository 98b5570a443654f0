"""Every speed target beside its peer, from interleaved repeats in one run. Some 25 minutes on two cores.

python -m benchmarks.speed [training] [fly] [learning] [trial] [generation] [serving] [mirror]
    [engine] [workers] [commands]
"""

import argparse
import compileall
import platform
import tempfile
from importlib.metadata import version
from pathlib import Path

from benchmarks.speed import commands, engine, fly, generation, learning, mirror, serving, training, trial, workers
from nightloop.orchestrator.workers.allocation import usable_cores
from nightloop.training.device import Hardware

ALONE = {
    "training": training.main,
    "fly": fly.main,
    "learning": learning.main,
    "trial": trial.main,
    "generation": generation.main,
    "serving": serving.main,
    "mirror": mirror.main,
}
ON_A_LONG_SEARCH = {"engine": None, "commands": commands.main, "workers": workers.main}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=[*ALONE, *ON_A_LONG_SEARCH])
    parser.add_argument("--trials", type=int, default=10_000, help="of the long search")
    options = parser.parse_args()
    if unknown := set(options.parts) - {*ALONE, *ON_A_LONG_SEARCH}:
        parser.error(f"there is no part {min(unknown)}")
    compileall.compile_dir(Path(__file__).parents[2] / "nightloop", quiet=1)  # as pip has done for the peers
    hardware = Hardware.take(threads=1).describe()
    libraries = ", ".join(f"{name} {version(name)}" for name in ("transformers", "ray", "mlflow", "optuna"))
    print(f"{usable_cores()} cores: {hardware}. Python {platform.python_version()}, {libraries}.")
    for name, part in ALONE.items():
        if name in options.parts:
            part()
    if ON_A_LONG_SEARCH.keys() & set(options.parts):
        with tempfile.TemporaryDirectory() as folder:
            engine.long_search(Path(folder), options.trials, hardware)
            for name, part in ON_A_LONG_SEARCH.items():
                if part and name in options.parts:
                    part(Path(folder))


if __name__ == "__main__":
    main()
