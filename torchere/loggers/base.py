"""What a logger does."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

if TYPE_CHECKING:
    from torchere.data.ranks import Ranks


class Logger(ABC):
    """Receives metrics and hyperparameters. The Trainer passes them on rank 0 alone."""

    save_dir: str | None = None
    """Without a ``log_dir``, checkpoints go to ``save_dir/name/version``. None stands for ``default_root_dir``."""
    group_separator = "/"
    """What joins the parts of a metric's name."""
    _opened_as: tuple[Any, ...] | None = None
    """The ``_place`` of the latest run, on rank 0."""
    _reported_failures: tuple[str, ...] = ()
    """Those that this run has warned of."""

    @property
    def name(self) -> str | None:
        return None

    @property
    def version(self) -> int | str | None:
        return None

    @property
    def root_dir(self) -> str | None:
        """The folder of all runs of this name, if the logger has one."""
        return None

    @property
    def log_dir(self) -> str | None:
        """This run's folder, if the logger has one. Checkpoints go there too."""
        return None

    def expect_state(self) -> None:
        """Called on all ranks before ``open``, if ``fit`` has a ``ckpt_path``: ``load_state_dict`` may follow.

        Until then ``version`` may be None. The default folder for checkpoints is chosen again as training starts.
        """

    def open(self, ranks: Ranks) -> None:
        """Called on all ranks as a run starts: the moment to agree on a version."""
        if ranks.is_global_zero:
            getattr(self, "experiment", None)  # An experiment tracker starts its run, and gets its version, on this.
            self._opened_as = self._place()

    def _place(self) -> tuple[Any, ...]:
        """What tells one run's logs from another's."""
        return self.save_dir, self.name, self.version

    @abstractmethod
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None: ...

    def log_hyperparams(self, params: Mapping[str, Any]) -> None: ...

    def log_graph(self, model: nn.Module, input_array: Any = None) -> None:
        """Called as a run starts."""

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        """Plain data that lets a resumed fit go on with the same logs. Called on rank 0 for each checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called on every rank when a fit resumes, after ``open`` and before the hyperparameters are logged."""

    def save(self) -> None:
        """Write what is buffered. Called after each ``log_metrics``, and with each checkpoint."""

    def finalize(self, status: str) -> None:
        """Called as a run ends, with ``"success"``, ``"interrupted"`` or ``"failed"``."""
        self.save()
