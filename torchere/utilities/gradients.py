"""Gradient norms, to log."""

import torch
from torch import Tensor, nn

from torchere.batches.nesting import move_to_device
from torchere.distributed import process_group
from torchere.errors import ConfigurationError
from torchere.module import Module
from torchere.plugins.io.shares import gathered
from torchere.strategies.sharded import GRADIENT_IS_WITH_OWNER


def grad_norm(module: nn.Module, norm_type: float | str, group_separator: str = "/") -> dict[str, Tensor]:
    """The norm of each parameter's gradient and of all together, named as Lightning names them. All ranks call this."""
    if not (order := float(norm_type)) > 0:
        raise ConfigurationError(f'grad_norm(norm_type={norm_type!r}): give a number above 0, or "inf".')
    norms = {f"grad_{order}_norm{group_separator}{name}": norm for name, norm in _norms_of(module, order).items()}
    if any(hasattr(parameter, GRADIENT_IS_WITH_OWNER) for parameter in module.parameters()):
        shares = process_group.gather_objects(move_to_device(norms, torch.device("cpu")), "grad_norm")
        norms = {name: norm for share in shares for name, norm in share.items()}
    return norms | ({f"grad_{order}_norm_total": torch.stack(list(norms.values())).norm(order)} if norms else {})


def _norms_of(module: nn.Module, order: float) -> dict[str, Tensor]:
    """During a run the training type knows where the gradients are."""
    trainer = module._trainer if isinstance(module, Module) else None
    if trainer and trainer.training and trainer.model is module:
        return trainer.strategy.gradient_norms(order)
    return {name: gathered(p.grad.detach().norm(order)) for name, p in module.named_parameters() if p.grad is not None}
