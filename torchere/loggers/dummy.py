"""A logger and an experiment that take any call, and do nothing."""

from typing import Any

from torchere.loggers.base import Logger


class DummyExperiment:
    """A logger's ``experiment`` on the ranks that do not write. ``experiment.config.update(...)`` works too."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Copying, pickling and NumPy look for these.
            raise AttributeError(name)
        return _DummyMember()

    def __getitem__(self, key: Any) -> "DummyExperiment":
        return self

    def __setitem__(self, key: Any, value: Any) -> None: ...

    def __iter__(self) -> Any:
        return iter(())  # Python would otherwise ask __getitem__ for ever.


class _DummyMember(DummyExperiment):
    def __call__(self, *args: Any, **kwargs: Any) -> None: ...


class DummyLogger(Logger):
    """Stands in for any logger, so it also takes the methods of one class alone, such as ``log_image``."""

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def experiment(self) -> DummyExperiment:
        return DummyExperiment()

    def log_metrics(self, *args: Any, **kwargs: Any) -> None: ...

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None: ...

    def __getattr__(self, name: str) -> Any:
        return getattr(DummyExperiment(), name)

    def __getitem__(self, index: int) -> "DummyLogger":
        return self
