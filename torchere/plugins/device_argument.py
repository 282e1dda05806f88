"""Checking a plugin's argument that names a device."""

from typing import Any

import torch

from torchere.argument_checks import reject


def checked_device(owner: object, name: str, value: Any) -> torch.device:
    try:
        return torch.device(value)
    except (RuntimeError, TypeError):
        reject(owner, name, value, 'give a device, such as "cpu" or "cuda:0".')
