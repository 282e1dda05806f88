"""Small functions that libraries import from Lightning."""

import functools
import gc
import inspect
import logging
import math
import os
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from types import FrameType
from typing import Any

import torch
from torch import nn

from torchere.alias.base_classes import PossibleUserWarning
from torchere.batches.nesting import map_tensors
from torchere.callbacks import Callback
from torchere.datamodule import DataModule
from torchere.errors import ConfigurationError
from torchere.hooks import overrides
from torchere.loggers.dummy import DummyExperiment
from torchere.module import Module
from torchere.plugins.io.base import Location
from torchere.plugins.io.files import is_remote
from torchere.plugins.io.torch_io import TorchCheckpointIO, file_system
from torchere.rank_zero import rank_zero_only
from torchere.seed import host_random_state, seed_everything, set_host_random_state, workers_are_seeded
from torchere.utilities import rank_zero_warn


def get_init_args(frame: FrameType) -> dict[str, Any]:
    """The arguments of the constructor that runs in ``frame``, with its further keywords and without ``self``."""
    names, _, keywords, local = inspect.getargvalues(frame)
    return {name: local[name] for name in names[1:]} | dict(local.get(keywords or "", {}))


def rank_prefixed_message(message: str, rank: int | None) -> str:
    return message if rank is None else f"[rank: {rank}] {message}"


@rank_zero_only
def rank_zero_debug(message: str, *args: Any) -> None:
    logging.getLogger("lightning.pytorch").debug(message, *args)


def rank_zero_deprecation(message: str) -> None:
    rank_zero_warn(message, DeprecationWarning)


def rank_zero_experiment(getter: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For a logger's ``experiment``: only rank 0 gets the real one."""

    @functools.wraps(getter)
    def experiment(logger: Any) -> Any:
        return getter(logger) if rank_zero_only.rank == 0 else DummyExperiment()

    return experiment


def disable_possible_user_warnings(module: str = "") -> None:
    warnings.filterwarnings("ignore", module=module, category=PossibleUserWarning)


def is_overridden(method_name: str, instance: object | None = None, parent: type | None = None) -> bool:
    if instance is None:
        return False
    parent = parent or next((base for base in (Module, DataModule, Callback) if isinstance(instance, base)), None)
    if parent is not None and not hasattr(instance, method_name):
        return False
    if parent is None or not hasattr(parent, method_name):
        raise ConfigurationError(f"is_overridden({method_name!r}): pass a parent class that has this method.")
    return overrides(instance, method_name, parent)


def is_param_in_hook_signature(
    hook_fx: Callable[..., Any], param: str, explicit: bool = False, min_args: int | None = None
) -> bool:
    """Unless ``explicit``, ``*args`` counts too. So do ``min_args`` positional parameters, whatever their names."""
    described = inspect.getfullargspec(hook_fx)
    names = [name for name in described.args if name != "self"]
    return param in names or bool(described.varargs and not explicit) or len(names) >= (min_args or math.inf)


def is_picklable(obj: object) -> bool:
    try:
        pickle.dumps(obj)
    except Exception:  # Each kind of object fails in a way of its own.
        return False
    return True


def isolate_rng(include_cuda: bool = True) -> AbstractContextManager[None]:
    """What is drawn inside leaves no trace in the global generators."""
    return _isolated(range(torch.cuda.device_count()) if include_cuda and torch.cuda.is_initialized() else ())


@contextmanager
def _isolated(gpus: Iterable[int]) -> Iterator[None]:
    state = host_random_state()
    try:
        with torch.random.fork_rng(devices=list(gpus)):
            yield
    finally:
        set_host_random_state(state)


def reset_seed() -> None:
    """Seed again as the latest ``seed_everything`` did, if there was one."""
    if "PL_GLOBAL_SEED" in os.environ:
        seed_everything(workers=workers_are_seeded(), verbose=False)


def find_shared_parameters(module: nn.Module) -> list[list[str]]:
    """The names of each parameter that has several."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return [group for group in names.values() if len(group) > 1]


def set_shared_parameters(module: nn.Module, shared_params: list[list[str]]) -> nn.Module:
    """Tie each group of names to the parameter of its first."""
    for first, *others in shared_params:
        for path, _, name in (other.rpartition(".") for other in others):
            setattr(module.get_submodule(path), name, module.get_parameter(first))
    return module


def recursive_detach(in_dict: Any, to_cpu: bool = False) -> Any:
    return map_tensors(in_dict, lambda tensor: tensor.detach().cpu() if to_cpu else tensor.detach())


def garbage_collection_cuda() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def get_filesystem(path: Location, **kwargs: Any) -> Any:
    system, _ = file_system(path, kwargs or None)
    return system.plain if is_remote(system) else system


def load_file(path_or_url: Any, map_location: Any = None, weights_only: bool | None = None) -> Any:
    checkpoint = TorchCheckpointIO().load_checkpoint(path_or_url, weights_only)
    is_device = isinstance(map_location, (str, torch.device))  # Otherwise all stays on the CPU.
    return map_tensors(checkpoint, lambda tensor: tensor.to(map_location)) if is_device else checkpoint


def load_from_checkpoint(cls: Any, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
    """For an override of the method of this name, which this passes by."""
    base = DataModule if issubclass(cls, DataModule) else Module
    named = dict(zip(("map_location", "hparams_file", "strict"), args, strict=False))
    return vars(base)["load_from_checkpoint"].__func__(cls, checkpoint_path, **named, **kwargs)


def find_usable_cuda_devices(num_devices: int = -1) -> list[int]:
    """The indices of so many GPUs, or of all, that no other process holds for itself alone."""
    usable = list(
        islice(filter(_is_usable, range(torch.cuda.device_count())), None if num_devices < 0 else num_devices)
    )
    if len(usable) < (1 if num_devices < 0 else num_devices):
        raise ConfigurationError(
            f"find_usable_cuda_devices({num_devices}) found {len(usable)} free GPUs. Ask for fewer."
        )
    return usable


def _is_usable(gpu: int) -> bool:
    try:
        torch.zeros((), device=torch.device("cuda", gpu))
    except RuntimeError:
        return False
    return True
