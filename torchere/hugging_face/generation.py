"""transformers' ``generate``, and its cache of keys and values, on a model that the ranks share."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial, update_wrapper
from typing import Any

from torch import nn

from torchere.distributed import collectives
from torchere.hugging_face import is_instance

Context = Callable[[], AbstractContextManager[Any]]


def generate_in_step(module: nn.Module, context: Context) -> None:
    """Every forward pass is a collective, so a rank whose texts have ended must go on until all have.

    ``synced_gpus`` does that, with an all-reduce for each token. ``context`` is entered around the whole call.
    """
    for model in module.modules():
        if is_instance(model, "transformers.generation.utils", "GenerationMixin"):
            generate: Any = model.generate
            vars(model)["generate"] = update_wrapper(partial(_generate, generate, context), generate)


def _generate(generate: Callable[..., Any], context: Context, /, *args: Any, **kwargs: Any) -> Any:
    parameters = inspect.signature(generate).parameters
    if "synced_gpus" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        kwargs.setdefault("synced_gpus", True)
    with collectives.allowed(), context():
        return generate(*args, **kwargs)


def without_empty_cache(argument: Any) -> Any:
    """Models make a cache even in training. A layer that ran twice would add its keys to that twice."""
    is_cache = is_instance(argument, "transformers.cache_utils", "Cache")
    return None if is_cache and not argument.get_seq_length() else argument
