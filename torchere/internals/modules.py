"""The private parts of ``nn.Module``.

A module keeps its own parameters, buffers and children in three dicts, its "slots". The public iterators leave out the
entries that are None, ``named_children`` gives a shared child only once, and none of them shows later assignments.
"""

from collections.abc import Callable, Collection, Iterable
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

EXTRA_STATE_SUFFIX = "_extra_state"
"""How the key ends under which a ``state_dict`` holds what ``get_extra_state`` returned."""

_CHILDREN, _PARAMETERS, _BUFFERS = attrgetter("_modules"), attrgetter("_parameters"), attrgetter("_buffers")
_VALUES, _ITEMS = methodcaller("values"), methodcaller("items")


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_slots(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def child_slots(module: nn.Module) -> dict[str, Any]:
    return module._modules


def children_of(modules: Iterable[nn.Module]) -> list[Any]:
    """What the slots of all these hold. It runs no Python code, and so is cheap enough for every step."""
    return list(chain.from_iterable(map(_VALUES, map(_CHILDREN, modules))))


def parameters_in(modules: Iterable[nn.Module]) -> list[Any]:
    """Like ``children_of``."""
    return list(chain.from_iterable(map(_VALUES, map(_PARAMETERS, modules))))


def buffers_in(modules: Iterable[nn.Module]) -> list[tuple[str, Any]]:
    """Like ``children_of``, with each one's own name."""
    return list(chain.from_iterable(map(_ITEMS, map(_BUFFERS, modules))))


def unsaved_buffers(module: nn.Module) -> Collection[str]:
    """Its own buffers that were registered with ``persistent=False``. Only ``state_dict`` shows that otherwise."""
    return getattr(module, "_non_persistent_buffers_set", ())


def set_parameter_slots(module: nn.Module, tensors: dict[str, Any]) -> None:
    """Make ``parameters()`` give these. ``register_parameter`` would refuse tensors that are computed from others."""
    module._parameters = tensors


def empty_replica(module: nn.Module) -> nn.Module:
    """A shallow copy with no parameters, and slots of its own. The public ``replicate`` serves only GPUs."""
    replica: nn.Module = module._replicate_for_data_parallel()
    return replica


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Like ``module.to()``, for parameters, their gradients and buffers, but with a choice for each tensor."""
    module._apply(convert)


def has_loading_code(module: nn.Module, harmless_hook_ids: Collection[int] = ()) -> bool:
    """Whether a hook or an override takes part when this one layer loads its weights. torch lists neither."""
    has_hooks = {*module._load_state_dict_pre_hooks, *module._load_state_dict_post_hooks}.difference(harmless_hook_ids)
    is_torchs_own = getattr(module._load_from_state_dict, "__func__", None) is nn.Module._load_from_state_dict
    return bool(has_hooks) or not is_torchs_own


def state_dict_hooks(module: nn.Module) -> dict[int, Any]:
    """The hooks that run after ``state_dict``. The public way to remove one needs the handle that its owner got."""
    return module._state_dict_hooks


def is_convolution(module: nn.Module) -> bool:
    """Convolutions have no public base class, and other libraries derive theirs from the private one."""
    return isinstance(module, _ConvNd)
