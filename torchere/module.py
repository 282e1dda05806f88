"""A model together with its steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchere import frozen_weights
from torchere.batches.nesting import children, is_sharded, rebuild, tensors_in
from torchere.checkpoint_format import check_format, load_module_weights
from torchere.computed import computed
from torchere.errors import NoTrainer, RankError, warn
from torchere.hooks import DataHooks, ModuleHooks
from torchere.hyperparameters import HyperparametersMixin, construct, with_hparams_of
from torchere.internals.compiler import never_compiled
from torchere.meta_device import pending
from torchere.meta_device.empty_init import is_building_empty
from torchere.plugins.io import TorchCheckpointIO, mapped, shards
from torchere.plugins.io.base import Location
from torchere.unsupported import refuse

if TYPE_CHECKING:
    from torchere.callbacks import Callback
    from torchere.loggers import Logger
    from torchere.trainer import Trainer

M = TypeVar("M", bound="Module")
L = TypeVar("L", bound=nn.Module)


class Module(DataHooks, ModuleHooks, HyperparametersMixin, nn.Module):
    """An ``nn.Module`` that says what one step of training, validation, testing and prediction is."""

    # TorchScript would try to compile these.
    __jit_unused_properties__: ClassVar[list[str]] = [
        *("trainer", "device", "dtype", "on_gpu", "current_epoch", "global_step", "global_rank", "local_rank"),
        *("logger", "loggers", "hparams", "hparams_initial"),
    ]

    automatic_optimization = True
    """False leaves ``manual_backward``, ``step`` and ``zero_grad`` to ``training_step``."""
    strict_loading = True
    exclude_frozen_parameters = False
    """True leaves out of checkpoints the frozen weights that the module builds or loads itself, as under LoRA."""
    if TYPE_CHECKING:  # TorchScript would fail on these annotations.
        example_input_array: Any
        _trainer: Trainer | None
        _fabric: Any
        _compiled_logs: list[Any] | None
    example_input_array = None
    """An input for ``forward``, for the model summary, TensorBoard's graph and exports."""
    _trainer = None
    _fabric = None
    _compiled_logs = None

    # What a subclass defines

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """``(batch, batch_idx)``. Return the loss, a dict with ``"loss"``, or None to skip the batch.

        The dict may hold ``"loss_weight"``: how many terms the loss is the mean of, if not the batch's samples.
        """

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """``(batch, batch_idx)``, and ``dataloader_idx`` too if there are several loaders."""

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        """Like ``validation_step``."""

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        return self(batch)

    def configure_optimizers(self) -> Any:
        """An optimizer, a list of them, two lists (optimizers and schedulers), or dicts of optimizer and scheduler."""

    def configure_callbacks(self) -> list[Callback] | Callback:
        """Callbacks that this module needs. Each replaces the Trainer's of the same class."""
        return []

    # The parts of an automatic update, for a subclass that does one differently

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        loss.backward(*args, **kwargs)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        optimizer.zero_grad()

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Callable[[], Any] | None = None
    ) -> None:
        """The gradients are ready when this is called. The closure computes them again from its second call on."""
        optimizer.step(closure=optimizer_closure)

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        scheduler.step(*([] if metric is None else [metric]))

    # What a step may ask

    @property
    def trainer(self) -> Trainer:
        if self._trainer is None:
            raise NoTrainer(f"This {type(self).__name__} has no trainer until it is passed to one.")
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        for module in self.modules():
            if isinstance(module, Module):
                module._trainer = trainer

    @property
    def device(self) -> torch.device:
        tensor = next(chain(self.parameters(), self.buffers()), None)
        if self._trainer and (tensor is None or is_sharded(tensor)):  # A shard may be on the host until it is gathered.
            return self._trainer.strategy.root_device
        return torch.device("cpu") if tensor is None else tensor.device

    @property
    def dtype(self) -> torch.dtype:
        floats = (tensor.dtype for tensor in chain(self.parameters(), self.buffers()) if tensor.is_floating_point())
        return next(floats, torch.get_default_dtype())

    @computed
    def fabric(self) -> Any:
        """The ``Fabric`` that has set this module up, if one has. It then serves ``log`` and manual optimisation."""
        return self._fabric

    @computed
    def device_mesh(self) -> Any:
        """Under ``ModelParallelStrategy``, the grid of ranks by which to split the layers. Else None."""
        return self._trainer.strategy.device_mesh if self._trainer else None

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def current_epoch(self) -> int:
        return self._trainer.current_epoch if self._trainer else 0

    @property
    def global_step(self) -> int:
        return self._trainer.global_step if self._trainer else 0

    @property
    def global_rank(self) -> int:
        return self._trainer.global_rank if self._trainer else 0

    @property
    def local_rank(self) -> int:
        return self._trainer.local_rank if self._trainer else 0

    @property
    def logger(self) -> Logger | None:
        return self._trainer.logger if self._trainer else None

    @property
    def loggers(self) -> list[Logger]:
        return self._trainer.loggers if self._trainer else []

    def print(self, *args: Any, **kwargs: Any) -> None:
        """``print``, on rank 0 alone."""
        bar = self._trainer and self._trainer.progress_bar_callback
        if self.global_rank == 0:
            (bar.print if bar and getattr(bar, "is_enabled", False) else print)(*args, **kwargs)

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """Record a number, a one-element tensor or a torchmetrics object. It never waits for the device.

        Training steps log ``on_step`` by default, and everything else ``on_epoch``. An epoch's value is reduced
        over all ranks, weighing each step by ``batch_size``. Step values are reduced only with ``sync_dist``.
        ``metric_attribute`` is never needed: a metric is found wherever it is in the module.
        """
        if enable_graph or sync_dist_group is not None:
            refuse("enable_graph or sync_dist_group in self.log", "Keep the tensor, or reduce it, yourself.")
        options = (prog_bar, logger is not False, on_step, on_epoch, reduce_fx, sync_dist, rank_zero_only)
        if self._compiled_logs is not None and torch.compiler.is_compiling():
            value = value.detach().clone() if isinstance(value, Tensor) else value  # The graph may go on to change it.
            self._compiled_logs.append((name, value, options, batch_size, add_dataloader_idx))
        elif self._trainer:
            self._trainer.metrics.log(name, value, options, batch_size, add_dataloader_idx)
        elif self._fabric:
            self._fabric.log_dict({} if logger is False else {name: value})
        else:
            warn("self.log() records nothing here, because no Trainer is running this module.")

    def log_dict(self, dictionary: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        """``log`` each item, with the same options. A torchmetrics ``MetricCollection`` will do."""
        is_collection = hasattr(dictionary, "compute_groups")
        for name, value in dictionary.items(**({"copy_state": False} if is_collection else {})):
            self.log(name, value, *args, **kwargs)

    @never_compiled
    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Every rank's version of each tensor or number in ``data``. See the training type's ``all_gather``."""
        trainer = self.trainer
        gathered = trainer.strategy.all_gather(numbers_to_tensors(data, self.device), group, sync_grads)
        is_for_loss = trainer.metrics.batch is not None and (trainer.training or sync_grads)
        if is_for_loss and group is None and trainer.world_size > 1:
            _check_even_batches(trainer, gathered)
        return gathered

    def shard(self, layer: L) -> L:
        """In ``configure_model``, pass each block through this once it is built, so the model is never whole."""
        return self._trainer.strategy.shard(layer) if self._trainer else layer

    # Manual optimisation

    @computed
    def _is_fabrics(self) -> bool:
        return self._trainer is None and self._fabric is not None

    @never_compiled
    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        """The optimizer, or a list if there are several. Their ``step`` minds precision and strategy."""
        # In a test after fit, these are the ones that it left.
        optimizers: list[Any] = self._fabric.optimizers_of(self) if self._is_fabrics else self.trainer.optimizers
        if use_pl_optimizer and not self._is_fabrics and self.trainer.state.fn == "fit":
            self.trainer.updates.follow_optimizers()
            optimizers = self.trainer.updates.managed
        return optimizers[0] if len(optimizers) == 1 else optimizers

    @never_compiled
    def lr_schedulers(self) -> Any:
        """The scheduler, a list if there are several, or None."""
        schedulers = [config.scheduler for config in self.trainer.lr_scheduler_configs]
        return schedulers[0] if len(schedulers) == 1 else schedulers or None

    @never_compiled
    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        backward = self._fabric.backward if self._is_fabrics else self.trainer.updates.manual_backward
        backward(loss, *args, **kwargs)

    @never_compiled
    def clip_gradients(
        self,
        optimizer: Any,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clip the true gradients, by ``"norm"`` or by ``"value"``. What is left out is the Trainer's setting."""
        self.trainer.updates.clip(optimizer, gradient_clip_val, gradient_clip_algorithm)

    @never_compiled
    def toggle_optimizer(self, optimizer: Any) -> None:
        """Freeze the parameters of all other optimizers, until ``untoggle_optimizer``."""
        own = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        groups = (group for other in self.trainer.optimizers for group in other.param_groups)
        frozen = [p for group in groups for p in group["params"] if p.requires_grad and p not in own]
        for parameter in frozen:
            parameter.requires_grad_(False)
        vars(self).setdefault("_toggled_off", []).extend(frozen)

    @never_compiled
    def untoggle_optimizer(self, optimizer: Any) -> None:
        for parameter in vars(self).pop("_toggled_off", ()):
            parameter.requires_grad_(True)

    @contextmanager
    def toggled_optimizer(self, optimizer: Any) -> Iterator[None]:
        self.toggle_optimizer(optimizer)
        try:
            yield
        finally:
            self.untoggle_optimizer(optimizer)

    # Outside a run

    def freeze(self: M) -> M:
        self.requires_grad_(False).eval()
        return self

    def unfreeze(self: M) -> M:
        self.requires_grad_(True).train()
        return self

    @classmethod
    def load_from_checkpoint(
        cls: type[M],
        checkpoint_path: Location,
        map_location: torch.device | str | Callable[[Any, str], Any] | Mapping[str, str] | None = None,
        hparams_file: Location | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> M:
        """Build the module from a checkpoint, on the CPU or on ``map_location``.

        ``hparams_file``, a YAML or CSV file, takes the place of the saved hyperparameters, and ``kwargs`` replace or
        add to those. ``weights_only=False`` lets the file run code.
        """
        read = partial(TorchCheckpointIO().load_checkpoint, checkpoint_path, weights_only)
        read_shards = shards.leave_stored if is_building_empty() else shards.read
        checkpoint = mapped.load_lazily(lambda: read_shards(read(), checkpoint_path))
        check_format(checkpoint, checkpoint_path)
        module = construct(cls, with_hparams_of(hparams_file, checkpoint), kwargs)
        module.configure_model()
        mapped.call_hook(module.on_load_checkpoint, checkpoint)
        load = partial(module.load_state_dict, strict=loads_strictly(module) if strict is None else strict)
        load_module_weights(module, checkpoint, load, checkpoint_path)
        if module.exclude_frozen_parameters:
            frozen_weights.note_loaded(module, mapped.borrow(checkpoint, "state_dict"))
        if pending.waiting(module):
            if is_building_empty():
                return module  # Each rank will read its share.
            from torchere.meta_device.filling import fill

            pending.allocate(module, torch.device("cpu"))
            fill(module, torch.device("cpu"))
        if isinstance(map_location, Mapping):  # From where a tensor was saved, to where it goes.
            map_location = map_location.get("cpu") or next(iter(map_location.values()), None)
        if callable(map_location):  # As for torch.load: it is given a storage, and returns one on its device, or None.
            map_location = getattr(map_location(torch.UntypedStorage(), "cpu"), "device", None)
        return module if map_location is None else module.to(map_location)

    def to_onnx(self, file_path: Any = None, input_sample: Any = None, **kwargs: Any) -> Any:
        """Export ``forward`` in evaluation mode, by ``torch.onnx.export``, which gets the keywords.

        ``input_sample`` defaults to ``example_input_array``, and goes through the hooks that transfer a batch.
        """
        from torchere import export

        return export.to_onnx(self, file_path, input_sample, kwargs)

    def to_torchscript(
        self,
        file_path: Location | None = None,
        method: str | None = "script",
        example_inputs: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Like ``to_onnx``, by ``torch.jit.script`` or, with ``method="trace"``, by ``torch.jit.trace``."""
        from torchere import export

        return export.to_torchscript(self, file_path, method, example_inputs, kwargs)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle leaves the Trainer behind."""
        state: dict[str, Any] = super().__getstate__()
        state.pop("_trainer", None)
        state.pop("_fabric", None)
        state.pop("_compiled_logs", None)
        return state


def loads_strictly(module: Module) -> bool:
    """In Lightning, None stands for the default."""
    return module.strict_loading is None or bool(module.strict_loading)


def _check_even_batches(trainer: Trainer, gathered: Any) -> None:
    """A loss over all ranks' rows usually looks for its own at ``rank * batch size``, where others' would then be."""
    if all(len(tensor) == trainer.world_size for tensor in tensors_in(gathered)):
        return
    sizes = trainer.strategy.gather_objects(trainer.metrics.samples_in_batch(), "all_gather")
    if len(set(sizes)) > 1:
        raise RankError(
            f"all_gather was called in a step in which the ranks' batches have {sizes} samples, so a rank's rows do "
            "not start at rank * batch size. Pass drop_last=True to the DataLoader. If the step allows for unequal "
            "sizes, call self.trainer.strategy.all_gather."
        )


def numbers_to_tensors(data: Any, device: torch.device) -> Any:
    if isinstance(data, (bool, int, float)) or (hasattr(data, "__array__") and not isinstance(data, Tensor)):
        return torch.as_tensor(data, device=device)
    items = children(data)
    return (
        data if items is None else rebuild(data, {key: numbers_to_tensors(item, device) for key, item in items.items()})
    )
