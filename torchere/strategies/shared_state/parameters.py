"""Copying parameters between ranks, and giving those that are made during a run the same values on all."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from torchere.distributed import collectives, process_group
from torchere.distributed.reductions import Ranks, distinct
from torchere.errors import ConfigurationError, warn
from torchere.internals.ddp import ignored_names
from torchere.internals.modules import parameters_in
from torchere.strategies.shared_state import checksums
from torchere.strategies.shared_state.watch import Watch


class SharedParameters:
    """A parameter is shared once all ranks have it. One that only rank 0 has, say for logging, is left alone."""

    def __init__(self, module: nn.Module, ranks: Ranks) -> None:
        self._module, self._ranks = module, ranks
        self._watch = Watch(module, parameters_in)
        self._is_set_up = False
        self.by_name: dict[str, nn.Parameter] = {}
        """The shared ones, in the same order on all ranks."""
        self.version = 0
        """Grows whenever the ranks have compared their parameters."""
        self.optimizers: WeakSet[Optimizer] = WeakSet()  # One that is replaced must be freed, with its state.

    def have_changed(self) -> bool:
        """Whether this rank has gained, lost or replaced a parameter or a submodule."""
        return self._watch.has_changed()

    def optimized(self) -> set[Tensor]:
        return {p for optimizer in self.optimizers for group in optimizer.param_groups for p in group["params"]}

    def share_before_step(self) -> None:
        """Each rank initialises a new layer with its own random numbers. If it is to be trained, all ranks have it."""
        if self.have_changed() and not self.optimized().isdisjoint(self._new().values()):
            self.share_new(0)

    def share_after_step(self) -> None:
        """All ranks call this. A parameter that was made within the step has been used with each rank's own values."""
        sums = {name: p.detach().sum().item() for name, p in self._new().items() if p.grad is not None}
        of_ranks = process_group.gather_objects(sums, "comparing parameters")
        differing = [name for name in sums if any(of_rank.get(name, sums[name]) != sums[name] for of_rank in of_ranks)]
        self.share_new(0)
        if differing and dist.get_rank() == 0:
            warn(
                f"These parameters are new, and had different values on each rank in this step: {listed(differing)}. "
                "From now on all ranks use rank 0's. Make them, and add them to the optimizer, in a hook between steps."
            )

    def share_new(self, src: int) -> None:
        """All ranks call this."""
        new = self._new()
        layouts = {name: (tuple(parameter.shape), parameter.dtype) for name, parameter in new.items()}
        of_ranks = distinct(self._ranks, layouts, "comparing parameters")
        common = [name for name, own in layouts.items() if all(of_rank.get(name) == own for of_rank in of_ranks)]
        self._refuse_unlike({name: new[name] for name in sorted(new.keys() - common)})
        if self._is_set_up:  # At set-up, the caller copies them all.
            collectives.copy_from(src, (new[name] for name in sorted(common)))
        shared = {*self.by_name.values(), *(new[name] for name in common)}
        self.by_name = {name: p for name, p in sorted(self._module.named_parameters()) if p in shared}
        self._is_set_up, self.version = True, self.version + 1
        self._watch.reset()

    def copy_from(self, src: int) -> None:
        """Their values, and whether each is frozen: a step that an idle rank did not run may have changed both.

        Frozen ones, which may be most of the model, are sent only if they differ between ranks.
        """
        flags = process_group.broadcast_object([p.requires_grad for p in self.by_name.values()], src)
        if len(flags) != len(self.by_name):
            raise ConfigurationError(
                f"A parameter of this {type(self._module).__name__} was removed on only some ranks. Change the model "
                "in a hook that all ranks run, such as on_train_batch_start."
            )
        for parameter, flag in zip(self.by_name.values(), flags, strict=True):
            if parameter.requires_grad != flag:
                parameter.requires_grad_(flag)
        frozen = [parameter for parameter in self.by_name.values() if not parameter.requires_grad]
        changed = set(checksums.differing(self._ranks, frozen, "comparing frozen weights"))
        collectives.copy_from(src, (p for p in self.by_name.values() if p.requires_grad or p in changed))

    def _new(self) -> dict[str, nn.Parameter]:
        known, ignored = set(self.by_name.values()), ignored_names(self._module)
        unknown = ((name, p) for name, p in self._module.named_parameters() if p not in known and name not in ignored)
        return {name: parameter for name, parameter in unknown if not nn.parameter.is_lazy(parameter)}

    def _refuse_unlike(self, unlike: dict[str, Any]) -> None:
        optimized = self.optimized()
        own = [name for name, parameter in unlike.items() if parameter in optimized or not self._is_set_up]
        if names := [name for of_rank in process_group.gather_objects(own, "comparing parameters") for name in of_rank]:
            raise ConfigurationError(
                f"These parameters are missing on some ranks, or have another shape there: {listed(names)}. Build the "
                "same model on all, and change it in a hook that all ranks run, such as on_train_batch_start."
            )


def listed(names: Iterable[str]) -> str:
    """For a message."""
    unique = list(dict.fromkeys(names))
    return ", ".join(unique[:10]) + (f" and {len(unique) - 10} more" if len(unique) > 10 else "")
