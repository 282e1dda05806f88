"""A callback made of functions."""

import difflib
from collections.abc import Callable
from typing import Any

from torchere import argument_checks as check
from torchere import unsupported
from torchere.callbacks.base import Callback

_HOOKS = ["setup", "teardown", *(name for name in vars(Callback) if name.startswith("on_"))]


class LambdaCallback(Callback):
    """Takes a function for any hook of ``Callback``, by its name. The function gets all arguments but ``self``."""

    def __init__(
        self,
        setup: Callable[..., Any] | None = None,
        teardown: Callable[..., Any] | None = None,
        **hooks: Callable[..., Any] | None,
    ) -> None:
        for name, function in {"setup": setup, "teardown": teardown, **hooks}.items():
            if name not in _HOOKS:
                nearest = "".join(f"Did you mean {match}?" for match in difflib.get_close_matches(name, _HOOKS, n=1))
                advice = unsupported.HOOKS.get(name, nearest)
                check.reject(self, name, function, f"a callback has no such hook. {advice}".rstrip())
            if check.function(self, name, function, optional=True) is not None:
                setattr(self, name, function)
