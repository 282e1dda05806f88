"""A process group that the program made itself."""

import os

import torch.distributed as dist

from torchere.plugins.environments.base import ClusterEnvironment


class ProcessGroupEnvironment(ClusterEnvironment):
    """Takes the ranks from ``torch.distributed``. Without ``LOCAL_RANK`` they are taken to share one node."""

    @staticmethod
    def detect() -> bool:
        return dist.is_available() and dist.is_initialized()

    @property
    def main_address(self) -> str:
        return os.environ.get("MASTER_ADDR", "127.0.0.1")

    @property
    def main_port(self) -> int:
        return int(os.environ.get("MASTER_PORT", 0))

    def world_size(self) -> int:
        return dist.get_world_size()

    def global_rank(self) -> int:
        return dist.get_rank()

    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", self.global_rank()))

    def node_rank(self) -> int:
        return int(os.environ.get("NODE_RANK", 0))

    def local_world_size(self) -> int | None:
        if "LOCAL_RANK" not in os.environ:
            return self.world_size()
        return int(os.environ.get("LOCAL_WORLD_SIZE", 0)) or None
