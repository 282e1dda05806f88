"""Reducing logged values by name across the ranks, at a cost that does not grow with their number.

The ranks first make sure that they mean the same names, and then all-reduce a few numbers for each.
"""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from torchere.distributed.reductions import all_alike, distinct
from torchere.strategies import TrainingTypePlugin
from torchere.trainer.logging.accumulators import Total, merge

K = TypeVar("K")

Row = dict[str, tuple[Any, float, str | None]]
"""One step's values for the loggers: the value, its weight, and how to reduce it across ranks, if at all."""

_SIGNS = {"min": -1, "max": 1}  # A minimum is the maximum of the negated values.


class Part(NamedTuple):
    value: float
    """For a mean, it is multiplied by the weight."""
    weight: float


class AcrossRanks:
    """All ranks call each method together. A name counts only on the ranks that logged it."""

    def __init__(self, strategy: TrainingTypePlugin) -> None:
        self.strategy = strategy

    def totals(self, mine: dict[str, Total]) -> dict[str, Total]:
        """The epoch's totals that have changed on any rank."""
        strategy, purpose = self.strategy, "reducing the epoch's metrics"
        plain = {name: mine[name].as_plain() for name in sorted(mine)}
        if strategy.world_size == 1:
            return {name: total for name, total in merge([plain]).items() if total.is_new}
        plain = plain if self._counts else {}
        merged = merge(distinct(strategy, {n: t | {"value": None, "weight": 0.0} for n, t in plain.items()}, purpose))
        new = {name: total for name, total in merged.items() if total.is_new}
        if new:  # The old ones go along, so that the order of the additions is the same after a resume.
            parts = {name: Part(t["value"], t["weight"]) for name, t in plain.items() if t["value"] is not None}
            for name, part in self._reduce(parts, {n: total.reduction for n, total in merged.items()}, purpose).items():
                merged[name].value, merged[name].weight = part
        return new

    def rows(self, rows: list[Row]) -> dict[tuple[int, str], float]:
        """The step values that were logged with ``sync_dist``, by the index of their row and their name."""
        purpose = "writing step metrics"
        synced = {(index, name): entry for index, row in enumerate(rows) for name, entry in row.items() if entry[2]}
        synced = synced if self._counts else {}
        layouts = distinct(self.strategy, [(key, str(synced[key][2])) for key in sorted(synced)], purpose)
        reductions = {key: reduction for layout in reversed(layouts) for key, reduction in layout}
        values = {key: Part(float(value), weight) for key, (value, weight, _) in synced.items() if weight}
        if self.strategy.world_size == 1:
            return {key: values[key].value if key in values else math.nan for key in reductions}
        means = {key for key, reduction in reductions.items() if reduction == "mean"}
        parts = {key: Part(v * weight if key in means else v, weight) for key, (v, weight) in values.items()}
        reduced = self._reduce(parts, reductions, purpose)
        found = {key: value / weight if key in means else value for key, (value, weight) in reduced.items()}
        return {key: found.get(key, math.nan) for key in sorted(reductions)}

    def mean(self, value: float | None, purpose: str) -> float | None:
        """Over the ranks that have a value. If those agree, it is that value to the bit."""
        if self.strategy.world_size == 1 or all_alike(self.strategy, value, purpose):
            return value
        reductions = {reduction: reduction for reduction in ("sum", *_SIGNS)}
        parts = dict.fromkeys(reductions, Part(value, 1)) if self._counts and value is not None else {}
        if not (reduced := self._reduce(parts, reductions, purpose)):
            return None
        return (
            reduced["min"].value if reduced["min"] == reduced["max"] else reduced["sum"].value / reduced["sum"].weight
        )

    @cached_property
    def _counts(self) -> bool:
        """Of ranks that share a batch, only the first does."""
        strategy = self.strategy
        if strategy.data_parallel_size == strategy.world_size:
            return True
        firsts = strategy.gather_data_parallel(strategy.global_rank, "reducing metrics")
        return strategy.global_rank in firsts

    def _reduce(self, mine: Mapping[K, Part], reductions: Mapping[K, str], purpose: str) -> dict[K, Part]:
        """``reductions`` is the same on all ranks. A key for which no rank has a part is left out."""
        if not reductions:
            return {}
        keys = sorted(reductions)  # type: ignore[type-var]
        signs = {key: _SIGNS[reductions[key]] for key in keys if reductions[key] in _SIGNS}
        addends: list[float] = []
        for key in keys:
            value, weight = mine.get(key, (0, 0))
            # A NaN may get lost in a maximum, but not in a sum. So it alone is added for a minimum or maximum.
            addends += (0 if key in signs and not math.isnan(value) else value, weight)
        sums = self.strategy.reduce_numbers(addends, "sum", purpose)
        values, weights = dict(zip(keys, sums[::2], strict=True)), dict(zip(keys, sums[1::2], strict=True))
        if signs:
            own = [sign * mine[key].value if key in mine else -math.inf for key, sign in signs.items()]
            for key, largest in zip(signs, self.strategy.reduce_numbers(own, "max", purpose), strict=True):
                values[key] += signs[key] * largest
        return {key: Part(values[key], weights[key]) for key in keys if weights[key]}
