"""The generators that a loader may draw from, taken together: the three global ones, and its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torchere.data import generators
from torchere.data.generators import GeneratorState
from torchere.data.loaders import length_of

States = dict[str, GeneratorState]


class RandomStates:
    """``own`` are the loader's generators, by path. A state can be sent to another rank, and set there."""

    def __init__(self, own: dict[str, Any]) -> None:
        self._own = own

    def _generators(self) -> dict[str, Any]:
        """The global ones are looked up each time, because a spawned worker has others."""
        return generators.global_generators() | self._own

    def now(self) -> States:
        return {path: generators.state_of(generator) for path, generator in self._generators().items()}

    def set(self, states: States) -> None:
        for path, generator in self._generators().items():
            if path in states:
                generators.set_state(generator, states[path])

    @contextmanager
    def borrowed(self, states: States) -> Iterator[None]:
        """Draw from ``states`` within this, and afterwards go on as if nothing had been drawn."""
        before = self.now()
        self.set(states)
        try:
            yield
        finally:
            self.set(before)

    def length_without_drawing(self, loader: Any) -> int | None:
        """``len(loader)``, which a hand-written loop does not ask for. A sampler may shuffle just to count its batches.

        Such draws are undone. If a second call draws nothing, the sampler keeps that order for the pass, so they stay.
        """
        all_generators = self._generators().values()
        before, at_first = list(map(generators.raw_state_of, all_generators)), self._comparable()
        length = length_of(loader)
        if (after := self._comparable()) != at_first:
            length_of(loader)
            if self._comparable() != after:
                for generator, state in zip(all_generators, before, strict=True):
                    generators.set_raw_state(generator, state)
        return length

    def _comparable(self) -> list[bytes]:
        return list(map(generators.comparable_state_of, self._generators().values()))
