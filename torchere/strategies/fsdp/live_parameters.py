"""Checking that the parameters which steps and optimizers use are those that FSDP has sharded."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn
from torch.optim import Optimizer

from torchere.batches.nesting import is_sharded, local_part
from torchere.distributed.autograd_graph import leaves_of
from torchere.errors import ConfigurationError, add_note
from torchere.internals.fsdp import shards_by_gathered
from torchere.internals.modules import parameters_in
from torchere.strategies.parameter_checks import outside_of
from torchere.strategies.shared_state.parameters import listed
from torchere.strategies.shared_state.watch import Watch


class LiveParameters:
    """FSDP puts its own parameters back into a layer at every gather, and knows of no others."""

    def __init__(self, root: nn.Module, module: nn.Module, strategy_name: str) -> None:
        self._root, self._module, self._strategy_name = root, module, strategy_name
        self._watch = Watch(module, parameters_in)
        self._watch.reset()
        self._ignored = {parameter for parameter in module.parameters() if not is_sharded(parameter)}
        self._sharded_names = {
            part: {name for name, parameter in part.named_parameters(recurse=False) if is_sharded(parameter)}
            for part in module.modules()
        }
        self.optimizers: WeakSet[Optimizer] = WeakSet()
        self._newcomers: list[Tensor] = []
        self._names: dict[Tensor, str | None] = {}  # Of the parameters that losses have depended on.
        self._shards = {name: parameter for name, parameter in module.named_parameters() if is_sharded(parameter)}
        self._note_storages()

    def check(self) -> None:
        """Call while the model is resharded."""
        if not all(map(is_, map(Tensor.untyped_storage, self._shards.values()), self._storages)):
            self._refuse_lost_assignments()
        self._refuse_new_parameters()

    def _note_storages(self) -> None:
        self._storages = [shard.untyped_storage() for shard in self._shards.values()]
        self._addresses = [local_part(shard).data_ptr() for shard in self._shards.values()]

    def _refuse_lost_assignments(self) -> None:
        """Assigning to a DTensor's ``data`` replaces its empty storage, and leaves its values as they were."""
        before = zip(self._shards.items(), self._storages, self._addresses, strict=True)
        if names := [
            name
            for (name, shard), storage, address in before
            if shard.untyped_storage() is not storage and local_part(shard).data_ptr() == address
        ]:
            raise ConfigurationError(
                f"The .data of {listed(names)} was assigned to, which has no effect under strategy="
                f"{self._strategy_name!r}. Change the values in place, as with parameter.data.copy_(values)."
            )
        self._note_storages()

    def _refuse_new_parameters(self) -> None:
        """A new layer that is not trained needs nothing of FSDP, and may stay."""
        if not self._watch.has_changed() and not any(map(self._is_trained, self._newcomers)):
            return
        known = {*self._ignored, *self._shards_by_gathered()}
        new = {name: p for name, p in self._module.named_parameters() if not is_sharded(p) and p not in known}
        names = [name for name, parameter in new.items() if self._is_trained(parameter)]
        for path, part in self._module.named_modules():
            kept = {name for name, p in part.named_parameters(recurse=False) if is_sharded(p) or p in known}
            names += [f"{path}.{name}".lstrip(".") for name in sorted(self._sharded_names.get(part, kept) - kept)]
        if names:
            raise ConfigurationError(
                f"These parameters were added or replaced after strategy={self._strategy_name!r} sharded the model: "
                f"{listed(names)}. Build them by the end of configure_model, frozen until they are wanted, and change "
                'their values in place. Or use strategy="ddp_zero1".'
            )
        self._newcomers = list(new.values())
        self._watch.reset()

    def _is_trained(self, parameter: Tensor) -> bool:
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        return parameter.requires_grad and (
            parameter in self._names or any(parameter is other for group in groups for other in group["params"])
        )

    def reached_by(self, loss: Tensor | None) -> tuple[list[Any], list[str]]:
        """The shapes of the parameters that the loss depends on, in the graph's order, and their sorted names."""
        leaves = [] if loss is None else [leaf for leaf in leaves_of(loss) if type(leaf) is nn.Parameter]
        if not all(map(self._names.__contains__, leaves)):
            self._names = dict.fromkeys(leaves) | self.present_names()
        return [leaf.shape for leaf in leaves], sorted(filter(None, map(self._names.get, leaves)))

    def present_names(self) -> dict[Tensor, str | None]:
        """Of the gathered parameters."""
        names: dict[Tensor, str | None] = {parameter: name for name, parameter in self._module.named_parameters()}
        return {whole: names.get(whole) or names.get(shard) for whole, shard in self._shards_by_gathered().items()}

    def _shards_by_gathered(self) -> dict[Tensor, Tensor]:
        units = (part for part in self._root.modules() if hasattr(part, "reshard"))
        return {whole: shard for unit in units for whole, shard in shards_by_gathered(unit).items()}


def refuse_unsharded(module: nn.Module, optimizer: Optimizer, strategy_name: str) -> None:
    """An optimizer that was built before sharding holds the parameters that sharding has replaced."""
    shapes = {parameter.shape for parameter in module.parameters() if is_sharded(parameter)}
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    missing = {parameter.shape for parameter in module.parameters() if parameter not in held} & shapes
    if any(parameter.shape in missing for parameter in outside_of(module, optimizer)):
        raise ConfigurationError(
            f"The {type(optimizer).__name__} holds parameters that are not the module's, since strategy="
            f"{strategy_name!r} has replaced those by shards. Build it in configure_optimizers, from self.parameters() "
            'as they are then, or use strategy="ddp_zero1".'
        )


@contextmanager
def explaining_shards_in_loss() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "mixed torch.Tensor and DTensor" in str(error):
            add_note(
                error,
                "The loss may use a sharded parameter outside its layer's forward pass, as a sum over "
                "module.parameters() does. Compute that term within the layer, or use the optimizer's weight_decay.",
            )
        raise
