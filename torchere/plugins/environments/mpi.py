"""The mpirun of Open MPI, MPICH or Intel MPI. It only starts the processes: they talk through gloo or NCCL."""

import os
import socket
import struct
from dataclasses import dataclass

from torchere.errors import ConfigurationError
from torchere.launcher_variables import counts_several, number
from torchere.plugins.environments.base import ClusterEnvironment, port_of_job, required_number

_WHO_SETS_IT = "Start the program with the mpirun of Open MPI, MPICH or Intel MPI."


@dataclass(frozen=True)
class _Launcher:
    """The names of its variables, and its option that gives all ranks another."""

    rank: str
    size: str
    local_rank: str
    local_size: str
    option: str

    def has_started_this_process(self) -> bool:
        return all(number(name) is not None for name in (self.rank, self.size, self.local_rank, self.local_size))


_OPEN_MPI = _Launcher(
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "-x {}={}",
)
# MPICH's launcher, which Intel MPI shares. `srun --mpi=pmi2` sets only the first two, and stays Slurm's.
_HYDRA = _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "-genv {} {}")


def _launcher() -> _Launcher:
    return _HYDRA if _HYDRA.has_started_this_process() and not counts_several(_OPEN_MPI.size) else _OPEN_MPI


class MPIEnvironment(ClusterEnvironment):
    """Reads the launcher's variables. No MPI library is loaded."""

    @staticmethod
    def detect() -> bool:
        launcher = _launcher()
        return launcher.has_started_this_process() and counts_several(launcher.size)

    @property
    def main_address(self) -> str:
        if not os.environ.get("MASTER_ADDR") and self.num_nodes() != 1:
            option = _launcher().option.format("MASTER_ADDR", "<its host>")
            raise ConfigurationError(f"mpirun does not tell the ranks where rank 0 runs. Add {option} to mpirun.")
        return os.environ.get("MASTER_ADDR") or "127.0.0.1"

    @property
    def main_port(self) -> int:
        if _launcher() is _OPEN_MPI or os.environ.get("MASTER_PORT"):
            return port_of_job(os.environ.get("PMIX_NAMESPACE", ""))
        # Hydra gives a job no name, and on a fixed port the ranks of two jobs could join each other.
        if self.num_nodes() == 1 and (proxy := _pid_of_hydras_proxy()):
            return port_of_job(str(proxy))
        option = _HYDRA.option.format("MASTER_PORT", "<a free port on rank 0's host>")
        raise ConfigurationError(f"mpirun does not tell the ranks on which port to meet. Add {option} to mpirun.")

    def world_size(self) -> int:
        return required_number(self, _launcher().size, _WHO_SETS_IT)

    def global_rank(self) -> int:
        return required_number(self, _launcher().rank, _WHO_SETS_IT)

    def local_rank(self) -> int:
        return required_number(self, _launcher().local_rank, _WHO_SETS_IT)

    def node_rank(self) -> int:
        # mpirun gives no index of the node (Open MPI's NODE_RANK is something else). This holds for equal nodes
        # filled one after another, which is Open MPI's default, and Hydra's with -ppn.
        return self.global_rank() // self.local_world_size()

    def local_world_size(self) -> int:
        return required_number(self, _launcher().local_size, _WHO_SETS_IT)

    def num_nodes(self) -> int | None:
        return 1 if self.local_world_size() == self.world_size() else None


def _pid_of_hydras_proxy() -> int | None:
    """One proxy starts all of a job's ranks on a node, and hands each a socket. A wrapper script passes that on."""
    descriptor = number("PMI_FD")
    if descriptor is None or not hasattr(socket, "SO_PEERCRED"):
        return None
    credentials = struct.Struct("iII")  # The peer's process, user and group.
    try:
        with socket.fromfd(descriptor, socket.AF_UNIX, socket.SOCK_STREAM) as copy:
            pid: int = credentials.unpack(copy.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size))[0]
    except OSError:
        return None
    return pid
