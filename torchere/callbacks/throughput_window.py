"""Rates of work over the latest batches."""

from collections import deque
from typing import NamedTuple

from torchere import argument_checks as check


class _Reading(NamedTuple):
    """Totals so far, but for ``flops``, which are those since the reading before."""

    time: float
    batches: int
    samples: int
    lengths: int | None
    flops: int | None


class Throughput:
    """Turns one device's running totals into rates over the latest ``window_size`` updates.

    The rates of the whole job are this device's times ``world_size``. ``available_flops`` is the device's peak, against
    which the model's FLOP utilisation, ``mfu``, is measured.
    """

    def __init__(
        self, available_flops: float | None = None, world_size: int = 1, window_size: int = 100, separator: str = "/"
    ) -> None:
        self.available_flops = check.real_number(self, "available_flops", available_flops, least=0, optional=True)
        self.world_size = check.whole_number(self, "world_size", world_size, least=1)
        self.separator = check.text(self, "separator", separator)
        self._readings: deque[_Reading] = deque(maxlen=check.whole_number(self, "window_size", window_size, least=2))

    def update(
        self, *, time: float, batches: int, samples: int, lengths: int | None = None, flops: int | None = None
    ) -> None:
        """Give the seconds, batches, samples and items (such as tokens) so far, and the FLOPs since the last call."""
        if samples < batches:
            check.reject(self, "samples", samples, f"give the total so far, which is at least batches={batches}.")
        if lengths is not None and lengths < samples:
            check.reject(self, "lengths", lengths, f"give the total so far, which is at least samples={samples}.")
        reading = _Reading(time, batches, samples, lengths, flops)
        for name in ("time", "batches", "samples", "lengths") if self._readings else ():
            now, before = getattr(reading, name), getattr(self._readings[-1], name)
            if (now is None) != (before is None):
                check.reject(self, name, now, "give it in every update, or in none.")
            if now is not None and now < before:
                check.reject(self, name, now, f"give the total so far, which was {before} already, or call reset().")
        self._readings.append(reading)

    def compute(self) -> dict[str, float]:
        """The latest totals and, once the window is full, the rates."""
        if not self._readings:
            return {}
        last = self._readings[-1]
        metrics = {"time": last.time, "batches": last.batches, "samples": last.samples}
        if last.lengths is not None:
            metrics["lengths"] = last.lengths
        rates = self._rates()
        for name, rate in rates.items():
            metrics[f"device{self.separator}{name}_per_sec"] = rate
            if self.world_size > 1:
                metrics[f"{name}_per_sec"] = rate * self.world_size
        if self.available_flops and "flops" in rates:
            metrics[f"device{self.separator}mfu"] = rates["flops"] / self.available_flops
        return metrics

    def _rates(self) -> dict[str, float]:
        first, *later = self._readings
        if len(self._readings) != self._readings.maxlen or later[-1].time == first.time:
            return {}
        last = later[-1]
        done = {"batches": last.batches - first.batches, "samples": last.samples - first.samples}
        if last.lengths is not None and first.lengths is not None:
            done["items"] = last.lengths - first.lengths
        if all(reading.flops is not None for reading in later):
            done["flops"] = sum(reading.flops or 0 for reading in later)
        return {name: amount / (last.time - first.time) for name, amount in done.items()}

    def reset(self) -> None:
        self._readings.clear()
