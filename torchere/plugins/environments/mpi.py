"""Open MPI's mpirun. It only starts the processes: they talk through gloo or NCCL."""

import os

from torchere.errors import ConfigurationError
from torchere.plugins.environments.base import ClusterEnvironment, port_of_job


class MPIEnvironment(ClusterEnvironment):
    @staticmethod
    def detect() -> bool:
        started_by_mpirun = "OMPI_COMM_WORLD_RANK" in os.environ
        has_other_ranks = int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1)) > 1
        return started_by_mpirun and has_other_ranks

    @property
    def main_address(self) -> str:
        if "MASTER_ADDR" not in os.environ and self.num_nodes() != 1:
            raise ConfigurationError(
                "mpirun does not tell the ranks where rank 0 runs. Add -x MASTER_ADDR=<its host> to mpirun."
            )
        return os.environ.get("MASTER_ADDR", "127.0.0.1")

    @property
    def main_port(self) -> int:
        return port_of_job(os.environ.get("PMIX_NAMESPACE", ""))

    def world_size(self) -> int:
        return int(os.environ["OMPI_COMM_WORLD_SIZE"])

    def global_rank(self) -> int:
        return int(os.environ["OMPI_COMM_WORLD_RANK"])

    def local_rank(self) -> int:
        return int(os.environ["OMPI_COMM_WORLD_LOCAL_RANK"])

    def node_rank(self) -> int:
        # mpirun gives no index of the node (its NODE_RANK is something else). This holds for equal nodes
        # filled one after another, which is its default.
        return self.global_rank() // self.local_world_size()

    def local_world_size(self) -> int:
        return int(os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"])

    def num_nodes(self) -> int | None:
        return 1 if self.local_world_size() == self.world_size() else None
