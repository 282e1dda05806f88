"""XLA devices, through torch_xla."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchere import argument_checks as check
from torchere.batches.nesting import map_tensors, move_to_device
from torchere.errors import ConfigurationError
from torchere.plugins.io import CheckpointIO
from torchere.plugins.io.tied_weights import converted_state
from torchere.strategies.base import Backward, Step
from torchere.strategies.parallel import ParallelStrategy


class XLAStrategy(ParallelStrategy):
    """One process on one XLA device, or on all of them through SPMD, which splits each batch along ``batch_dim``.

    XLA only records operations until it is told to run them. That happens once for each batch, at the same
    point, so that every step is the same program and is compiled once.
    """

    strategy_name = "xla"
    supports_compile = False
    runs_originals = False
    runs_lazy_devices = True
    supports_inference_mode = False

    def __init__(
        self,
        parallel_devices: Iterable[torch.device | str] | None = None,
        checkpoint_io: CheckpointIO | None = None,
        batch_dim: int = 0,
    ) -> None:
        super().__init__(parallel_devices, checkpoint_io)
        self.batch_dim = check.whole_number(self, "batch_dim", batch_dim)
        self._mesh: Any = None

    def assign_devices(self, devices: list[torch.device], num_nodes: int | None) -> None:
        if devices[0].type != "xla" or (num_nodes or 1) > 1:
            raise ConfigurationError(
                f'strategy={self.strategy_name!r} runs on one host, with accelerator="tpu". For the '
                f'{devices[0].type} accelerator or for several nodes, use strategy="ddp".'
            )
        import torch_xla.runtime as runtime
        from torch_xla.distributed.spmd import Mesh

        if len(devices) > 1 and not runtime.is_spmd():
            runtime.use_spmd()  # For the rest of the process.
        if runtime.is_spmd() and len(devices) != (available := runtime.global_runtime_device_count()):
            raise ConfigurationError(
                f"devices={len(devices)}, but a process that uses several XLA devices uses all {available}, in "
                'every Trainer. Pass devices="auto".'
            )
        self._mesh = Mesh(list(range(len(devices))), (len(devices),), ("batch",)) if len(devices) > 1 else None
        super().assign_devices(devices, num_nodes)

    def model_to_device(self) -> None:
        _move_keeping_ties(self.module, self.root_device)

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        moved = super().batch_to_device(batch, device)
        return moved if self._mesh is None else map_tensors(moved, self._split)

    def _split(self, tensor: Tensor) -> Tensor:
        from torch_xla.distributed.spmd import mark_sharding

        if tensor.ndim > self.batch_dim and tensor.device.type == "xla":
            mark_sharding(
                tensor, self._mesh, tuple("batch" if d == self.batch_dim else None for d in range(tensor.ndim))
            )
        return tensor

    def run_step(self, step: Step, args: tuple[Any, ...]) -> Any:
        output = super().run_step(step, args)
        if not torch.is_grad_enabled():
            _run_recorded()
        return output

    def accumulate(self, loss: Tensor | None, backward: Backward) -> None:
        self.synchronize(loss, backward, ())
        _run_recorded()

    def synchronize(self, loss: Tensor | None, backward: Backward, votes: Sequence[float]) -> Sequence[float]:
        # autograd has no thread for XLA if the program ran any backward pass before XLA was started.
        with torch.autograd.set_multithreading_enabled(False):
            return super().synchronize(loss, backward, votes)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        result = super().optimizer_step(optimizer, closure, **kwargs)
        _run_recorded()
        return result

    def module_state(self) -> dict[str, Any]:
        state = converted_state(self.module, Tensor.cpu)
        return move_to_device(state, torch.device("cpu"))  # type: ignore[no-any-return]

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return move_to_device(super().optimizer_state(optimizer), torch.device("cpu"))  # type: ignore[no-any-return]

    def teardown(self) -> None:
        if hasattr(self, "module"):
            _move_keeping_ties(self.module, torch.device("cpu"))
        super().teardown()


def _run_recorded() -> None:
    import torch_xla

    torch_xla.sync()


def _move_keeping_ties(module: nn.Module, device: torch.device) -> None:
    """To or from XLA, ``Module.to`` makes a new parameter for each place that holds one."""
    first_places: dict[Tensor, tuple[nn.Module, str]] = {}
    ties = [
        (owner, name, first_places.setdefault(parameter, (owner, name)))
        for owner in module.modules()
        for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False)
    ]
    module.to(device)
    for owner, name, first in ties:
        setattr(owner, name, getattr(*first))
