"""Loggers that write to a run of an experiment tracker, and go on with that run when a fit resumes."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from torch import nn

from torchere import argument_checks as check
from torchere.errors import CheckpointError, warn
from torchere.loggers.artifacts import ModelFile, new_checkpoints
from torchere.loggers.built_in import BuiltInLogger
from torchere.loggers.dummy import DummyExperiment

if TYPE_CHECKING:
    from torchere.data.ranks import Ranks
    from torchere.plugins.io.base import CheckpointIO


class HostedLogger(BuiltInLogger):
    """Starts its run as a call of the Trainer begins, or earlier if the program needs it.

    A fit with a ``ckpt_path`` may continue the checkpoint's run, so there it waits until the checkpoint is loaded.
    """

    _ID_ARGUMENT: str
    """The constructor's name for a run's id."""

    def __init__(self, package: str, run_id: str | None, log_model: bool | str, prefix: str) -> None:
        self._log_model = "all" if log_model == "all" else check.flag(self, "log_model", log_model)
        self.prefix = prefix
        if find_spec(package) is None:
            raise ModuleNotFoundError(
                f"{type(self).__name__} needs {package}. Run pip install {package}.", name=package
            )
        self._run_id = run_id
        self._has_given_id = run_id is not None
        self._experiment: Any = None
        self._expects_state = self._awaits_checkpoint = False
        self._held_calls: list[Callable[[], None]] = []
        self._checkpoint_io: CheckpointIO | None = None
        self._checkpoint_callbacks: list[Any] = []
        """Those whose files are uploaded at the end."""
        self._uploaded: dict[str, Any] = {}

    @abstractmethod
    def _connect(self) -> Any:
        """Return the ``experiment`` for the run ``_run_id``. If that is None, make a run and set it."""

    @abstractmethod
    def _can_continue(self, state: dict[str, Any]) -> bool:
        """Whether the run of a ``state_dict`` is in the place that this logger writes to."""

    @abstractmethod
    def _upload(self, file: ModelFile) -> None: ...

    # The run

    @property
    def experiment(self) -> Any:
        """Asking for it starts the run. On other ranks it does nothing."""
        if not self.writes:
            return DummyExperiment()
        if self._experiment is None:
            self._experiment = self._connect()
            self._opened_as = self._place()
        while self._held_calls:
            self._held_calls.pop(0)()
        return self._experiment

    def _once_started(self, call: Callable[[], None]) -> None:
        """Programs describe a run before they call ``fit``, and so before it is known which run that is."""
        if self.writes and self._experiment is None and self._run_id is None:
            self._held_calls.append(call)
        elif self.writes:
            call()

    def _start(self) -> None:
        self._awaits_checkpoint = False
        _ = self.experiment

    def expect_state(self) -> None:
        self._expects_state = True

    def open(self, ranks: Ranks) -> None:
        self._writes = ranks.is_global_zero
        self._checkpoint_io = getattr(ranks, "checkpoint_io", None)
        self._awaits_checkpoint, self._expects_state = self._expects_state and self._run_id is None, False
        if not self._awaits_checkpoint:
            self._start()
        state = ranks.broadcast(self.state_dict() if self.writes else {})
        if not self.writes:
            self._take(state)

    def log_graph(self, model: nn.Module, input_array: Any = None) -> None:
        self._start()  # The Trainer has looked for a checkpoint by now, and may have found none.

    def save(self) -> None:
        if self._held_calls:
            self._start()

    def state_dict(self) -> dict[str, Any]:
        return {} if self._run_id is None else {"run_id": self._run_id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = state.get("run_id")
        if saved is not None and not self._has_given_id and self._can_continue(state):
            if self._run_id in (None, saved):
                self._take(state)
            elif self.writes:
                warn(
                    f"The checkpoint is of run {saved}, but this {type(self).__name__} had run {self._run_id} before "
                    f"it was loaded, and stays with that. To continue the former, pass {self._ID_ARGUMENT}={saved!r}, "
                    "or leave the logger's experiment alone until on_fit_start."
                )
        if self._awaits_checkpoint:
            self._start()

    def _take(self, state: dict[str, Any]) -> None:
        self._run_id = state.get("run_id")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_experiment": None, "_checkpoint_io": None, "_held_calls": list(self._held_calls)}

    # Checkpoints as artifacts

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        if not self.writes or not self._log_model:
            return
        if self._log_model == "all" or getattr(checkpoint_callback, "save_top_k", None) == -1:
            self._scan_and_log_checkpoints(checkpoint_callback)
        elif checkpoint_callback not in self._checkpoint_callbacks:
            self._checkpoint_callbacks.append(checkpoint_callback)

    def _upload_kept_checkpoints(self) -> None:
        while self._checkpoint_callbacks:
            self._scan_and_log_checkpoints(self._checkpoint_callbacks.pop(0))

    def _scan_and_log_checkpoints(self, checkpoint_callback: Any) -> None:
        """Subclasses that were written for Lightning override this under this name."""
        if self._checkpoint_io is not None:
            try:
                self._checkpoint_io.teardown()  # It may still be writing the file in a thread.
            except Exception as error:  # Any other class would be taken for a failure of the logger, and survived.
                raise CheckpointError(str(error)) from error
        for file in new_checkpoints(checkpoint_callback, self._uploaded):
            self._upload(file)
