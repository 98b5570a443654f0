"""One node of a cluster, as a host of workers."""

import logging
import math
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nightloop.config.loop_yaml import Config
from nightloop.errors import NightloopError
from nightloop.orchestrator.workers.allocation import share_out
from nightloop.orchestrator.workers.cluster.file_sync import FileSync
from nightloop.orchestrator.workers.cluster.installation import installation_reader
from nightloop.orchestrator.workers.cluster.node_agent import NodeAgent
from nightloop.orchestrator.workers.local_ray import WORKER_SETTINGS
from nightloop.orchestrator.workers.ray_errors import error_line
from nightloop.tasks.base import Job
from nightloop.tasks.resources import WorkerResources

POLL_SECONDS = 0.5
SILENT_SECONDS = 4
"""A node that has not been heard for so long no longer counts as answering."""
AGENT_THREADS = 4
"""So that a node's agent answers while it is receiving a file."""

NodeInfo = dict[str, Any]
"""One entry of `ray.nodes()`."""

_log = logging.getLogger(__name__)


class RemoteHost:
    """The `Host` that is a cluster's node. It acts through the node's `NodeAgent`.

    The engine must never wait for a node. So one thread sets the node up and then polls it, and another sends files.
    """

    start_seconds = math.inf
    """Others may be using the cluster."""

    def __init__(self, node: NodeInfo, config: Config, on_gpus: bool) -> None:
        self.name = f"node {node['NodeManagerAddress']}"
        self.gone: str | None = None
        self.unfit = False
        """Whether it is gone for a reason that its owner has to mend."""
        self.shares: list[WorkerResources] = []
        """One for each worker that it has room for, once that is known."""
        self.workers_started = 0

        self._node = node
        self._config = config
        self._on_gpus = on_gpus
        self._on_this_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        self._agent: Any = None
        self._memories: dict[int, int] = {}
        self._heard_at = -math.inf
        self._gone_at = math.inf
        self._files = FileSync(self._ask)
        self._sender = ThreadPoolExecutor(1)
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    @property
    def answers(self) -> bool:
        return not self.gone and time.monotonic() - self._heard_at < SILENT_SECONDS

    @property
    def seconds_gone(self) -> float:
        return time.monotonic() - self._gone_at

    def actor_options(self, resources: WorkerResources) -> dict[str, Any]:
        gpus = 0 if resources.gpu is None else 1
        return {
            "num_cpus": resources.threads,
            "num_gpus": gpus,
            "scheduling_strategy": self._on_this_node,
            "runtime_env": {"env_vars": WORKER_SETTINGS},
        }

    def deliver(self, job: Job) -> Future[Job]:
        return self._sender.submit(job.relocated, self._files)

    def adopt(self, pid: int) -> None:
        self._agent.adopt.remote(pid)

    def memory(self, pid: int) -> int:
        return self._memories.get(pid, 0)

    def kill(self, pid: int) -> None:
        self._agent.kill.remote(pid)

    def give_up(self, reason: str) -> None:
        self.lose(reason.removesuffix("."), unfit=True)

    def lose(self, reason: str, unfit: bool = False) -> None:
        """Mark the node as gone. The first reason stands."""
        if self.gone:
            return
        self._gone_at = time.monotonic()
        self.unfit = unfit
        self.gone = reason  # last, since another thread reads the rest as soon as it sees this

    def close(self) -> None:
        self.lose("the search has stopped")
        self._sender.shutdown(cancel_futures=True)
        self._watcher.join()

    def _watch(self) -> None:
        """Set the node up, and then poll its workers' memory until it is gone."""
        try:
            difference = self._difference_in_installation()
            if difference:
                self.give_up(difference)
                return
            self._agent = ray.remote(NodeAgent).options(max_concurrency=AGENT_THREADS, **self._helper_options).remote()
            self.shares = self._share_out()
            while True:
                self._memories = self._ask("memories")
                self._heard_at = time.monotonic()
                time.sleep(POLL_SECONDS)
        except (RayError, NightloopError) as error:
            self.lose(f"its node was lost ({error_line(error)})")
        except Exception as error:  # with this thread gone, the node would be neither lost nor answering
            _log.debug("The watcher of %s failed.", self.name, exc_info=True)
            never_answered = self._heard_at == -math.inf
            self.lose(f"it cannot be watched ({type(error).__name__}: {error_line(error)})", unfit=never_answered)

    @property
    def _helper_options(self) -> dict[str, Any]:
        """Ray's options for work on this node that takes no worker's place."""
        return {"num_cpus": 0, "scheduling_strategy": self._on_this_node}

    def _difference_in_installation(self) -> str | None:
        read_installation = installation_reader()
        theirs = self._wait_for(ray.remote(read_installation).options(**self._helper_options).remote())
        ours = read_installation()
        packages = ("nightloop", "torch") if self._config.task.traits.trains_models else ("nightloop",)
        for name in packages:
            if theirs[name] != ours[name]:
                return f"its {name} is {theirs[name]}, and this machine's is {ours[name]}. Install the same"
        return None

    def _share_out(self) -> list[WorkerResources]:
        """Divide the node among workers, within both what it really has and what it offers to Ray."""
        wanted = self._config.workers.model_copy(update={"count": None})  # the count is of all nodes together
        timed = self._config.budget.is_timed
        offered = self._node["Resources"]
        offered_cores = int(offered["CPU"])
        cores, memory = self._ask("capacity", timed)
        gpus = 0
        if self._on_gpus:
            gpus = min(int(offered["GPU"]), offered_cores // wanted.cpus)
        shares = share_out(
            wanted,
            cores=min(cores, offered_cores),
            memory=min(memory, int(offered.get("memory", memory))),
            gpus=[0] * gpus,  # Ray shows each worker only its own GPU
        )
        return [replace(resources, remote=True, timed=timed) for resources in shares]

    def _ask(self, method: str, *arguments: object) -> Any:
        """Call a method of the node's agent, and wait for its answer."""
        return self._wait_for(getattr(self._agent, method).remote(*arguments))

    def _wait_for(self, reference: Any) -> Any:
        while not self.gone:
            with suppress(GetTimeoutError):
                return ray.get(reference, timeout=POLL_SECONDS)
        raise NightloopError(self.gone)
