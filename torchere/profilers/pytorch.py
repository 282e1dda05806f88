"""A trace of a few steps, from torch's profiler."""

import inspect
import tempfile
from typing import Any

import torch

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.plugins.io.base import Location
from torchere.plugins.io.torch_io import file_system
from torchere.profilers.base import Profiler

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


def _checked_sort_key(owner: object, name: str, value: Any) -> Any:
    """The table is sorted by an attribute of torch's averaged events, under any device's name."""
    from torch.autograd.profiler_util import FunctionEventAvg

    key = check.text(owner, name, value, optional=True)
    if key is not None and not hasattr(FunctionEventAvg(), key.replace("cuda", "device").replace("xpu", "device")):
        check.reject(owner, name, value, 'give a column of the table, such as "cpu_time_total" or "count".')
    return key


def _checked_options(owner: object, name: str, options: dict[str, Any]) -> dict[str, Any]:
    known = inspect.signature(torch.profiler.profile).parameters
    for key, value in options.items():
        if key not in known:
            check.reject(owner, key, value, f"there is no such argument. torch's profiler takes {', '.join(known)}.")
        if key in ("schedule", "on_trace_ready"):
            check.function(owner, key, value, optional=True)
        elif isinstance(known[key].default, bool):
            check.flag(owner, key, value)
    return options


class PyTorchProfiler(Profiler):
    """Records the five steps after the first, into a file that Perfetto or Chrome opens.

    Other keywords go to ``torch.profiler.profile``. With ``schedule=None`` it records the whole run.
    """

    export_to_chrome: bool = checked(check.flag)
    row_limit: int = checked(check.whole_number, least=-1)
    sort_by_key: str = checked(_checked_sort_key)
    profiler_kwargs: dict[str, Any] = checked(_checked_options)

    def __init__(
        self,
        dirpath: Location | None = None,
        filename: str | None = None,
        export_to_chrome: bool = True,
        row_limit: int = 20,
        sort_by_key: str = "self_cpu_time_total",
        **profiler_kwargs: Any,
    ) -> None:
        super().__init__(dirpath, filename)
        self.export_to_chrome = export_to_chrome
        self.row_limit = row_limit
        self.sort_by_key = sort_by_key
        self.profiler_kwargs = profiler_kwargs
        self._profiler: Any = None
        self._ranges: dict[str, Any] = {}
        self._step = self._summary = ""

    def _start_afresh(self, stage: str) -> None:
        super()._start_afresh(stage)
        self._step, self._summary = _STEPS[("fit", "validate", "test", "predict").index(stage)], ""

    def start(self, action_name: str) -> None:
        if action_name == self._step and self._profiler:
            self._profiler.step()
        elif action_name == self._step:
            schedule = torch.profiler.schedule(wait=0, warmup=1, active=5, repeat=1)
            options: dict[str, Any] = {"schedule": schedule, "on_trace_ready": self._write, "acc_events": True}
            self._profiler = torch.profiler.profile(**options | self.profiler_kwargs)
            self._profiler.start()
        self._ranges[action_name] = torch.profiler.record_function(action_name).__enter__()

    def stop(self, action_name: str) -> None:
        self._ranges.pop(action_name).__exit__(None, None, None)

    def _write(self, profiler: Any) -> None:
        self._summary = profiler.key_averages().table(self.sort_by_key, self.row_limit)
        if self.export_to_chrome:
            system, path = file_system(shown := self.path(".trace.json"))
            with tempfile.TemporaryDirectory() as folder:
                profiler.export_chrome_trace(f"{folder}/trace.json")
                system.put_file(f"{folder}/trace.json", path)
            self._summary += f"The trace is in {shown}"

    def teardown(self, stage: str | None = None) -> None:
        if self._profiler:
            self._profiler.stop()
            self._profiler = None

    def summary(self) -> str:
        return self._summary
