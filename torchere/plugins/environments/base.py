"""What a cluster environment tells about the job."""

import os
import zlib
from abc import ABC, abstractmethod
from datetime import timedelta

import torch.distributed as dist

from torchere.errors import ConfigurationError
from torchere.launcher_variables import number


class ClusterEnvironment(ABC):
    """Says which rank this process is, how many there are, and where they meet."""

    @property
    def creates_processes_externally(self) -> bool:
        """Whether a launcher has started all ranks, and so decides how many there are."""
        return True

    @staticmethod
    def detect() -> bool:
        """Whether this environment's launcher started this process."""
        return False

    @property
    @abstractmethod
    def main_address(self) -> str:
        """The host of rank 0."""

    @property
    @abstractmethod
    def main_port(self) -> int: ...

    @abstractmethod
    def world_size(self) -> int: ...

    @abstractmethod
    def global_rank(self) -> int: ...

    @abstractmethod
    def local_rank(self) -> int: ...

    @abstractmethod
    def node_rank(self) -> int: ...

    def local_world_size(self) -> int | None:
        """The number of ranks on this node, if the launcher tells."""
        return None

    def num_nodes(self) -> int | None:
        """The number of nodes, if the launcher tells."""
        return None

    def plan(self, ranks_per_node: int, num_nodes: int | None) -> None:
        """Learn what the Trainer asks for. Where the launcher has decided already, the two must agree."""
        launcher = type(self).__name__
        if self.local_world_size() not in (None, ranks_per_node):
            raise ConfigurationError(
                f"The Trainer asks for {ranks_per_node} devices on each node, but the launcher ({launcher}) "
                f"started {self.local_world_size()} processes on this one. Leave devices out, or make the two "
                'equal. For processes that train apart, pass strategy="single_device".'
            )
        if num_nodes is not None and self.num_nodes() not in (None, num_nodes):
            raise ConfigurationError(
                f"The Trainer asks for num_nodes={num_nodes}, but the launcher ({launcher}) uses "
                f"{self.num_nodes()}. Leave num_nodes out, or make the two equal."
            )

    def create_store(self, timeout: timedelta) -> dist.Store:
        """Connect to the key-value store through which the ranks find each other. Rank 0 serves it."""
        is_server = self.global_rank() == 0
        return dist.TCPStore(self.main_address, self.main_port, self.world_size(), is_server, timeout)


def required_text(environment: ClusterEnvironment, name: str, fix: str) -> str:
    if not os.environ.get(name):
        raise ConfigurationError(f"{type(environment).__name__} needs the variable {name}, which is not set. {fix}")
    return os.environ[name]


def required_number(environment: ClusterEnvironment, name: str, fix: str) -> int:
    if (value := number(name)) is None:
        text = required_text(environment, name, fix)
        raise ConfigurationError(f"{type(environment).__name__} needs a whole number, but {name}={text!r}. {fix}")
    return value


def port_of_job(job: str) -> int:
    """``MASTER_PORT``, or else a port that all ranks of this job arrive at and other jobs hardly ever do."""
    ports = range(15000, 32000)  # Below those that Linux hands out to clients.
    return int(os.environ.get("MASTER_PORT") or ports[zlib.crc32(job.encode()) % len(ports)])
