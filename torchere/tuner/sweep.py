"""The result of a search for a learning rate."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

import torch

from torchere import argument_checks as check
from torchere.errors import ConfigurationError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MODES = ("linear", "exponential")


class LearningRateSweep:
    """``results`` has the rates that were tried under ``"lr"``, and the smoothed loss at each under ``"loss"``."""

    def __init__(self, mode: str, lr_min: float, lr_max: float, num_training: int) -> None:
        self.mode: str = check.choice(self, "mode", mode, MODES)
        self.lr_min, self.lr_max, self.num_training = lr_min, lr_max, num_training
        self.results: dict[str, list[float]] = {"lr": [], "loss": []}
        self._optimal_idx: int | None = None

    def rate_of(self, update: int) -> float:
        """The rates are Lightning's: the second is two steps above the first, and the last is ``lr_max``."""
        share = (update + 1) / self.num_training if update else 0
        if self.mode == "linear":
            return self.lr_min + share * (self.lr_max - self.lr_min)
        return float(self.lr_min * (self.lr_max / self.lr_min) ** share)

    def suggestion(self, skip_begin: int = 10, skip_end: int = 1) -> float | None:
        """The rate at which the loss falls most steeply, leaving out so many points at each end.

        None if fewer than two finite losses are left.
        """
        rates, losses = torch.tensor(self.results["lr"], device="cpu"), torch.tensor(self.results["loss"], device="cpu")
        finite = losses.isfinite().tolist()
        kept = [index for index in range(skip_begin, len(losses) - skip_end) if finite[index]]
        if len(kept) < 2:
            self._optimal_idx = None
            logging.getLogger(__name__).error(
                "No learning rate can be suggested from %d points. Search for more steps, or lower skip_begin.",
                len(kept),
            )
            return None
        (slopes,) = torch.gradient(losses[kept], spacing=[rates[kept]])
        self._optimal_idx = kept[int(slopes.argmin())]
        return self.results["lr"][self._optimal_idx]

    def plot(self, suggest: bool = False, show: bool = False, ax: Axes | None = None) -> Any:
        """Draw the loss against the rate, on ``ax`` or in a new figure, and return the figure."""
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ConfigurationError("plot needs matplotlib: pip install matplotlib.") from error

        axes = pyplot.subplots()[1] if ax is None else ax
        rates, losses = self.results["lr"], self.results["loss"]
        axes.plot(rates, losses)
        axes.set(xlabel="Learning rate", ylabel="Loss", xscale="log" if self.mode == "exponential" else "linear")
        if suggest and self.suggestion() is not None and (index := self._optimal_idx) is not None:
            axes.plot(rates[index], losses[index], "ro", markersize=10)
        if show:
            pyplot.show()
        return axes.figure
