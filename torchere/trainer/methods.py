"""What callbacks and hooks can ask the Trainer to do."""

import sys
from contextlib import AbstractContextManager
from typing import Any

from torchere.console import printable
from torchere.distributed.reductions import distinct
from torchere.errors import ConfigurationError, LostContact, RankError, warn
from torchere.plugins.io.base import Location
from torchere.plugins.io.torch_io import file_system
from torchere.trainer.lightning_properties import LightningProperties
from torchere.trainer.state import TRAIN


class TrainerMethods(LightningProperties):
    final_record: dict[str, Any] | None
    infinite_from_the_start: list[str]

    # All ranks must call these together

    def save_checkpoint(
        self, filepath: Location, weights_only: bool | None = None, storage_options: Any = None
    ) -> None:
        run = self.run
        if reason := run.why_it_cannot_save():
            raise ConfigurationError(f"save_checkpoint was called {reason}")
        if run.guard.is_active and self.training:  # The ranks without a batch join in when the round is over.
            run.guard.deferred_saves.append((filepath, weights_only, storage_options))
            return
        system, path = file_system(filepath, storage_options)
        try:
            is_there = self.is_global_zero and system.exists(path)
            (exists,) = self.strategy.reduce_numbers([is_there], "sum", "save_checkpoint")
        except RankError as error:  # Only this rank calls it. After a run, rank 0 may have all that it takes.
            if self.state.finished and self.is_global_zero and getattr(self.strategy, "can_hand_over", False):
                run.writer.save_alone(filepath, bool(weights_only), storage_options)
                if isinstance(error, LostContact):
                    return
            raise
        if exists and not self.weights_are_fit_to_save():
            return
        self.profiler.timed("save checkpoint", run.writer.save)(filepath, bool(weights_only), storage_options)
        if self.state.status != "running":
            self.strategy.checkpoint_io.teardown()

    def save_pretrained(self, folder: Location, model: Any = None, merge_adapters: bool = False) -> None:
        """Write the module's Hugging Face model as a folder of safetensors that ``from_pretrained`` opens.

        ``model`` chooses among several. Of a PEFT model that is the adapters, unless ``merge_adapters``.
        """
        from torchere.pretrained import save_pretrained

        if reason := self.run.why_it_cannot_save():
            raise ConfigurationError(f"save_pretrained was called {reason}")
        save_pretrained(self.strategy, self.lightning_module, model, folder, merge_adapters)

    def training_record(self) -> dict[str, Any] | None:
        """The fit loop's state, during or after ``fit``. Only the rank that writes has the other ranks' records."""
        if self.run.loop is None or self.state.finished:
            return self.final_record
        return self.run.loop.state.state_dict(keeps_stop=self.run.preemption.is_saving)

    def weights_are_fit_to_save(self) -> bool:
        """False, with a warning, if training has made any weight NaN or infinite."""
        mine = sorted(self.run.writer.spoilt_weights())
        names = sorted(set().union(*distinct(self.strategy, mine, "checking the weights")))
        if names and self.is_global_zero:
            warn(
                f"No checkpoint is saved at step {self.global_step}, and the earlier ones are kept: {names[0]} is no "
                "longer finite. Try a lower learning rate or gradient_clip_val."
            )
        return not names

    def read_metric(self, name: str, required_by: str | None = None) -> float | None:
        """A logged value, the same on all ranks. If it is missing though validation has had its turn, and
        ``required_by`` names who needs it, that is an error."""
        value, names = self.metrics.agreed(name)
        if value is None and name in ("step", "epoch"):
            return self.global_step if name == "step" else self.current_epoch
        may_yet_come = not self.progress.epoch_is_complete and self.training
        may_yet_come |= self.has_validation and self.progress.validated_at < 0
        if value is None and required_by and not may_yet_come:
            raise ConfigurationError(
                f"{required_by} watches {name!r}, which was not logged. Call self.log({name!r}, ...), or choose "
                f"from: {', '.join(names) or 'nothing is logged'}."
            )
        return value

    # Any rank may call these

    def validation_follows(self) -> bool:
        """Whether validation comes between the round that has just ended and the next.

        With a time as ``val_check_interval``, all ranks must ask together.
        """
        return (
            self.run.loop is not None
            and bool(self.run.loaders[TRAIN])
            and self.run.loop.validation.follows_this_round()
        )

    def say(self, message: str | None) -> None:
        """Tell the user, on rank 0."""
        if message and self.speaks:
            print(printable(message), file=sys.stderr, flush=True)

    def print(self, *args: Any, **kwargs: Any) -> None:
        """``print``, on rank 0 alone."""
        if self.is_global_zero:
            print(*args, **kwargs)

    def init_module(self, empty_init: bool | None = None) -> AbstractContextManager[None]:
        """Build a module inside this to have its weights on the device from the start, if they can be whole there.

        If they are to be sharded, ``empty_init=True`` builds them on the meta device.
        """
        return self.accelerator.init_module(bool(empty_init))
