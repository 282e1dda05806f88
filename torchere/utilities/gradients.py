"""Gradient norms, to log."""

import torch
from torch import Tensor, nn


def grad_norm(module: nn.Module, norm_type: float | str, group_separator: str = "/") -> dict[str, Tensor]:
    """The norm of each parameter's gradient and of all together, named as Lightning names them."""
    order = float(norm_type)
    gradients = {name: p.grad.detach() for name, p in module.named_parameters() if p.grad is not None}
    norms = {f"grad_{order}_norm{group_separator}{name}": grad.norm(order) for name, grad in gradients.items()}
    return norms | ({f"grad_{order}_norm_total": torch.stack(list(norms.values())).norm(order)} if norms else {})
