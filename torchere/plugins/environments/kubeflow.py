"""Kubeflow's PyTorchJob, and any launcher that sets the same variables and starts one process on each node."""

import os
from datetime import timedelta

import torch.distributed as dist

from torchere.errors import ConfigurationError
from torchere.launcher_variables import counts_several, number
from torchere.plugins.environments.base import ClusterEnvironment, required_number, required_text
from torchere.plugins.environments.process_group import ProcessGroupEnvironment
from torchere.plugins.environments.slurm import is_shell_of_allocation

_WHO_SETS_IT = "A PyTorchJob sets it if it has a Master replica. One with an elasticPolicy must run torchrun."
_USE_TORCHRUN = (
    "For several ranks in a pod, make its command `torchrun train.py`, which reads the job's PET_ variables."
)

_has_met_other_pods = False


class KubeflowEnvironment(ClusterEnvironment):
    """Each pod is a node with one rank. A pod that runs torchrun is torchrun's."""

    @staticmethod
    def detect() -> bool:
        has_a_place = number("RANK") is not None and counts_several("WORLD_SIZE")
        knows_where_to_meet = {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
        # With either of these, a node may have several ranks. NODE_RANK asks torchere to start them.
        is_alone_on_node = number("LOCAL_RANK") is None and number("NODE_RANK") is None
        has_own_group = ProcessGroupEnvironment.detect() and not _has_met_other_pods
        is_anothers_job = has_own_group or is_shell_of_allocation()
        return has_a_place and knows_where_to_meet and is_alone_on_node and not is_anothers_job

    @property
    def main_address(self) -> str:
        return required_text(self, "MASTER_ADDR", _WHO_SETS_IT)

    @property
    def main_port(self) -> int:
        return required_number(self, "MASTER_PORT", _WHO_SETS_IT)

    def world_size(self) -> int:
        return required_number(self, "WORLD_SIZE", _WHO_SETS_IT)

    def global_rank(self) -> int:
        return required_number(self, "RANK", _WHO_SETS_IT)

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self.global_rank()

    def local_world_size(self) -> int:
        return 1

    def num_nodes(self) -> int:
        return self.world_size()

    def plan(self, ranks_per_node: int, num_nodes: int | None) -> None:
        if (pods := number("PET_NNODES")) not in (None, self.world_size()):  # The others would be waited for in vain.
            raise ConfigurationError(
                f"WORLD_SIZE={self.world_size()} counts nprocPerNode ranks in each of PET_NNODES={pods} pods, but "
                f"this pod has started only one process. {_USE_TORCHRUN}"
            )
        if self.global_rank() >= self.world_size():
            raise ConfigurationError(
                f"RANK={self.global_rank()} is no rank of WORLD_SIZE={self.world_size()}. Number the ranks from 0."
            )
        if ranks_per_node > 1:
            raise ConfigurationError(
                f"The Trainer asks for {ranks_per_node} devices on each node, but RANK and WORLD_SIZE without "
                f"LOCAL_RANK mean one rank on each, as in a PyTorchJob. Leave devices out. {_USE_TORCHRUN} If you "
                "start the processes yourself, set LOCAL_RANK too."
            )
        super().plan(ranks_per_node, num_nodes)

    def create_store(self, timeout: timedelta) -> dist.Store:
        global _has_met_other_pods
        _has_met_other_pods = True
        return super().create_store(timeout)
