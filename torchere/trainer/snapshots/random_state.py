"""The random state of a run: that of the accelerator, and of the loaders, which draw a seed when they start workers."""

from collections.abc import Mapping, Sequence
from typing import Any

from torchere.accelerators import Accelerator
from torchere.data.distributed_loader import DistributedLoader
from torchere.trainer.state import TRAIN, VALIDATE, Stage


class RandomState:
    """The accelerator's generators, and those of the loaders of these ``stages``."""

    def __init__(
        self,
        accelerator: Accelerator,
        loaders: Mapping[Stage, Sequence[DistributedLoader]] | None = None,
        stages: tuple[Stage, ...] = (TRAIN, VALIDATE),
    ) -> None:
        self._accelerator = accelerator
        self._loaders, self._stages = loaders or {}, stages

    def _open_loaders(self) -> list[tuple[str, Sequence[DistributedLoader]]]:
        return [(stage.name, self._loaders[stage]) for stage in self._stages if stage in self._loaders]

    def state_dict(self) -> dict[str, Any]:
        state = {"accelerator": self._accelerator.random_state()}
        for stage, loaders in self._open_loaders():
            state[stage] = {
                "generators_by_path": [loader.parts.generator_states() for loader in loaders],
                "has_workers_running": [loader.workers_are_running for loader in loaders],
            }
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for stage, loaders in self._open_loaders():  # Starting workers draws, so it comes first.
            for loader, was_running in zip(loaders, state[stage]["has_workers_running"], strict=False):
                if was_running and not loader.workers_are_running:
                    loader.start_workers()
        for stage, loaders in self._open_loaders():
            for loader, generators in zip(loaders, state[stage]["generators_by_path"], strict=False):
                loader.parts.set_generator_states(generators)
        self._accelerator.set_random_state(state["accelerator"])
