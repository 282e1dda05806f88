"""The private attributes through which torch's optimizers, schedulers and loss scaler know of each other."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

from torch._C._autograd import _profiler_enabled
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_HOOKS = (
    *_STEP_HOOKS,
    *("_optimizer_state_dict_pre_hooks", "_optimizer_state_dict_post_hooks"),
    *("_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks"),
)
_ZERO_GRAD = Optimizer.zero_grad
_STEP_WRAPPER = Optimizer.profile_hook_step(len).__code__
"""The code of the function that torch wraps around the ``step`` of every class of optimizer."""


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


def has_own_step(optimizer: Optimizer) -> bool:
    """Whether a ``step`` has been assigned to this object, other than a scheduler's wrapper around its class's."""
    step = vars(optimizer).get("step")
    return step is not None and not (
        hasattr(step, "_wrapped_by_lr_sched") and getattr(step, "__wrapped__", None) is type(optimizer).step
    )


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Its own, or those for all optimizers."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def zero_grad_quickly(optimizer: Optimizer) -> None:
    """``optimizer.zero_grad()``. Most of the time of torch's own goes into a label that only a profiler reads."""
    method: Any = optimizer.zero_grad
    if type(method) is not MethodType or method.__func__ is not _ZERO_GRAD or _profiler_enabled():
        method()
        return
    for group in method.__self__.param_groups:  # type: ignore[attr-defined]
        for parameter in group["params"]:
            parameter.grad = None


def step_quickly(optimizer: Optimizer) -> Any:
    """``optimizer.step()``, without torch's wrapper where that would call no hook and label for no profiler."""
    method: Any = optimizer.step
    is_wrapped = type(method) is MethodType and getattr(method, "__code__", None) is _STEP_WRAPPER
    if not is_wrapped or has_step_hooks(method.__self__) or _profiler_enabled():
        return method()
    return method.__wrapped__(method.__self__)


def share_step_hooks(source: Optimizer, target: Optimizer) -> None:
    """A hook around the step of either is then one of both. torch has no way to list or move hooks."""
    vars(target).update({name: vars(source)[name] for name in _STEP_HOOKS if name in vars(source)})


@contextmanager
def without_step_hooks(optimizer: Optimizer) -> Iterator[None]:
    hooks = {name: vars(optimizer)[name] for name in _STEP_HOOKS if name in vars(optimizer)}
    vars(optimizer).update({name: OrderedDict() for name in hooks})
    try:
        yield
    finally:
        vars(optimizer).update(hooks)


def drop_hooks(attributes: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's attributes, for a copy of it that has no hooks."""
    return attributes | {name: OrderedDict() for name in _HOOKS if name in attributes}


def inner_schedulers(scheduler: Any) -> Sequence[Any]:
    """Those that a ``SequentialLR`` or a ``ChainedScheduler`` was made of, which neither gives back."""
    return getattr(scheduler, "_schedulers", ())


def has_load_pre_hooks(optimizer: Optimizer) -> bool:
    """Whether a hook sees what ``load_state_dict`` is given. torch does not list them."""
    return bool(getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None))


def reads_found_inf(optimizer: Optimizer) -> bool:
    """Whether it tells ``GradScaler`` that its step can skip itself, by the tensor ``optimizer.found_inf``."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def set_reads_found_inf(optimizer: Any, reads: bool) -> None:
    """If true, ``GradScaler`` sets ``found_inf`` and always calls ``step``, without waiting for the device."""
    optimizer._step_supports_amp_scaling = reads
