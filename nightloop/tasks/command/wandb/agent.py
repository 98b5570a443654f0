"""The environment in which a script's `wandb` has the trial's parameters, with no login and no network."""

import os
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path

import yaml

from nightloop.config.recipe import Params

SWEEP_ID = "nightloop"
CURVE_FILE = "NIGHTLOOP_WANDB_CURVE"
"""The variable that tells `startup.py` where to note the values of the metric."""
QUIET_AND_OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",  # or its farewell, and not the script's error, would be a failed trial's last line
    "WANDB_CONSOLE": "off",
    "WANDB_DISABLE_CODE": "true",
    "WANDB_DISABLE_GIT": "true",
    "WANDB__DISABLE_META": "true",
    "WANDB__DISABLE_STATS": "true",
}
OF_ANOTHER_RUN = ("WANDB_SERVICE", "WANDB_RESUME", "WANDB_DISABLED", "WANDB_LAUNCH")
"""The user's shell may have these, and a trial must not inherit them."""


def agent_environment(
    environment: Mapping[str, str], config: Params, metric: str, scratch: Path, home: Path
) -> dict[str, str]:
    """Returns the trial's environment with W&B's part in it. The files that it names are written into `scratch`."""
    config_file = scratch / "config.yaml"
    entries = {name: {"value": value} for name, value in config.items()}
    config_file.write_text(yaml.safe_dump({"wandb_version": 1} | entries, sort_keys=False), "ascii")

    startup = scratch / "startup"
    startup.mkdir()
    shutil.copyfile(Path(__file__).with_name("startup.py"), startup / "sitecustomize.py")
    python_path = filter(None, [str(startup), environment.get("PYTHONPATH")])

    inherited = {name: value for name, value in environment.items() if name not in OF_ANOTHER_RUN}
    of_this_run = {
        "PYTHONPATH": os.pathsep.join(python_path),
        "WANDB_SWEEP_PARAM_PATH": str(config_file),
        "NIGHTLOOP_WANDB_METRIC": metric,
        CURVE_FILE: str(scratch / "curve.txt"),
        "WANDB_SWEEP_ID": SWEEP_ID,
        "WANDB_RUN_ID": uuid.uuid4().hex[:8],
        "WANDB_DIR": str(home),
        # Artifacts are staged there for an upload, which never comes.
        "WANDB_DATA_DIR": str(scratch / "data"),
        "WANDB_CACHE_DIR": str(scratch / "cache"),
    }
    return inherited | QUIET_AND_OFFLINE | of_this_run
