"""Splitting each batch among replicas of the module, and joining their outputs."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchere import argument_checks as check
from torchere.batches.nesting import map_tensors, move_to_device
from torchere.batches.splitting import Share, current_share, join, split
from torchere.batches.step_output import loss_weight
from torchere.devices import has_streams
from torchere.errors import ConfigurationError
from torchere.plugins.io import CheckpointIO
from torchere.strategies.base import Step
from torchere.strategies.dp.replicas import Replicas
from torchere.strategies.parallel import ParallelStrategy
from torchere.strategies.parameter_checks import refuse_lazy


class DataParallelStrategy(ParallelStrategy):
    """One process, with a replica on each device working on its share of the batch.

    The batch is split along ``batch_dim``. Replicas run in threads on GPUs, and one after another on
    the CPU so that seeded runs repeat; ``threaded`` overrides that.
    """

    strategy_name = "dp"
    supports_manual_optimization = False  # Each replica would step the one optimizer.
    supports_compile = False
    runs_originals = False

    def __init__(
        self,
        parallel_devices: Iterable[torch.device | str] | None = None,
        checkpoint_io: CheckpointIO | None = None,
        batch_dim: int = 0,
        threaded: bool | None = None,
    ) -> None:
        super().__init__(parallel_devices, checkpoint_io)
        self.batch_dim = check.whole_number(self, "batch_dim", batch_dim, least=-math.inf)
        self.threaded = check.flag(self, "threaded", threaded, optional=True)
        self._threads: ThreadPoolExecutor | None = None
        self._has_run = False
        self._assigned: set[tuple[int, str]] = set()

    def assign_devices(self, devices: list[torch.device], num_nodes: int | None) -> None:
        if (num_nodes or 1) > 1:
            raise ConfigurationError(
                f"strategy={self.strategy_name!r} runs in one process, so it cannot span num_nodes={num_nodes}. "
                'Use strategy="ddp".'
            )
        super().assign_devices(devices, num_nodes)

    def model_to_device(self) -> None:
        super().model_to_device()
        if has_streams(self.root_device.type):
            _seed_apart(list(dict.fromkeys(self.devices)))

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        """Leave the batch for ``run_step`` to scatter. On GPUs the data path brings it to the first, for the hooks."""
        return batch

    def run_step(self, step: Step, args: tuple[Any, ...]) -> Any:
        batch, *indices = args
        shares = split(batch, len(self.devices), self.batch_dim)
        devices = self.devices[: len(shares)]
        if len(devices) > 1 and not self._has_run:  # Not at set-up: a checkpoint may give lazy parameters their values.
            refuse_lazy(self.module, self.strategy_name)
            self._has_run = True
        replicas = Replicas(self.module, devices, self._assigned)
        calls = [
            partial(_run_replica, replica, device, step, share, (move_to_device(shares[share], device), *indices))
            for replica, share, device in zip(replicas.modules, shares, devices, strict=True)
        ]
        threaded = self.root_device.type != "cpu" if self.threaded is None else self.threaded
        outputs = self._in_threads(calls, step) if threaded else [call() for call in calls]
        replicas.keep_changes()
        # What a step has put on the host stays there, as it would on one device.
        outputs = [map_tensors(output, lambda t: t if t.is_cpu else t.to(self.root_device)) for output in outputs]
        rows = [share.rows for share in shares]
        return step.end(join(outputs, rows, self.batch_dim)) if step.end else self._average(outputs, rows)

    def _in_threads(self, calls: Sequence[Callable[[], Any]], step: Step) -> list[Any]:
        # A thread inherits neither the grad mode, nor autocast, nor the current streams.
        inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        streams = [torch.accelerator.current_stream(device) for device in self.devices if has_streams(device.type)]

        def run(call: Callable[[], Any]) -> Any:
            for stream in streams:  # Of all devices, because metrics are updated on the first.
                torch.accelerator.set_stream(stream)
            with torch.inference_mode(inference), torch.set_grad_enabled(grad), step.context():
                return call()

        if self._threads is None:
            # Replicas on one device draw from one generator, so they take turns, or a seeded run would not repeat.
            at_once = self.threaded or len(set(self.devices)) == len(self.devices)
            self._threads = ThreadPoolExecutor(len(self.devices) if at_once else 1, "torchere-replica")
        futures = [self._threads.submit(run, call) for call in calls]
        wait(futures)
        return [future.result() for future in futures]

    def _average(self, outputs: list[Any], rows: list[int]) -> Any:
        """What one device would have returned for the whole batch."""
        weights = [loss_weight(output, default) for output, default in zip(outputs, rows, strict=True)]
        joined = join(outputs, rows, self.batch_dim, weights)
        if isinstance(joined, Mapping) and "loss_weight" in joined:
            total = sum(loss_weight(output, 0) for output in outputs)
            return {**joined, "loss_weight": total}
        return joined

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """The mean of each tensor in a collection, in its own dtype: one value from the replicas' gathered ones."""
        return map_tensors(tensor, _mean)

    def teardown(self) -> None:
        self._has_run = False
        if self._threads:
            self._threads.shutdown()
            self._threads = None
        super().teardown()


def _run_replica(replica: nn.Module, device: torch.device, step: Step, share: Share, args: tuple[Any, ...]) -> Any:
    token = current_share.set(share)
    try:
        with torch.accelerator.device_index(device.index) if has_streams(device.type) else nullcontext():
            return step.call_on(replica, *args) if step.call_on else getattr(replica, step.name)(*args)
    finally:
        current_share.reset(token)


def _seed_apart(devices: list[torch.device]) -> None:
    """``torch.manual_seed`` gives all devices one seed, with which the replicas would draw the same dropout masks."""
    runtime, seeds = torch.get_device_module(devices[0]), set()
    for device in devices:
        with torch.accelerator.device_index(device.index):
            while runtime.initial_seed() in seeds:
                runtime.manual_seed(hash((runtime.initial_seed(), device.index)) % 2**63)
            seeds.add(runtime.initial_seed())


def _mean(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.mean()
    return tensor.double().mean().to(tensor.dtype)
