"""The random generators of torch, numpy and ``random``, and their states as data that a checkpoint can hold."""

import random
from typing import Any

import numpy
import torch

from torchere.plain_values import from_plain, to_plain

GeneratorState = tuple[str, Any]
"""The kind of generator, and its state."""

_TYPES = (torch.Generator, numpy.random.Generator, numpy.random.RandomState, random.Random)


def is_generator(value: Any) -> bool:
    """``SystemRandom`` has no state."""
    return issubclass(type(value), _TYPES) and not issubclass(type(value), random.SystemRandom)


def is_global(generator: Any) -> bool:
    """Whether it is one of the three that the accelerator's random state holds."""
    functions: Any = (random.random, numpy.random.random)
    return generator is torch.default_generator or any(generator is function.__self__ for function in functions)


def _kind_of(generator: Any) -> str:
    return f"{type(generator).__name__} {getattr(generator, 'device', '')}"


def state_of(generator: Any) -> GeneratorState:
    if isinstance(generator, numpy.random.Generator):
        state = to_plain(generator.bit_generator.state)
    elif isinstance(generator, numpy.random.RandomState):
        state = to_plain(generator.get_state(legacy=False))
    else:
        state = generator.getstate() if isinstance(generator, random.Random) else generator.get_state()
    return _kind_of(generator), state


def set_state(generator: Any, saved: GeneratorState) -> None:
    kind, state = saved
    if kind != _kind_of(generator):  # The program has changed since.
        return
    if isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = from_plain(state)
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(from_plain(state))
