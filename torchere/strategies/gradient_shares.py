"""Clipping and checking a gradient of which each rank holds a share."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from torchere.distributed import collectives

_COPIES = "copies"
"""An attribute of a share: how many ranks hold the same one."""


class GradientShares:
    """A ``gradient_holder`` whose parameters are plain tensors: this rank's shares."""

    def __init__(self, device: torch.device) -> None:
        self._spare = torch.zeros(1, dtype=torch.float32, device=device)
        self.param_groups: list[dict[str, Any]] = []

    def hold(self, shares: Iterable[tuple[Tensor, Tensor, int]]) -> Any:
        """For each share: its weights, their gradient, and how many ranks hold it. Returns itself."""
        self._spare.grad = torch.zeros_like(self._spare)  # The loss scaler must have something to look at.
        held = [self._spare]
        for weights, gradient, copies in shares:
            if weights.numel():
                held.append(share := weights.detach())
                share.grad, vars(share)[_COPIES] = gradient, copies
        self.param_groups = [{"params": held}]
        return self


def spread_overflow(gradients: list[Any], device: torch.device) -> None:
    """If any rank has a non-finite gradient, give every rank one. It stays on the device, so the host does not wait."""
    overflows = ~nn.utils.get_total_norm(gradients, float("inf")).isfinite()
    anywhere = collectives.reduce(overflows.int().to(device), "max", None).bool()
    gradients[0].masked_fill_(anywhere.to(gradients[0].device), torch.inf)


def clip_by_norm(shares: Iterable[Tensor], max_norm: float, device: torch.device) -> Tensor:
    """Returns the norm of the whole gradient. All ranks call this."""
    own = [share for share in shares if share.grad is not None]
    by_copies: dict[int, list[Any]] = defaultdict(list)
    for share in own:
        by_copies[vars(share).get(_COPIES, 1)].append(share.grad)
    squares = torch.zeros((), dtype=torch.float64, device=device)
    for copies, gradients in by_copies.items():
        squares += nn.utils.get_total_norm(gradients).to(squares).square() / copies
    total = collectives.reduce(squares, "sum", None).sqrt()
    nn.utils.clip_grads_with_norm_(own, max_norm, total)
    return total.float()
