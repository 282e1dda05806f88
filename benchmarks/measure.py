"""Timing rivals fairly on a noisy machine, and reporting the outcome."""

import gc
import io
import json
import operator
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from typing import Any

QUIET: dict[str, Any] = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


@dataclass
class Row:
    """One line of the report. The ratio meets its target if it lies between ``at_least`` and ``at_most``."""

    name: str
    ratio: float
    details: str
    at_least: float | None = None
    at_most: float | None = None
    bars: dict[str, float] = field(default_factory=dict)
    """Seconds, for the chart."""

    def __str__(self) -> str:
        bounds = {">=": self.at_least, "<=": self.at_most}
        target = " and ".join(f"{sign} {bound:g}" for sign, bound in bounds.items() if bound is not None)
        is_met = (self.at_least or -float("inf")) <= self.ratio <= (self.at_most or float("inf"))
        verdict = f"{target}, {'met' if is_met else 'MISSED'}" if target else ""
        return f"| {self.name} | {self.ratio:.3g} | {verdict} | {self.details} |"


def take_turns(rivals: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """What each rival measures in each round. Taking turns, noise hits all alike. One more round warms up."""
    results: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds + 1):
        for name, rival in rivals.items():
            gc.collect()
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                results[name].append(rival())
            gc.freeze()  # Or each collection would walk all that the peers have imported.
    return {name: values[-rounds:] for name, values in results.items()}


def interleaved(rivals: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    return {name: statistics.median(values) for name, values in take_turns(rivals, rounds).items()}


def added_to(
    base: Callable[[], float], rivals: Mapping[str, Callable[[], float]], rounds: int
) -> tuple[float, dict[str, float]]:
    """The median of ``base``, and of each rival less the ``base`` that ran just before it."""
    pairs = {key: run for name, rival in rivals.items() for key, run in ((f"before {name}", base), (name, rival))}
    results = take_turns(pairs, rounds)
    added = {name: statistics.median(map(operator.sub, results[name], results[f"before {name}"])) for name in rivals}
    return statistics.median(value for name in rivals for value in results[f"before {name}"]), added


def run_module(name: str, *arguments: Any, launcher: Sequence[str] = (), **variables: str) -> Any:
    """Run a module in a process of its own, and return the JSON on its last line."""
    command = [sys.executable, *launcher, "-m", name, *map(str, arguments)]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    done = subprocess.run(command, env=os.environ | loopback | variables, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{name} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def listing(seconds: Mapping[str, float], unit: str = "ms") -> str:
    scale, digits = {"s": (1, 2), "ms": (1e3, 1), "µs": (1e6, 0)}[unit]
    return ", ".join(f"{name} {value * scale:,.{digits}f} {unit}" for name, value in seconds.items())
