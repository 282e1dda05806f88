"""Logging a run's hyperparameters, and warning of those that do not belong in a checkpoint."""

from collections.abc import Sequence

from torchere import changed_arguments
from torchere.configs import to_builtin
from torchere.errors import warn
from torchere.hyperparameters import HyperparametersMixin, never_stored, storable
from torchere.internals.lightning_cli import CLASS_PATH
from torchere.large_values import LARGE, size_of
from torchere.loggers import Logger
from torchere.loggers.writing import surviving_failure

_MB = 2**20


def log_hyperparameters(owners: Sequence[HyperparametersMixin], loggers: Sequence[Logger]) -> None:
    logged = {name: value for owner in owners if owner._log_hyperparams for name, value in owner.hparams.items()}
    logged.pop(CLASS_PATH, None)
    for name in _in_conflict([owner for owner in owners if owner._log_hyperparams]) if loggers else ():
        warn(f"The module and the data module differ in {name!r}, and only the module's value is logged. Rename one.")
    for logger in loggers if logged else ():
        params = to_builtin(logged)
        with surviving_failure(logger, "log the hyperparameters"):
            logger.log_hyperparams(params)


def _in_conflict(owners: Sequence[HyperparametersMixin]) -> list[str]:
    if len(owners) < 2:
        return []
    first, second = ({name: repr(value) for name, value in owner.hparams.items()} for owner in owners)
    return [name for name in first if second.get(name, first[name]) != first[name] and name != CLASS_PATH]


def warn_of_left_out(owners: Sequence[HyperparametersMixin]) -> None:
    for owner in owners:
        changed_arguments.warn_if_changed_for_another(owner)
        if left_out := never_stored(owner):
            warn(
                f"Checkpoints will leave out these hyperparameters of {type(owner).__name__}, which are not plain "
                f"data: {', '.join(left_out)}. Pass them to load_from_checkpoint. To silence this, call "
                f"save_hyperparameters(ignore={left_out})."
            )


def warn_of_large(owners: Sequence[HyperparametersMixin]) -> None:
    """``save_hyperparameters()`` keeps every argument, and so may put the training data into each checkpoint."""
    total, fixes = 0, []
    for owner in owners:
        sizes = {name: size_of(value) for name, value in storable(owner.hparams)[0].items()}
        total += sum(sizes.values())
        if large := [name for name, size in sizes.items() if size >= LARGE]:
            fixes.append(f"save_hyperparameters(ignore={large}) in {type(owner).__name__}")
    if fixes and total >= _MB:
        warn(
            f"Every checkpoint will hold {total / _MB:.1f} MB of hyperparameters, which may be your data. To leave "
            f"the large ones out, call {' and '.join(fixes)}, and pass them to load_from_checkpoint by keyword."
        )
