"""Noticing a stream, dataset or loader whose ``set_epoch`` nobody calls.

The Trainer does not call it: the program may do so itself, at any moment and with numbers of its own.
"""

from dataclasses import dataclass
from typing import Any

from torchere.data.cross_checks import contents_of
from torchere.data.loader_parts import LoaderParts
from torchere.data.marks import Marks, marks_of
from torchere.errors import warn


@dataclass
class _Watched:
    target: Any
    marks: Marks
    passes: int = 0
    changes_in_passes: bool = False
    """As a stream does that keeps its position, and as any object does that a batch hook tells its epoch."""
    first_batch: list[Any] | None = None
    repeats_itself: bool = False


class EpochWatch:
    """One for a run's training loaders. An object that changes between two passes is taken to have been told."""

    def __init__(self) -> None:
        self._watched: list[_Watched] = []
        self._outside: tuple[Any, ...] = ()
        self._has_warned = False

    def _marks(self, target: Any) -> Marks:
        return marks_of({"data": target}, self._outside, with_contents=True)

    def watch(self, parts: LoaderParts) -> None:
        """A loader that replaces the last may have the same objects."""
        self._outside, known = parts.outside, {id(each.target): each for each in self._watched}
        targets = [] if self._has_warned else parts.with_set_epoch()
        self._watched = [known.get(id(target)) or _Watched(target, self._marks(target)) for target in targets]

    def begin_pass(self) -> None:
        self._watched = [each for each in self._watched if self._marks(each.target) == each.marks]

    def note_first_batch(self, batch: Any, is_indexed: bool) -> None:
        """A stream may be told its epoch within a worker, where nothing here sees it. So its batches must show it."""
        for each in self._watched:
            before, each.first_batch = each.first_batch, contents_of(batch)
            each.passes += 1
            if before is not None:
                same = [one == other for one, other in zip(before, each.first_batch, strict=False)]
                is_untouched = not each.changes_in_passes and (is_indexed or any(same))
                each.repeats_itself = is_untouched or (bool(same) and all(same))
        # Not at the second pass, because a program may give each number to two epochs.
        self.warn_if_untold(least_passes=3)

    def end_pass(self) -> None:
        for each in self._watched:
            before, each.marks = each.marks, self._marks(each.target)
            each.changes_in_passes |= each.marks != before

    def warn_if_untold(self, least_passes: int = 2) -> None:
        untold = [each for each in self._watched if each.repeats_itself and each.passes >= least_passes]
        if untold:
            self._watched, self._has_warned = [], True
            warn(
                f"{type(untold[0].target).__name__} has a set_epoch method, but it has not been told of a new epoch "
                f"in {untold[0].passes} epochs, so each has the same order or augmentation. The Trainer tells only "
                "samplers. Call its set_epoch(self.current_epoch) in on_train_epoch_start."
            )
