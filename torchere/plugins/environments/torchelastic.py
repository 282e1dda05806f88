"""torchrun, and any launcher that sets the same variables."""

import os
from datetime import timedelta

import torch.distributed as dist

from torchere.plugins.environments.base import ClusterEnvironment


class TorchElasticEnvironment(ClusterEnvironment):
    @staticmethod
    def detect() -> bool:
        knows_its_rank = {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys()
        knows_where_to_meet = {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
        return knows_its_rank and knows_where_to_meet

    @property
    def main_address(self) -> str:
        return os.environ["MASTER_ADDR"]

    @property
    def main_port(self) -> int:
        return int(os.environ["MASTER_PORT"])

    def world_size(self) -> int:
        return int(os.environ["WORLD_SIZE"])

    def global_rank(self) -> int:
        return int(os.environ["RANK"])

    def local_rank(self) -> int:
        return int(os.environ["LOCAL_RANK"])

    def node_rank(self) -> int:
        return int(os.environ.get("GROUP_RANK") or os.environ.get("NODE_RANK", "0"))

    def local_world_size(self) -> int | None:
        return int(os.environ.get("LOCAL_WORLD_SIZE", 0)) or None

    def num_nodes(self) -> int | None:
        return int(os.environ.get("GROUP_WORLD_SIZE", 0)) or None

    def create_store(self, timeout: timedelta) -> dist.Store:
        store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
        # The agent's store outlives a restart, and still holds the addresses of the ranks that died.
        return dist.PrefixStore(f"attempt_{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
