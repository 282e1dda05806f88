"""IBM LSF's jsrun."""

import os
import socket
from functools import cached_property
from pathlib import Path

from torchere.errors import ConfigurationError
from torchere.launcher_variables import counts_several, number
from torchere.plugins.environments.base import ClusterEnvironment, port_of_job, required_number, required_text

_WHO_SETS_IT = "Start the program with jsrun, within a job of bsub."


class LSFEnvironment(ClusterEnvironment):
    """The ranks come from jsrun's variables, and the hosts from the job's rank file."""

    @staticmethod
    def detect() -> bool:
        # A batch script has the first two as well, but is a single process.
        names = {"LSB_JOBID", "LSB_DJOB_RANKFILE", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_LOCAL_RANK"}
        return names <= os.environ.keys() and counts_several("JSM_NAMESPACE_SIZE")

    @property
    def main_address(self) -> str:
        if address := os.environ.get("MASTER_ADDR"):
            return address
        if self.num_nodes() == 1:
            return "127.0.0.1"
        if self.global_rank() == 0 and self.node_rank() != 0:
            raise ConfigurationError(
                f"The other ranks look for rank 0 on {self._hosts[0]}, the job's first compute host, but jsrun "
                f"started it on {socket.gethostname()}. Set MASTER_ADDR to that host."
            )
        return self._hosts[0]

    @property
    def main_port(self) -> int:
        # The elements of an array share LSB_JOBID, and each jsrun has a namespace of its own.
        parts = ("LSB_JOBID", "LSB_JOBINDEX", "PMIX_NAMESPACE")
        return port_of_job(".".join(os.environ.get(name, "") for name in parts))

    def world_size(self) -> int:
        return required_number(self, "JSM_NAMESPACE_SIZE", _WHO_SETS_IT)

    def global_rank(self) -> int:
        return required_number(self, "JSM_NAMESPACE_RANK", _WHO_SETS_IT)

    def local_rank(self) -> int:
        return required_number(self, "JSM_NAMESPACE_LOCAL_RANK", _WHO_SETS_IT)

    def node_rank(self) -> int:
        return 0 if self.num_nodes() == 1 else self._index_of_this_host

    def local_world_size(self) -> int | None:
        return number("JSM_NAMESPACE_LOCAL_SIZE")

    def num_nodes(self) -> int | None:
        return 1 if self.local_world_size() == self.world_size() else None  # jsrun may use only some of the hosts.

    @cached_property
    def _hosts(self) -> list[str]:
        """The rank file has a line for each slot. The first is the host of the batch script, which runs no rank."""
        path = required_text(self, "LSB_DJOB_RANKFILE", _WHO_SETS_IT)
        try:
            slots = Path(path).read_text("utf-8").split()
        except (OSError, UnicodeError) as error:
            raise ConfigurationError(
                f"LSB_DJOB_RANKFILE={path} cannot be read on {socket.gethostname()}: {error}. Copy it, in the batch "
                "script, to a folder that all hosts share, and set the variable to the copy."
            ) from error
        if not slots:
            raise ConfigurationError(f"LSB_DJOB_RANKFILE={path} lists no host. {_WHO_SETS_IT}")
        return list(dict.fromkeys(slots[1:] or slots))

    @cached_property
    def _index_of_this_host(self) -> int:
        mine = socket.gethostname()
        if mine in self._hosts:
            return self._hosts.index(mine)
        without_domains = [host.partition(".")[0] for host in self._hosts]
        if mine.partition(".")[0] not in without_domains:
            raise ConfigurationError(
                f"This host, {mine}, is not among the compute hosts in LSB_DJOB_RANKFILE, which begin with "
                f"{self._hosts[0]}. In a container, keep the host's name; or pass a ClusterEnvironment in plugins=."
            )
        return without_domains.index(mine.partition(".")[0])
