import json
import os
import subprocess
import sys
from pathlib import Path


def test_workers_stay_warm_until_they_overrun_or_outgrow_their_memory():
    behaviours = ["behave", "behave", "hoard", "behave", "dawdle", "raise", "behave"]
    output = subprocess.check_output([sys.executable, Path(__file__).with_name("misbehaving.py"), *behaviours])
    first, second, hoarder, third, dawdler, raiser, last = json.loads(output.splitlines()[-1])
    assert first["score"] == second["score"] != third["score"] != last["score"]  # the scores are process ids
    assert first["reason"] == f"nice {os.nice(0)}"
    assert (hoarder["reason"][:13], hoarder["machine_fault"]) == ("out of memory", False)
    assert (dawdler["reason"][:25], dawdler["machine_fault"]) == ("timed out: still training", False)
    assert (raiser["reason"], raiser["machine_fault"]) == ("the worker raised OSError: the disk is gone", True)
