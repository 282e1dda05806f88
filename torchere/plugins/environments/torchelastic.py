"""torchrun, and any launcher that sets the same variables."""

import os
from datetime import timedelta
from itertools import count

import torch.distributed as dist

from torchere.errors import RankError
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
    differs from node to node, so the ranks number their attempts to meet themselves, and join the first that has no
    outcome. Each world size has attempts of its own, so every rank that died in one has a successor, who rejects it.
    """
    store = dist.PrefixStore(f"torchere/world_of_{world_size}", store)
    start = store.add(starts := f"starts_of_rank_{rank}", 1)
    attempts = (dist.PrefixStore(f"attempt_{number}", store) for number in count())
    undecided = (attempt for attempt in attempts if not attempt.check(["outcome"]))
    while not _is_accepted(attempt := next(undecided), rank, world_size, timeout):
        if store.add(starts, 0) != start:
            raise RankError(
                f"Another process has joined this job as rank {rank} of {world_size}, so this one is stopping. Unless "
                "it is left over from before a restart, give each node its own --node-rank, and each job its own port."
            )
    return attempt


def _is_accepted(attempt: dist.Store, rank: int, world_size: int, timeout: timedelta) -> bool:
    """Whether every rank came exactly once, and was still alive when the last one came."""
    if attempt.add(f"rank_{rank}", 1) > 1:
        attempt.set("closed", "")  # Wakes those who wait for the last rank.
        attempt.compare_set("outcome", "", "rejected")
        return False
    if attempt.add("arrived", 1) == world_size:
        attempt.set("closed", "")
    attempt.wait(["closed"], timeout)
    if attempt.add("alive", 1) == world_size:
        attempt.compare_set("outcome", "", "accepted")
    attempt.wait(["outcome"], timeout)
    return attempt.get("outcome") == b"accepted"
