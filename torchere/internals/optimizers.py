"""The private attributes through which torch's optimizers, schedulers and loss scaler know of each other."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch.optim import Optimizer


def mark_as_stepped(optimizer: Optimizer) -> None:
    """Keep its schedulers from warning that they stepped first. The only public way is to make a step."""
    vars(optimizer)["_opt_called"] = True


def mark_as_watched_by_schedulers(optimizer: Optimizer) -> None:
    """For one that takes another's place. A scheduler would warn that it cannot see this one step.

    A scheduler starts to watch an optimizer only in its own constructor.
    """
    if not hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        vars(optimizer)["step"] = partial(optimizer.step)  # A bound method takes no attributes.
        vars(optimizer.step)["_wrapped_by_lr_sched"] = True
        mark_as_stepped(optimizer)


def inner_schedulers(scheduler: Any) -> Sequence[Any]:
    """Those that a ``SequentialLR`` or a ``ChainedScheduler`` was made of, which neither gives back."""
    return getattr(scheduler, "_schedulers", ())


def has_load_pre_hooks(optimizer: Optimizer) -> bool:
    """Whether a hook sees what ``load_state_dict`` is given. torch does not list them."""
    return bool(optimizer._optimizer_load_state_dict_pre_hooks)


def reads_found_inf(optimizer: Optimizer) -> bool:
    """Whether it tells ``GradScaler`` that its step can skip itself, by the tensor ``optimizer.found_inf``."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def set_reads_found_inf(optimizer: Any, reads: bool) -> None:
    """If true, ``GradScaler`` sets ``found_inf`` and always calls ``step``, without waiting for the device."""
    optimizer._step_supports_amp_scaling = reads
