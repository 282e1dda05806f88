"""Where a tensor keeps its gradient hooks. The public way to remove one needs the handle that its owner got."""

from typing import Any

from torch import Tensor


def gradient_hooks(tensor: Tensor) -> list[dict[int, Any]]:
    """Those of ``register_hook`` and of ``register_post_accumulate_grad_hook``, each under a key of its own."""
    return [hooks for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if hooks]
