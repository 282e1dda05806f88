"""Functions that other projects' loggers for Lightning import from it."""

import os
from collections.abc import Mapping
from typing import Any

from torchere.hyperparameters import name_of
from torchere.loggers.values import flattened, readable


def add_prefix(metrics: Mapping[str, Any], prefix: str, separator: str) -> Mapping[str, Any]:
    return {f"{prefix}{separator}{name}": value for name, value in metrics.items()} if prefix else metrics


def name_callables(params: Mapping[str, Any]) -> dict[str, Any]:
    """Lightning calls each to see what it returns. Here none is called, since that may do anything."""
    return {name: name_of(value) if callable(value) else value for name, value in params.items()}


def flatten_dict(params: Mapping[Any, Any], delimiter: str = "/", parent_key: str = "") -> dict[str, Any]:
    pairs = flattened({parent_key: params} if parent_key else params)
    return {path.replace("/", delimiter): value for path, value in pairs}


def as_scalars(params: Mapping[str, Any]) -> dict[str, Any]:
    """Numbers and text."""
    plain: dict[str, Any] = readable(params)
    return {name: value if isinstance(value, (int, float)) else str(value) for name, value in plain.items()}


def scan_checkpoints(checkpoint_callback: Any, logged_model_time: Mapping[str, float]) -> list[tuple[Any, ...]]:
    """The time, path, score and kind of each file that was written since it was last logged, oldest first."""
    state = vars(checkpoint_callback)
    kinds = {
        "latest": {state.get("last_model_path"): state.get("current_score")},
        "best": {state.get("best_model_path"): state.get("best_model_score")},
        "best_k": state.get("best_k_models", {}),
    }
    files = {path: (score, kind) for kind, scores in kinds.items() for path, score in scores.items() if path}
    found = [(os.path.getmtime(path), path, *about) for path, about in files.items() if os.path.isfile(path)]
    return sorted(entry for entry in found if entry[0] > logged_model_time.get(entry[1], -1))
