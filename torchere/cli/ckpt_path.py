"""Taking the model's arguments from the checkpoint that ``--ckpt_path`` names."""

import dataclasses
import inspect
from pkgutil import resolve_name
from typing import Any

from torchere.cli import untrusted
from torchere.cli.hyperparameters import flattened, parsed, takes_any_keyword
from torchere.cli.signatures import argument_names
from torchere.errors import CheckpointError, warn
from torchere.internals.lightning_cli import CLASS_PATH, INSTANTIATOR
from torchere.plain_values import from_plain
from torchere.plugins.io import TorchCheckpointIO, mapped
from torchere.plugins.io.base import Location
from torchere.rank_zero import rank_zero_only


def stored_arguments(path: Location, weights_only: bool | None) -> dict[str, Any]:
    """Nothing if there is no such file, as for ``"last"``, or if it needs another reader. The Trainer sees to those."""
    try:
        checkpoint = mapped.load_lazily(lambda: TorchCheckpointIO().load_checkpoint(path, weights_only))
    except (FileNotFoundError, CheckpointError):
        return {}
    if not isinstance(checkpoint, dict) or checkpoint.get("hparams_name") not in (None, "kwargs"):
        return {}  # They are the items of one argument.
    stored = checkpoint.get("hparams_plain", checkpoint.get("hyper_parameters")) or {}
    return {name: _as_in_config(from_plain(value)) for name, value in stored.items() if name != INSTANTIATOR}


def _as_in_config(value: Any) -> Any:
    """A model that was built without the CLI has saved its dataclasses as they are."""
    return dataclasses.asdict(value) if dataclasses.is_dataclass(type(value)) else value


def changes_to_model(stored: dict[str, Any], section: dict[str, Any], base: type) -> dict[str, Any]:
    """What to merge into ``section``, the ``model`` of a config, to make it the checkpoint's model."""
    current, cls = flattened(section), base
    if is_subclass_mode := CLASS_PATH in current:
        class_path = stored.get(CLASS_PATH, current[CLASS_PATH])
        is_same_class = class_path == current[CLASS_PATH]
        cls = resolve_name(class_path) if is_same_class else untrusted.imported_subclass(class_path, (base,))
        if not isinstance(cls, type):  # A function, whose arguments need not be the model's.
            return {}
    takes_more = is_subclass_mode and takes_any_keyword(cls)
    names = (name for name in stored if name != CLASS_PATH and (takes_more or name in argument_names(cls)))
    changes = {name: stored[name] for name in names if name not in current or _differ(stored[name], current[name])}
    parsed(cls, changes, is_trusted=False)
    _warn_of_overridden(cls, changes, current)
    return {"class_path": class_path, "dict_kwargs": changes} if is_subclass_mode else changes


def _differ(first: Any, second: Any) -> bool:
    return (first == second) is not True  # Arrays compare by element.


def _warn_of_overridden(cls: type, changes: dict[str, Any], current: dict[str, Any]) -> None:
    """A number or a string that is not the constructor's default was chosen by the user."""
    constructors = (vars(base)["__init__"] for base in reversed(cls.__mro__) if "__init__" in vars(base))
    defaults = {
        name: each.default for init in constructors for name, each in inspect.signature(init).parameters.items()
    }
    chosen = [
        f"{name}={changes[name]!r} in place of {value!r}"
        for name, value in current.items()
        if isinstance(value, (int, float, str))
        and isinstance(changes.get(name), (int, float, str))
        and (defaults.get(name) is inspect.Parameter.empty or isinstance(defaults.get(name), int | float | str | None))
        and _differ(value, defaults.get(name))
    ]
    if chosen and rank_zero_only.rank == 0:
        warn(
            f"The model gets the hyperparameters of --ckpt_path: {', '.join(chosen)}. To let a config change one, "
            "leave it out with save_hyperparameters(ignore=...)."
        )
