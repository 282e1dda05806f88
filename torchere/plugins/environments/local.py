"""No launcher: torchere starts this node's ranks itself."""

import os
import socket
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from torchere.errors import ConfigurationError
from torchere.launcher_variables import PARENT_PID as PARENT_PID
from torchere.plugins.environments.base import ClusterEnvironment

_has_started_ranks = False
_has_been_a_node = False


class LocalEnvironment(ClusterEnvironment):
    """The job is as large as the Trainer's ``devices`` and ``num_nodes`` say.

    For several nodes, run the program once on each with ``MASTER_ADDR``, ``MASTER_PORT`` and ``NODE_RANK`` set.
    """

    def __init__(self) -> None:
        self._ranks_per_node = 1
        self._num_nodes = 1
        self._port = 0
        self.listener: socket.socket | None = None
        """The reserved port, until rank 0 serves the store on it."""

    @property
    def creates_processes_externally(self) -> bool:
        return False

    @staticmethod
    def detect() -> bool:
        is_their_parent = _has_started_ranks and dist.is_initialized()
        return LocalEnvironment.is_child() or is_their_parent

    @staticmethod
    def is_child() -> bool:
        """Whether torchere started this process."""
        return PARENT_PID in os.environ

    @property
    def main_address(self) -> str:
        return os.environ.get("MASTER_ADDR", "127.0.0.1")

    @property
    def main_port(self) -> int:
        return self._port or int(os.environ.get("MASTER_PORT", 0))

    def world_size(self) -> int:
        return self._ranks_per_node * self._num_nodes

    def global_rank(self) -> int:
        return self.node_rank() * self._ranks_per_node + self.local_rank()

    def local_rank(self) -> int:
        return int(os.environ["LOCAL_RANK"]) if self.is_child() and self._ranks_per_node > 1 else 0

    def node_rank(self) -> int:
        return int(os.environ.get("NODE_RANK", 0)) if self._num_nodes > 1 else 0

    def local_world_size(self) -> int:
        return self._ranks_per_node

    def num_nodes(self) -> int:
        return self._num_nodes

    def plan(self, ranks_per_node: int, num_nodes: int | None) -> None:
        self._ranks_per_node, self._num_nodes = ranks_per_node, num_nodes or 1
        missing = [name for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK") if name not in os.environ]
        if self._num_nodes > 1 and missing:
            raise ConfigurationError(
                f"num_nodes={num_nodes}, but no launcher started this process. Start it with torchrun, srun "
                f"or mpirun, or run it on each node with {', '.join(missing)} set."
            )

    def reserve_port(self) -> None:
        """Take a free port and keep it, so that no other job can get it before rank 0 does."""
        global _has_been_a_node
        _has_been_a_node |= self._num_nodes > 1
        if self._num_nodes == 1 < self._ranks_per_node:
            self.listener = socket.create_server((self.main_address, int(os.environ.get("MASTER_PORT", 0))))
            self._port = self.listener.getsockname()[1]

    def variables_for(self, local_rank: int) -> dict[str, str]:
        """The environment variables that make a new process that local rank."""
        variables = {
            PARENT_PID: os.getpid(),
            "MASTER_ADDR": self.main_address,
            "MASTER_PORT": self.main_port,
            "WORLD_SIZE": self.world_size(),
            "RANK": self.node_rank() * self._ranks_per_node + local_rank,
            "LOCAL_WORLD_SIZE": self._ranks_per_node,
            "LOCAL_RANK": local_rank,
        }
        return {name: str(value) for name, value in variables.items()}

    def create_store(self, timeout: timedelta) -> dist.Store:
        global _has_started_ranks
        _has_started_ranks = True
        if self.world_size() == 1:
            return dist.HashStore()
        if self.listener is None or self.global_rank() != 0:
            return super().create_store(timeout)
        descriptor, self.listener = self.listener.detach(), None
        address, port = self.main_address, self.main_port
        return dist.TCPStore(address, port, self.world_size(), True, timeout, master_listen_fd=descriptor)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"listener": None}


def has_been_a_node() -> bool:
    """Whether this process has started ranks for a job of several nodes, which accounts for its ``NODE_RANK``."""
    return _has_been_a_node
