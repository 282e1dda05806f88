"""Opening, without running code, a checkpoint whose hyperparameters were pickled as they are.

torch's safe reader is given a harmless stand-in for each class and function that the file names. The hyperparameters
are then replaced by the plain copy that is stored beside them.
"""

import sys
from collections import OrderedDict
from typing import IO, Any

import torch

_MARK = "__torchere_stand_in__"


class _StandIn:
    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


class _DictStandIn:
    """The safe reader puts items only into the dicts that it knows."""

    def __new__(cls, *args: Any) -> Any:
        vars(made := OrderedDict[Any, Any]())[_MARK] = True
        return made


def load_without_objects(file: IO[bytes]) -> dict[str, Any] | None:
    """None if the checkpoint has objects elsewhere too, or ones that the safe reader cannot even pass over."""
    try:
        file.seek(0)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        file.seek(0)
        with torch.serialization.safe_globals([(_stand_in_for(name), name) for name in names]):
            checkpoint: dict[str, Any] = torch.load(file, "cpu", weights_only=True)
        for prefix in ("", "datamodule_"):
            if f"{prefix}hparams_plain" in checkpoint:
                checkpoint[f"{prefix}hyper_parameters"] = checkpoint.pop(f"{prefix}hparams_plain")
    except Exception:
        return None
    return None if _has_stand_in(checkpoint) else checkpoint


def _stand_in_for(name: str) -> type:
    """It imports nothing, since the name comes from the file."""
    module, _, attribute = name.rpartition(".")
    named = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
    return _DictStandIn if isinstance(named, type) and issubclass(named, dict) else _StandIn


def _has_stand_in(value: Any) -> bool:
    if value is _StandIn or value is _DictStandIn or isinstance(value, _StandIn):
        return True
    if isinstance(value, (list, tuple, set)):
        return any(map(_has_stand_in, value))
    attributes = getattr(value, "__dict__", {}) if not isinstance(value, type) else {}
    items = value.items() if isinstance(value, dict) else ()
    return _MARK in attributes or any(map(_has_stand_in, (*items, *attributes.values())))
