"""Stage 3: a module whose parameters are gathered only while their layers run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchere.batches.nesting import map_tensors, tensors_in, whole_shape
from torchere.distributed import collective_log, collectives, process_group
from torchere.errors import ConfigurationError
from torchere.hugging_face import is_instance
from torchere.hugging_face.generation import generate_in_step
from torchere.internals.deepspeed import forget_engine, let_gradients_pass, release_gathered_parameters
from torchere.internals.layers import without_weak_references
from torchere.internals.modules import convert_tensors, is_convolution, parameter_slots
from torchere.internals.tensors import change_count
from torchere.meta_device import pending
from torchere.strategies.deepspeed.config import Config
from torchere.strategies.deepspeed.engine import (
    StepRunner,
    StepSignal,
    device_in_environment,
    start_engine,
    using_deepspeed,
)
from torchere.strategies.recomputation import recompute_in_backward
from torchere.strategies.shared_state.parameters import listed


class PartitionedModule:
    """It stays with the module after a run, as its latest engine does, so that the module can still be called."""

    def __init__(self, module: nn.Module, config: Config, device: torch.device, group: Any) -> None:
        self._module, self._device, self._group = module, device, group
        self.engine: Any = None
        self._is_in_step = False
        with without_weak_references(module):
            self._partition(config)
        pending.allocate(module, device)
        convert_tensors(module, lambda t: t if isinstance(t, nn.Parameter) else t.to(device))
        for name, layer in module.named_modules():
            if parameter_slots(layer):
                layer.register_forward_pre_hook(partial(_note_gathering, name or "the model"), prepend=True)
            if _is_a_product(layer):
                recompute_in_backward(layer)
        generate_in_step(module, self._generating)

    def _partition(self, config: Config) -> None:
        """One parameter at a time goes to the device, takes rank 0's values, and is cut down to this rank's share."""
        pending.keep_sources(self._module)
        first, *others = self._module.parameters()
        pending.allocate_whole(first, self._device)
        with using_deepspeed(self._device) as deepspeed:
            options = {"config_dict_or_path": config.for_engine(torch.float32, self._module), "dtype": first.dtype}
            deepspeed.zero.Init(nn.ParameterList([first]), data_parallel_group=self._group, **options)
        for parameter in others:
            pending.allocate_whole(parameter, self._device)
            first.convert_to_zero_parameters([parameter])  # type: ignore[attr-defined]

    def restart_engine(self, signal: StepSignal | None, config: dict[str, Any]) -> Any:
        from deepspeed.runtime.zero import register_external_parameter

        if self.engine is not None:
            self.refuse_lost_changes()
            release_gathered_parameters(self.engine)
            self.engine.destroy()
            forget_engine(self._module)
        self.engine = start_engine(runner := StepRunner(self._module), signal, config, self._device)
        if signal is None:
            let_gradients_pass(self.engine)
        for parameter in self._module.parameters(recurse=False):  # A step may use these before and after forward.
            register_external_parameter(runner, parameter)
        self.release()
        return self.engine

    @property
    def groups(self) -> list[Any]:
        """The process groups in which parameters are gathered."""
        return [self._group, self.engine.data_parallel_group]

    def release(self) -> None:
        """Free every gathered parameter. Small ones would stay whole, and hide changes to their partitions."""
        release_gathered_parameters(self.engine)
        self._changes = self._count_changes()

    def _count_changes(self) -> dict[str, tuple[Any, ...]]:
        parameters: Any = self._module.named_parameters()
        return {name: (change_count(p), change_count(p.ds_tensor)) for name, p in parameters if hasattr(p, "ds_tensor")}

    def refuse_lost_changes(self) -> None:
        """Outside its layer's forward pass a parameter is empty, so changing it in place does nothing."""
        now, before = self._count_changes(), self._changes
        self._changes = now
        if names := [
            name for name in now.keys() & before if now[name][0] != before[name][0] and now[name][1] == before[name][1]
        ]:
            raise ConfigurationError(
                f"{listed(sorted(names))} was changed in place, which has no effect under DeepSpeed's stage 3. Do that "
                'within deepspeed.zero.GatheredParameters(parameters, modifier_rank=0), or use strategy="fsdp".'
            )

    @contextmanager
    def showing_shapes(self) -> Iterator[None]:
        """Parameters have their true shapes, and no memory. Programs choose weight decay by ``ndim``, for one."""
        self.refuse_lost_changes()  # From here on, the filling or loading of a partition no longer hides one.
        empty = {parameter: parameter.data for parameter in self._module.parameters()}
        shown = {p: data.new_full((), torch.nan if data.is_floating_point() else 0) for p, data in empty.items()}
        for parameter, value in shown.items():
            parameter.data = value.expand(whole_shape(parameter))
        try:
            yield
        finally:
            for parameter, data in empty.items():
                if parameter.data_ptr() == shown[parameter].data_ptr():  # Else it has been gathered meanwhile.
                    parameter.data = data

    def run(self, step: Callable[[], Any]) -> Any:
        """The engine puts its hooks on the tensors that its model returns, and knows few containers."""
        outputs: list[Any] = []
        # On a GPU the engine turns autocast off, so the step turns it on again. Its cache would hold the whole model.
        kind = self._device.type
        autocast = torch.autocast(kind, enabled=torch.is_autocast_enabled(kind), cache_enabled=False)

        def run_step() -> list[Tensor]:
            before_step.close()
            with autocast:
                outputs.append(step())
            return [tensor for tensor in tensors_in(outputs[0]) if tensor.requires_grad]

        self._is_in_step = True
        try:
            with torch.autocast(kind, enabled=False), ExitStack() as before_step:
                # The engine begins by comparing the ranks' orders of layers.
                before_step.enter_context(device_in_environment(self._device))
                before_step.enter_context(collectives.allowed())
                hooked = iter(self.engine(run_step))
        finally:
            self._is_in_step = False
        if not torch.is_grad_enabled():
            self.release()
            return outputs[0]
        return map_tensors(outputs[0], lambda tensor: next(hooked) if tensor.requires_grad else tensor)

    @contextmanager
    def _generating(self) -> Iterator[None]:
        if not self._is_in_step:
            process_group.meet("a call of the sharded model")
        yield
        if not self._is_in_step:
            self.release()


def _note_gathering(name: str, *_: Any) -> None:
    collective_log.note(f"gathering the shards of {name}")


def _is_a_product(layer: nn.Module) -> bool:
    """Autograd would keep such a layer's whole weight, as a transposed view or as autocast's copy, until backward.

    Computing it again costs little: that stops once the factors are at hand, before they are multiplied.
    """
    is_linear = isinstance(layer, nn.Linear) or is_instance(layer, "transformers.pytorch_utils", "Conv1D")
    return (is_linear or is_convolution(layer)) and not any(layer.children())
