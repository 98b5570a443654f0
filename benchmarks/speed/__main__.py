"""Every speed target beside its peer, from interleaved repeats in one run. Some 50 minutes on two cores.

python -m benchmarks.speed [training] [mechanisms] [fly] [learning] [trial] [threads] [generation] [serving] [mirror]
    [commands] [engine] [workers]
"""

import argparse
import compileall
import platform
import tempfile
from importlib.metadata import version
from pathlib import Path

from benchmarks.speed import (
    commands,
    engine,
    fly,
    generation,
    learning,
    mechanisms,
    mirror,
    services,
    serving,
    threads,
    training,
    trial,
    workers,
)
from nightloop.orchestrator.workers.allocation import usable_cores
from nightloop.training.device import Hardware


def time_commands() -> None:
    with tempfile.TemporaryDirectory() as folder:
        commands.main(Path(folder))
        services.main(Path(folder))


ALONE = {
    "training": training.main,
    "mechanisms": mechanisms.main,
    "fly": fly.main,
    "learning": learning.main,
    "trial": trial.main,
    "threads": threads.main,
    "generation": generation.main,
    "serving": serving.main,
    "mirror": mirror.main,
    "commands": time_commands,
}
ON_A_LONG_SEARCH = ("engine", "workers")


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
    if set(ON_A_LONG_SEARCH) & set(options.parts):
        with tempfile.TemporaryDirectory() as folder:
            engine.long_search(Path(folder), options.trials, hardware)
            if "workers" in options.parts:
                workers.main(Path(folder))


if __name__ == "__main__":
    main()
