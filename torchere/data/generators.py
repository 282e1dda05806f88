"""The random generators of torch, numpy and ``random``, and their states as data that a checkpoint can hold."""

import pickle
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


def global_generators() -> dict[str, Any]:
    """The three that the accelerator's random state holds."""
    functions: Any = (random.random, numpy.random.random)
    return {"torch": torch.default_generator, "python": functions[0].__self__, "numpy": functions[1].__self__}


def is_global(generator: Any) -> bool:
    return any(generator is candidate for candidate in global_generators().values())


def _kind_of(generator: Any) -> str:
    return f"{type(generator).__name__} {getattr(generator, 'device', '')}"


def state_of(generator: Any) -> GeneratorState:
    state = raw_state_of(generator)
    return _kind_of(generator), to_plain(state) if isinstance(state, dict) else state  # numpy's are dicts of arrays.


def set_state(generator: Any, saved: GeneratorState) -> None:
    kind, state = saved
    if kind == _kind_of(generator):  # Else the program has changed since.
        set_raw_state(generator, from_plain(state))


def raw_state_of(generator: Any) -> Any:
    """The state as the generator's own library gives it."""
    if isinstance(generator, numpy.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, numpy.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def comparable_state_of(generator: Any) -> bytes:
    state = raw_state_of(generator)
    return pickle.dumps(state.numpy() if isinstance(state, torch.Tensor) else state)


def set_raw_state(generator: Any, state: Any) -> None:
    if isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)
