"""A real Ray cluster on one machine. Each node has its own network, processes, home and view of the files.

Use it inside new network, mount and process namespaces, which have no route out and take everything down with them.
"""

import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.faults.namespaces import UNSHARE
from tests.support import until

RAY = [str(Path(sys.executable).with_name("ray")), "start", "--disable-usage-stats", '--resources={"TPU": 0}']
RAY += ["--num-gpus=0", f"--object-store-memory={80 * 2**20}", "--block"]
ADDRESS = "10.77.0.1:6379"


class Machines:
    """A Ray cluster's head, and the nodes that a test adds to it. No node can see the folder `private`."""

    def __init__(self, folder, private):
        self.folder = folder
        self._private = private
        self._scratch = tempfile.mkdtemp(prefix="ray", dir="/tmp")
        subprocess.check_call(["mount", "-t", "tmpfs", "tmpfs", self._scratch])
        for command in (
            "link set lo up",
            "link add hub type bridge",
            "addr add 10.77.0.1/24 dev hub",
            "link set hub up",
        ):
            subprocess.check_call(["ip", *command.split()])
        assert "default" not in subprocess.check_output(["ip", "route"], text=True)
        os.environ.update(
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(32),
            RAY_health_check_period_ms="1000",
            RAY_health_check_timeout_ms="4000",
            RAY_health_check_failure_threshold="3",
            HOME=str(self.home(1)),
        )
        os.environ.pop("XDG_CACHE_HOME", None)
        head = ["--head", "--node-ip-address=10.77.0.1", "--num-cpus=0", "--include-dashboard=false"]
        self._start(1, [*RAY, *head, f"--temp-dir={self._scratch}"])
        self._await(1)

    def home(self, number):
        (home := self.folder / f"home-{number}").mkdir(exist_ok=True)
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks the clouds' metadata addresses who it is
        return home

    def add(self, number, **environment):
        """Killing the process that it returns is that machine's power cut."""
        script = f"""set -e; mount -t tmpfs tmpfs "$0"; mount -t tmpfs tmpfs {self._scratch}; cd "$HOME"
            echo apart; read wired
            ip link set lo up; ip addr add 10.77.0.{number}/24 dev own{number}; ip link set own{number} up
            exec "$@" """
        apart = [*UNSHARE, "sh", "-c", script, self._private]
        joining = [f"--address={ADDRESS}", f"--node-ip-address=10.77.0.{number}", "--num-cpus=1"]
        node = self._start(number, [*apart, *RAY, *joining], **environment)
        until(lambda: "apart" in self._log(number).read_text())
        subprocess.check_call(f"ip link add to{number} type veth peer name own{number} netns {node.pid}".split())
        subprocess.check_call(f"ip link set to{number} master hub up".split())
        node.stdin.write(b"\n")
        node.stdin.close()
        self._await(number)
        return node

    def _log(self, number):
        return self.folder / f"node-{number}.log"

    def _start(self, number, command, **environment):
        environment = os.environ | {"HOME": str(self.home(number)), "PYTHONUNBUFFERED": "1"} | environment
        with self._log(number).open("wb") as log:
            return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment)

    def _await(self, number):
        until(lambda: "Ray runtime started" in self._log(number).read_text())
