"""Saving the work when the job is told to end."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

from torchere.callbacks.checkpoint_folders import dirpath_of, last_resort_folder
from torchere.errors import Preempted
from torchere.loggers.writing import save_all
from torchere.plugins.environments import slurm

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer

FILE_NAME = "interrupted.ckpt"


class Preemption:
    """A signal only sets a flag. The ranks agree on it with their next update, and then act together.

    SIGTERM saves and exits. Under Slurm, SIGUSR1 also puts the job back in the queue.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._previous: dict[int, Any] = {}
        self.must_exit = False
        self.must_requeue = False
        self.is_saving = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        signals = [signal.SIGTERM, *([signal.SIGUSR1] if slurm.can_requeue() else [])]
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in signals}
        try:
            yield
        except Preempted:
            if self._trainer.world_size > 1:  # A late signal must not change the ranks' exit code.
                self._previous = dict.fromkeys(self._previous, signal.SIG_IGN)
            raise
        finally:
            for number, handler in self._previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: Any) -> None:
        if number == signal.SIGTERM:
            self.must_exit = True
        else:
            self.must_requeue = True
        if callable(users := self._previous.get(number)):
            users(number, frame)

    def save_and_exit(self, requeue: bool) -> NoReturn:
        trainer, self.is_saving = self._trainer, True
        folder = dirpath_of(trainer.checkpoint_callback) or trainer.strategy.broadcast(last_resort_folder(trainer))
        path = os.path.join(folder, FILE_NAME)
        if trainer.weights_are_fit_to_save():
            trainer.run.writer.finish_write_before_last_save()
            trainer.save_checkpoint(path)
            trainer.strategy.checkpoint_io.teardown()
            trainer.say(f'Told to end at step {trainer.global_step}. Saved {path}; resume with ckpt_path="last".')
        if trainer.is_global_zero:  # After the checkpoint, since a slow logger could use up the time that is left.
            save_all(trainer.loggers)
        if requeue and trainer.is_global_zero:
            trainer.say(slurm.requeue())  # Only now, because Slurm then sends SIGTERM to every rank.
        trainer.strategy.barrier()
        raise Preempted
