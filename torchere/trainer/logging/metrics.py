"""What ``self.log`` records, and where it goes."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from torchere.batches.nesting import map_tensors, tensors_in
from torchere.batches.splitting import Share, current_share
from torchere.devices import has_streams
from torchere.distributed import metric_sync
from torchere.distributed.reductions import distinct
from torchere.errors import ConfigurationError, warn
from torchere.internals.torchmetrics import forget_computed_value, last_forward_value
from torchere.loggers.writing import write_metrics
from torchere.metric_objects import SharedMetric, is_metric
from torchere.trainer.logging.accumulators import Total, as_tensor, combine, reduction_name
from torchere.trainer.logging.across_ranks import AcrossRanks
from torchere.trainer.logging.across_ranks import Row as Row

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer

Options = tuple[bool, bool, bool | None, bool | None, Any, bool, bool]
"""prog_bar, logger, on_step, on_epoch, reduce_fx, sync_dist and rank_zero_only, as ``Module.log`` got them."""


class _Route(NamedTuple):
    """Where the values of one call of ``self.log`` go. It is worked out the first time."""

    name: str
    step_name: str | None
    total: Total | None
    prog_bar: bool
    logger: bool
    sync: str | None


@dataclass
class _Epoch:
    """One pass of training or evaluation."""

    training: bool
    writes: bool
    is_idle: bool = False
    """Whether the pass is over, and this rank had no batch in it."""
    routes: dict[Any, _Route] = field(default_factory=dict)
    totals: dict[str, Total] = field(default_factory=dict)
    results: dict[str, tuple[Total, Tensor]] = field(default_factory=dict)


class Metrics:
    """The loops say which epoch and batch are under way; ``log`` files each value accordingly."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.for_callbacks: dict[str, Any] = {}
        self.for_bar: dict[str, Any] = {}
        self.for_loggers: dict[str, Any] = {}
        self.latest_loss: Tensor | None = None
        self.epoch: _Epoch | None = None
        self.training_epoch: _Epoch | None = None
        self.batch: tuple[Any, int | None, int | None] | None = None
        """The batch under way, its number of samples, and its loader's index if there are several."""
        self.row: Row = {}
        self._shared_metrics: set[str | None] = set()
        self.from_replicas: list[tuple[Share, str, Any, Options, int | None, bool]] = []
        self._across: AcrossRanks | None = None

    @contextmanager
    def collecting(self, training: bool, writes: bool = True) -> Iterator[None]:
        """Validation nests inside a training epoch."""
        outer = self.epoch, self.training_epoch, self.batch, self.row
        self.epoch, self.batch, self.row = _Epoch(training, writes), None, {}
        self.training_epoch = self.epoch if training and writes else self.training_epoch
        try:
            yield
        finally:
            self.epoch, self.training_epoch, self.batch, self.row = outer
            self.from_replicas.clear()

    # Recording

    def log(self, name: str, value: Any, options: Options, batch_size: int | None, add_index: bool) -> None:
        epoch, batch = self.epoch, self.batch
        if epoch is None:
            raise ConfigurationError(
                f"self.log({name!r}) was called where no epoch is under way, or during prediction. Log in the steps "
                "and epoch hooks of training, validation or test, or call self.logger.log_metrics()."
            )
        metric = None
        if isinstance(value, Tensor) and value.numel() == 1:
            # A copy, because the original may be a parameter or a buffer that is about to change.
            value = (value.detach().reshape(()) if value.ndim else value.detach()).clone()
        elif type(value) is not float:
            metric, value = _unpack(name, value)
        if (share := current_share.get()) is not None:
            self.from_replicas.append((share, name, (metric, value), options, batch_size, add_index))
            return
        self._record(epoch, batch, name, metric, value, options, batch_size, add_index)

    def _record(
        self,
        epoch: _Epoch,
        batch: Any,
        name: str,
        metric: Any,
        value: Any,
        options: Options,
        batch_size: int | None,
        add_index: bool,
    ) -> None:
        key = (name, options, batch is not None, batch and batch[2], add_index)
        route = epoch.routes.get(key) or epoch.routes.setdefault(
            key, self._route(name, metric, value, options, add_index)
        )
        weight = 1 if batch is None and batch_size is None else batch[1] if batch_size is None else float(batch_size)
        if batch is None and epoch.is_idle and route.total and not route.total.rank_zero_only:
            weight = weight if route.total.reduction == "sum" else 0  # Its mean of nothing must not count.
        if weight is None:
            weight = _guess_batch_size(batch[0]) if route.total or route.sync else 1
        if route.step_name and value is not None:
            self.for_callbacks[route.name] = self.for_callbacks[route.step_name] = value
            if route.prog_bar:
                self.for_bar[route.step_name] = value
            if route.logger:
                self.for_loggers[route.step_name] = value
                self.row[route.step_name] = (value, weight, route.sync)
        if route.total:
            route.total.add(value, weight if metric is None else 0)

    def _route(self, name: str, metric: Any, value: Any, options: Options, add_index: bool) -> _Route:
        assert self.epoch is not None
        prog_bar, logger, on_step, on_epoch, reduce_fx, sync_dist, rank_zero_only = options
        in_training_step = self.epoch.training and self.batch is not None
        on_step = in_training_step if on_step is None else on_step
        on_epoch = not in_training_step if on_epoch is None else on_epoch
        if not on_epoch and not (on_step and self.batch is not None):
            raise ConfigurationError(f"self.log({name!r}) would record nothing here. Pass on_epoch=True.")
        index = self.batch[2] if self.batch else None
        suffix = f"/dataloader_idx_{index}" if add_index and index is not None else ""
        on_step = on_step and self.batch is not None
        step_name, epoch_name = (f"{name}{part * (on_step and on_epoch)}{suffix}" for part in ("_step", "_epoch"))
        reduction, total = reduction_name(name, reduce_fx), None
        if on_epoch:
            is_double = getattr(value, "dtype", None) is torch.float64
            path = None if metric is None else self._path_of(name, metric)
            new = Total(name + suffix, epoch_name, reduction, prog_bar, logger, rank_zero_only, is_double, path)
            total = self.epoch.totals.setdefault(epoch_name, new)
            if (total.reduction, total.metric_path) != (reduction, path):
                raise ConfigurationError(f"{name!r} is logged twice in an epoch, in different ways. Use two names.")
            if path is not None and total is new:
                self._warn_if_shared(total, index)
            total.loaders += [index] if index is not None and index not in total.loaders else []
        sync = reduction if sync_dist and not rank_zero_only else None
        return _Route(name + suffix, step_name if on_step else None, total, prog_bar, logger, sync)

    def _warn_if_shared(self, total: Total, index: int | None) -> None:
        """A metric object has one state, which would pool the batches of both its uses."""
        epoch, training = self.epoch, self.training_epoch
        assert epoch is not None
        others = [other for other in epoch.totals.values() if index is not None and {*other.loaders} - {index}]
        others += training.totals.values() if training and not epoch.training else ()
        for other in others:
            if other.metric_path == total.metric_path and total.metric_path not in self._shared_metrics:
                self._shared_metrics.add(total.metric_path)
                if self._trainer.is_global_zero:
                    warn(
                        f"The metric self.{total.metric_path} is logged as {other.name!r} and as {total.name!r}, so "
                        "each value mixes in the other's batches. Give each stage and loader its own, with clone()."
                    )

    def _path_of(self, name: str, metric: Any) -> str:
        for path, candidate in self._trainer.lightning_module.named_modules():
            if candidate is metric:
                return str(path)
        raise ConfigurationError(
            f"The metric logged as {name!r} is no attribute of the module, so other ranks and checkpoints cannot "
            "find it. Assign it in __init__, inside an nn.ModuleDict or nn.ModuleList if there are several."
        )

    def samples_in_batch(self) -> int | None:
        """None between batches."""
        return self.batch and (_guess_batch_size(self.batch[0]) if self.batch[1] is None else self.batch[1])

    def join_replicas(self) -> None:
        """Record what the replicas logged as one device would have logged it for the whole batch."""
        assert self.epoch is not None
        calls: dict[Any, list[tuple[Any, Any, float]]] = {}
        device = self._trainer.strategy.root_device
        for share, name, (metric, value), options, size, add_index in sorted(self.from_replicas, key=lambda c: c[0]):
            value = value.to(device) if isinstance(value, Tensor) and not value.is_cpu else value
            weight = share.rows if size is None else float(size)
            calls.setdefault((name, options, add_index), []).append((metric, value, weight))
        self.from_replicas.clear()
        for (name, options, add_index), logged in calls.items():
            metrics, values, weights = zip(*logged, strict=True)
            reduction = reduction_name(name, options[4])
            value = None if any(value is None for value in values) else combine(reduction, values, weights)
            self._record(self.epoch, self.batch, name, metrics[0], value, options, sum(weights), add_index)

    # Reducing and writing: all ranks call these together

    @property
    def _across_ranks(self) -> AcrossRanks:
        if self._across is None or self._across.strategy is not self._trainer.strategy:
            self._across = AcrossRanks(self._trainer.strategy)
        return self._across

    def reduce_epoch(self) -> None:
        """Make the epoch's values so far visible. Each is reduced once, unless more is logged under its name."""
        assert self.epoch is not None
        strategy, totals = self._trainer.strategy, self.epoch.totals
        mine = {name: total for name, total in totals.items() if strategy.is_global_zero or not total.rank_zero_only}
        for name, total in sorted(self._across_ranks.totals(mine).items()):
            value = total.result() if total.metric_path is None else self._compute(total)
            self.epoch.results[name] = (total, value)
            own = totals[name].value if name in totals else None
            was_on_gpu = total.metric_path is not None or (isinstance(own, Tensor) and not own.is_cpu)
            if was_on_gpu and has_streams(strategy.root_device.type):  # So hooks can use it with the steps' values.
                value = torch.full_like(value, value.item(), device=strategy.root_device)
            self.for_callbacks[total.name] = self.for_callbacks[name] = value
            self.for_bar.update({name: value} if total.prog_bar else {})
            self.for_loggers.update({name: value} if total.logger else {})
        for total in totals.values():
            total.is_new = False

    def _compute(self, total: Total) -> Tensor:
        metric: Any = self._trainer.lightning_module.get_submodule(total.metric_path or "")
        metric_sync.install(metric, self._trainer.strategy.gather_data_parallel)  # A hook may have made it.
        forget_computed_value(metric)  # A rank that answered from its cache would not join the others' sync.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The ``compute`` method of metric .* was called before")
            value = metric.compute()
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise ConfigurationError(
                f"The metric logged as {total.name!r} computes more than one number. Call compute() at the end of "
                "the epoch, and log each."
            )
        return value.detach().reshape(()).cpu()

    def write_epoch(self, step: int) -> None:
        assert self.epoch is not None
        self._write({name: value for name, (total, value) in self.epoch.results.items() if total.logger}, step)

    def forget_last_steps(self) -> None:
        """Once an evaluation pass has the mean of a value, callbacks have no use for its last batch's."""
        assert self.epoch is not None
        for route in self.epoch.routes.values():
            if route.total and route.step_name:
                self.for_callbacks.pop(route.step_name, None)

    def reset_metric_objects(self) -> None:
        assert self.epoch is not None
        for total, _ in self.epoch.results.values():
            if total.metric_path is not None:
                self._trainer.lightning_module.get_submodule(total.metric_path).reset()  # type: ignore[operator]

    def write_rows(self, rows: list[Row], first_step: int) -> None:
        """Write step values: rank 0's own, except those that were logged with ``sync_dist``."""
        table = [{name: value for name, (value, _, _) in row.items()} for row in rows]
        for (offset, name), value in self._across_ranks.rows(rows).items():
            table[offset][name] = self.for_loggers[name] = value
        for offset, values in enumerate(table):
            self._write(values, first_step + offset, is_step=True)

    def _counters_for(self, is_step: bool) -> dict[str, float]:
        """What goes to the loggers beside a step's values, or an epoch's."""
        return {"epoch": self._trainer.current_epoch}

    def _write(self, values: dict[str, Any], step: int, is_step: bool = False) -> None:
        trainer = self._trainer
        if values and trainer.is_global_zero and self.epoch and self.epoch.writes:
            plain = {name: float(value) for name, value in values.items()}
            step = int(plain.pop("step", step))
            write_metrics(trainer.loggers, self._counters_for(is_step) | plain, step)

    def agreed(self, name: str) -> tuple[float | None, list[str]]:
        """The mean of a value over the ranks that have it. If none has, the names that there are to choose from."""
        value, purpose = self.for_callbacks.get(name), f"reading {name}"
        mean = self._across_ranks.mean(None if value is None else float(value), purpose)
        names = distinct(self._trainer.strategy, sorted(self.for_callbacks), purpose) if mean is None else []
        return mean, sorted(set().union(*names))

    def results(self, loader_count: int) -> list[dict[str, float]]:
        """The epoch's values, for each loader."""
        assert self.epoch is not None
        logged = [(name, total, value) for name, (total, value) in self.epoch.results.items() if total.logger]
        return [
            {name: value.item() for name, total, value in logged if index in total.loaders or not total.loaders}
            for index in range(loader_count)
        ]

    # Checkpoints

    def load_totals(self, totals: dict[str, Total]) -> None:
        """Go on from the totals of a saved epoch."""
        assert self.epoch is not None
        for total in totals.values():
            total.is_new = True
        self.epoch.totals |= totals
        self.epoch.routes.clear()

    def state_dict(self) -> dict[str, dict[str, float]]:
        """The latest values, as callbacks, the progress bar and loggers see them."""
        tables = ("for_callbacks", "for_bar", "for_loggers")
        return {table: {name: float(value) for name, value in getattr(self, table).items()} for table in tables}

    def load_state_dict(self, latest: dict[str, dict[str, float]]) -> None:
        for table, values in latest.items():
            setattr(self, table, dict(values))

    def clear(self) -> None:
        self.for_callbacks, self.for_bar, self.for_loggers = {}, {}, {}
        self._across = None

    @property
    def has_unreduced_values(self) -> bool:
        return self.epoch is not None and any(total.is_new for total in self.epoch.totals.values())

    def move_to_host(self) -> None:
        """At the end of a run, so that no value keeps device memory."""
        for table in (self.for_callbacks, self.for_bar, self.for_loggers):
            table.update(map_tensors(table, Tensor.cpu))
        self.latest_loss = map_tensors(self.latest_loss, Tensor.cpu)


def as_tensors(values: dict[str, Any]) -> dict[str, Tensor]:
    """Python numbers become tensors only when someone looks."""
    values.update({name: as_tensor(float(v)) for name, v in values.items() if not isinstance(v, Tensor)})
    return values


def _unpack(name: str, value: Any) -> tuple[Any, Any]:
    """The torchmetrics object, if it is one, and this step's value, if it has one."""
    if isinstance(value, SharedMetric):
        return value.target, _detached(value.last_value())
    if is_metric(value):
        return value, _detached(last_forward_value(value))
    if isinstance(value, numbers.Real) or (not isinstance(value, Tensor) and getattr(value, "size", None) == 1):
        return None, float(value.item() if hasattr(value, "item") else value)
    found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    fix = "Use self.log_dict()." if isinstance(value, dict) else "Log a single number, such as its mean."
    raise ConfigurationError(f"self.log({name!r}) got {found}. {fix}")


def _detached(value: Any) -> Tensor | None:
    return value.detach().reshape(()) if isinstance(value, Tensor) and value.numel() == 1 else None


def _guess_batch_size(batch: Any) -> int:
    """For a loader that does not tell. As in Lightning it is the first tensor's length; ``batch_size=`` is surer."""
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 1)
