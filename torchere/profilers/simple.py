"""A table of where the time goes."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import torch

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.console import printable
from torchere.devices import is_started
from torchere.errors import ConfigurationError
from torchere.plugins.io.base import Location
from torchere.profilers.base import Profiler, reject_stop


class SimpleProfiler(Profiler):
    """Times each action, less those within it, so that the rows add up to the run.

    It waits for a GPU around each action, which slows the run. ``extended=False`` leaves out the calls and means.
    ``recorded_durations`` has the seconds of each call of each action, with those within it.
    """

    extended: bool = checked(check.flag)

    def __init__(self, dirpath: Location | None = None, filename: str | None = None, extended: bool = True) -> None:
        super().__init__(dirpath, filename)
        self.extended = extended
        self.seconds: dict[str, float] = {}
        self.calls: Counter[str] = Counter()
        self.recorded_durations: dict[str, list[float]] = defaultdict(list)
        self.current_actions: dict[str, float] = {}
        """When each of those that are running started. The innermost is the last."""
        self.start_time = self._since = perf_counter()

    def _start_afresh(self, stage: str) -> None:
        super()._start_afresh(stage)
        self.seconds, self.calls, self.recorded_durations = {}, Counter(), defaultdict(list)
        self.start_time = self._since = perf_counter()

    def start(self, action_name: str) -> None:
        if action_name in self.current_actions:
            raise ConfigurationError(f"start({action_name!r}): that action is running already. Stop it first.")
        self._charge()
        self.current_actions[action_name] = self._since
        self.calls[action_name] += 1

    def stop(self, action_name: str) -> None:
        if action_name not in self.current_actions:
            reject_stop(action_name)
        self._charge()
        self.recorded_durations[action_name].append(self._since - self.current_actions.pop(action_name))

    @contextmanager
    def profile(self, action_name: str) -> Iterator[str]:
        """An action within itself, as in a recursion or on a second thread, is part of the outer call."""
        if action_name in self.current_actions:
            yield action_name
            return
        with super().profile(action_name):
            yield action_name

    def teardown(self, stage: str | None = None) -> None:
        self._charge()

    def _charge(self) -> None:
        if is_started():
            torch.accelerator.current_stream().synchronize()
        before, self._since = self._since, perf_counter()
        innermost = ["everything else", *self.current_actions][-1]
        self.seconds[innermost] = self.seconds.get(innermost, 0.0) + self._since - before

    def summary(self) -> str:
        total = sum(self.seconds.values())
        rows = [("action", "seconds", "share", "calls", "mean ms")]
        for name, seconds in sorted(self.seconds.items(), key=lambda item: -item[1]):
            calls = self.calls[name]
            each = (f"{calls:,}", f"{1000 * seconds / calls:.3f}") if calls else ("", "")
            rows.append((printable(name), f"{seconds:.3f}", f"{seconds / total:.1%}", *each))
        width, columns = max(len(row[0]) for row in rows), 5 if self.extended else 3
        lines = (row[0].ljust(width) + "".join(cell.rjust(11) for cell in row[1:columns]) for row in rows)
        return "\n".join(line.rstrip() for line in lines)
