"""torchrun, and any launcher that sets the same variables."""

import os
from datetime import timedelta
from itertools import count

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
        return without_stale_keys(store, self.global_rank(), self.world_size(), timeout)


def without_stale_keys(store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> dist.Store:
    """A part of ``store`` that no earlier start of the job has written to. All ranks call this together.

    torchrun's store outlives a restart, and still holds the addresses of the ranks that died. Its count of restarts
    differs from node to node, so the ranks number their attempts themselves. They wait in the first attempt that has
    no outcome. Rank 0 rejects that one, since dead ranks may have been counted in it, and accepts the next.
    """
    attempts = (dist.PrefixStore(f"torchere/attempt_{number}", store) for number in count())
    undecided = (attempt for attempt in attempts if not attempt.check(["outcome"]))
    if rank == 0:
        next(undecided).set("outcome", "rejected")
    while True:
        attempt = next(undecided)
        if attempt.add("ranks", 1) == world_size:
            attempt.set("complete", "")
        if rank == 0:
            attempt.wait(["complete"], timeout)
            attempt.set("outcome", "accepted")
        attempt.wait(["outcome"], timeout)
        if attempt.get("outcome") == b"accepted":
            return attempt
