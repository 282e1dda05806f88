"""Trying a training type's collectives on values whose results are known."""

import torch

from torchere.strategies import TrainingTypePlugin

_LARGE = 100_003  # As a count of tokens may be. Half precision cannot hold it.


def wrong_collective(strategy: TrainingTypePlugin) -> str | None:
    """Describes the first that gives this rank a wrong result. All ranks call this together."""
    own, count = strategy.global_rank + 1.0, strategy.world_size
    of_all, total = [rank + 1.0 for rank in range(count)], count * (count + 1) / 2

    def value() -> torch.Tensor:
        return torch.tensor([own], dtype=torch.float32, device=strategy.root_device)

    reductions = {"mean": total / count, "sum": total, "min": 1.0, "max": float(count)}
    results = {
        f"reduce(reduce_op={op!r})": ([round(strategy.reduce(value(), reduce_op=op).item(), 2)], [right])
        for op, right in reductions.items()
    }
    results |= {
        "all_gather": (strategy.all_gather(value()).flatten().tolist(), of_all),
        "gather_objects": (list(strategy.gather_objects(own)), of_all),
        "gather_on_rank_zero": (list(strategy.gather_on_rank_zero(own) or of_all), of_all),
        f"broadcast(src={count - 1})": ([strategy.broadcast(own, count - 1)], [float(count)]),
        "agree": (list(strategy.agree([own, _LARGE * (own == 1)])), [total, _LARGE]),
    }
    for call, (found, right) in results.items():
        if found != right:
            return f"Where rank r passes r + 1, {call} returned {found} and not {right}"
    return None
