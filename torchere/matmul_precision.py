"""torch's two ways to allow TF32 and the like in float32 arithmetic, read and set as one.

The older is ``torch.set_float32_matmul_precision`` with ``cudnn.allow_tf32``, and the newer an ``fp32_precision`` on
each back end. Once a program has used the newer, reading the older may raise.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch

_BACK_ENDS = (
    *("backends", "backends.cuda.matmul", "backends.cudnn", "backends.cudnn.conv", "backends.cudnn.rnn"),
    *("backends.mkldnn", "backends.mkldnn.matmul", "backends.mkldnn.conv", "backends.mkldnn.rnn"),
)
"""Each comes after those that it takes its default from."""


def _attribute(owner: str, name: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    return partial(getattr, attrgetter(owner)(torch), name), partial(setattr, attrgetter(owner)(torch), name)


_SETTINGS = {
    "the matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "torch.backends.cudnn.allow_tf32": _attribute("backends.cudnn", "allow_tf32"),
    **{f"torch.{owner}.fp32_precision": _attribute(owner, "fp32_precision") for owner in _BACK_ENDS},
}
"""The getter and setter of each. The older come first, because they also set the newer."""


def matmul_settings() -> dict[str, Any]:
    """Each that can be read, by name."""
    settings = {}
    for name, (get, _) in _SETTINGS.items():
        with suppress(RuntimeError):
            settings[name] = get()
    return settings


def set_matmul_settings(settings: dict[str, Any]) -> None:
    """Only those that differ are set, so a program that used one way finds that the other was never used."""
    for name, value in settings.items():
        if matmul_settings().get(name) != value:
            _SETTINGS[name][1](value)
