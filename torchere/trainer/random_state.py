"""The random state of a run: that of the accelerator, and of the loaders, which draw a seed when they start workers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torchere.trainer.migrations import generators_by_path
from torchere.trainer.state import TRAIN, VALIDATE, Stage

if TYPE_CHECKING:
    from torchere.trainer.run import Run


def random_state(run: Run) -> dict[str, Any]:
    state = {"accelerator": run.trainer.accelerator.random_state()}
    for stage in (TRAIN, VALIDATE):
        feeds = run.feeds.get(stage, ())
        state[stage.name] = {
            "generators_by_path": [feed.parts.generator_states() for feed in feeds],
            "has_workers_running": [feed.workers_are_running for feed in feeds],
        }
    return state


def set_random_state(run: Run, state: dict[str, Any], stages: tuple[Stage, ...] = (TRAIN, VALIDATE)) -> None:
    """The accelerator's, and that of the loaders of these stages."""
    for stage in stages:
        for feed, was_running in zip(run.feeds.get(stage, ()), state[stage.name]["has_workers_running"], strict=False):
            if was_running and not feed.workers_are_running:
                feed.start_workers()
    for stage in stages:
        feeds, saved = run.feeds.get(stage, ()), state[stage.name]
        of_feeds = (
            generators_by_path(saved["generators"], feeds) if "generators" in saved else saved["generators_by_path"]
        )
        for feed, generators in zip(feeds, of_feeds, strict=False):
            feed.parts.set_generator_states(generators)
    run.trainer.accelerator.set_random_state(state["accelerator"])
