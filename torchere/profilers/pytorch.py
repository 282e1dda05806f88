"""A trace of a few steps, from torch's profiler."""

import inspect
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.errors import ConfigurationError
from torchere.plugins.io.base import Location
from torchere.plugins.io.torch_io import file_system
from torchere.profilers.base import Profiler
from torchere.profilers.module_labels import RegisterRecordFunction

_STEPS = {"fit": "training_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}
_DEFAULT_SORT_KEY = "self_cpu_time_total"


class _UnknownKey(ConfigurationError, KeyError):
    """Programs for Lightning catch a KeyError."""

    __str__ = ConfigurationError.__str__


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


def _checked_table_options(owner: object, name: str, value: Any) -> dict[str, Any]:
    from torch.autograd.profiler_util import EventList

    options = dict(check.instance(owner, name, value, Mapping, "a dict", optional=True) or {})
    known = [
        key for key in inspect.signature(EventList.table).parameters if key not in ("self", "sort_by", "row_limit")
    ]
    if options.keys() - known:
        raise _UnknownKey(
            f"{type(owner).__name__}({name}={value!r}): choose keys from {', '.join(known)}. sort_by_key and row_limit "
            "are arguments of the profiler itself."
        )
    return options


def _checked_nvtx(owner: object, name: str, value: Any) -> bool:
    if (is_on := bool(check.flag(owner, name, value))) and not torch.cuda.is_available():
        check.reject(owner, name, value, "there is no NVIDIA GPU to emit ranges for. Leave it out.")
    return is_on


class PyTorchProfiler(Profiler):
    """Records the five steps after the first, into a file that Perfetto or Chrome opens.

    Other keywords go to ``torch.profiler.profile``. With ``schedule=None`` it records the whole run, as it does
    without a Trainer. ``emit_nvtx`` records nothing itself, but marks the run for NVIDIA's Nsight Systems.
    """

    export_to_chrome: bool = checked(check.flag)
    row_limit: int = checked(check.whole_number, least=-1)
    sort_by_key: str | None = checked(_checked_sort_key)
    group_by_input_shapes: bool = checked(check.flag)
    emit_nvtx: bool = checked(_checked_nvtx)
    record_module_names: bool = checked(check.flag)
    table_kwargs: dict[str, Any] = checked(_checked_table_options)
    profiler_kwargs: dict[str, Any] = checked(_checked_options)

    def __init__(
        self,
        dirpath: Location | None = None,
        filename: str | None = None,
        export_to_chrome: bool = True,
        row_limit: int = 20,
        sort_by_key: str | None = _DEFAULT_SORT_KEY,
        *,
        group_by_input_shapes: bool = False,
        emit_nvtx: bool = False,
        record_module_names: bool = True,
        table_kwargs: dict[str, Any] | None = None,
        **profiler_kwargs: Any,
    ) -> None:
        super().__init__(dirpath, filename)
        self.export_to_chrome = export_to_chrome
        self.row_limit = row_limit
        self.sort_by_key = sort_by_key
        self.group_by_input_shapes = group_by_input_shapes
        self.emit_nvtx = emit_nvtx
        self.record_module_names = record_module_names
        self.table_kwargs = table_kwargs  # type: ignore[assignment]
        self.profiler_kwargs = profiler_kwargs
        self.profiler: Any = None
        """torch's, while it runs."""
        self.function_events: Any = None
        """torch's list of what was recorded."""
        self._recording: ExitStack | None = None
        self._ranges: list[tuple[str, ExitStack]] = []
        self._unlabelled: nn.Module | None = None
        self._traces: list[str] = []
        self._is_over = self._has_one_step = False

    def _start_afresh(self, stage: str) -> None:
        super()._start_afresh(stage)
        self.function_events, self._traces, self._is_over = None, [], False

    def watch(self, module: nn.Module) -> None:
        trainer = getattr(module, "trainer", None)
        is_compiled = getattr(trainer, "compile_options", None) is not None  # A graph has no layers to name.
        self._unlabelled = module if self.record_module_names and not is_compiled else None
        self._has_one_step = getattr(trainer, "fast_dev_run", 0) == 1  # None to warm up on.

    def start(self, action_name: str) -> None:
        is_step = action_name == _STEPS.get(self._stage)
        if self._recording is None and not self._is_over and (is_step or self._schedule() is None):
            self._begin()
        elif is_step and self.profiler:
            self.profiler.step()
        if self._recording is not None and self._unlabelled is not None and action_name in _STEPS.values():
            # Once for the run: code that the user has compiled would be compiled again for each new set of hooks.
            self._recording.enter_context(RegisterRecordFunction(self._unlabelled))
            self._unlabelled = None
        contexts = ExitStack()
        contexts.enter_context(torch.profiler.record_function(action_name))
        self._ranges.append((action_name, contexts))

    def stop(self, action_name: str) -> None:
        for index in reversed(range(len(self._ranges))):
            if self._ranges[index][0] == action_name:
                self._ranges.pop(index)[1].close()
                return

    def _schedule(self) -> Any:
        if "schedule" in self.profiler_kwargs or self.emit_nvtx or self._has_one_step or self._stage not in _STEPS:
            return self.profiler_kwargs.get("schedule")
        return torch.profiler.schedule(wait=0, warmup=1, active=5, repeat=1)

    def _begin(self) -> None:
        self._recording = ExitStack()
        if self.emit_nvtx:
            shapes = self.profiler_kwargs.get("record_shapes", False)
            self._recording.enter_context(torch.cuda.profiler.profile())
            self._recording.enter_context(torch.autograd.profiler.emit_nvtx(record_shapes=shapes))
            return
        options: dict[str, Any] = {"acc_events": True} | self.profiler_kwargs
        options |= {"schedule": self._schedule(), "on_trace_ready": self._collect}
        self.profiler = self._recording.enter_context(torch.profiler.profile(**options))

    def _collect(self, profiler: Any) -> None:
        """Called after each cycle of the schedule. The user's ``on_trace_ready`` takes the place of the file."""
        self.function_events = profiler.events()
        if "on_trace_ready" in self.profiler_kwargs:
            if handler := self.profiler_kwargs["on_trace_ready"]:
                handler(profiler)
        elif self.export_to_chrome:
            cycle = f".{len(self._traces)}" if self._traces else ""
            system, path = file_system(shown := self.path(f"{cycle}.trace.json"))
            with tempfile.TemporaryDirectory() as folder:
                profiler.export_chrome_trace(f"{folder}/trace.json")
                system.put_file(f"{folder}/trace.json", path)
            self._traces.append(shown)

    def teardown(self, stage: str | None = None) -> None:
        self._is_over = self._stage in _STEPS  # The hooks that are yet to come must not start it again.
        while self._ranges:
            self._ranges.pop()[1].close()
        recording, self._recording, self.profiler, self._unlabelled = self._recording, None, None, None
        if recording is not None:
            recording.close()

    def summary(self) -> str:
        """Ends the recording."""
        self.teardown(self._stage)
        if not self.function_events:
            is_too_short = self._schedule() is not None and not self.emit_nvtx
            return (
                "The run ended before a step was recorded. To record all, pass schedule=None." if is_too_short else ""
            )
        averages = self.function_events.key_averages(group_by_input_shapes=self.group_by_input_shapes)
        table = averages.table(self.sort_by_key or _DEFAULT_SORT_KEY, self.row_limit, **self.table_kwargs)
        return str(table) + "\n".join(f"The trace is in {path}" for path in self._traces)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the settings, and nothing of the recording."""
        return (
            vars(self) | dict.fromkeys(("profiler", "function_events", "_recording", "_unlabelled")) | {"_ranges": []}
        )
