"""What ``torch.compile`` keeps private. Nothing here imports the compiler, which takes seconds."""

from collections.abc import Callable
from typing import Any

import torch

never_compiled = torch._compile._disable_dynamo
"""A decorator like ``torch.compiler.disable``, but it imports the compiler at the first call, and not at once."""


def uncompiled(model: Any) -> Any:
    """The module inside what ``torch.compile`` returned, or else ``model`` itself. torch has no public way back."""
    return getattr(model, "_orig_mod", model)


def compiler_of(model: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]] | None:
    """What compiles a function with the options that ``torch.compile`` was given for ``model``, if it returned that."""
    return None if uncompiled(model) is model else model.dynamo_ctx


def uncompiled_name(name: str) -> str:
    """A key of a ``state_dict``, as it would be had ``torch.compile`` wrapped no part of the module."""
    return name.replace("_orig_mod.", "")
