"""The module that DistributedDataParallel wraps in place of the user's."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from torchere.distributed.autograd_graph import leaves_of
from torchere.internals.ddp import set_ignored_names

_MAX_VOTES = 6


class LossWrapper(nn.Module):
    """Owns the user's module, so that DDP averages its gradients, but passes only a loss through.

    It adds one small parameter whose gradient holds the ``votes`` of ``synchronize``: the loss weight and the stop
    requests. DDP averages them with the other gradients, which saves an all-reduce in every update.
    """

    def __init__(
        self, module: nn.Module, device: torch.device, averaged: dict[str, nn.Parameter], order: Sequence[str] = ()
    ) -> None:
        """DDP meets the parameters that ``order`` names first, and in that order."""
        super().__init__()
        self.in_order = nn.ParameterList(averaged[name] for name in order if name in averaged)
        # Sharing the weights' dtype keeps it in their bucket, but half precision would round the votes.
        is_double = any(parameter.dtype is torch.float64 for parameter in module.parameters())
        self.votes = nn.Parameter(
            torch.zeros(_MAX_VOTES, dtype=torch.float64 if is_double else torch.float32, device=device)
        )
        self._zero: Tensor | None = None
        self.module = module
        self.averaged = averaged
        own = set(averaged.values())
        others = [name for name, parameter in module.named_parameters(remove_duplicate=False) if parameter not in own]
        # DDP would also overwrite buffers between our forward and backward passes, which still need them.
        others += [name for name, _ in module.named_buffers(remove_duplicate=False)]
        set_ignored_names(self, [f"module.{name}" for name in others])

    def forward(self, loss: Tensor) -> Tensor:
        if self._zero is None:  # Its graph saves no tensor, so every backward pass can use it.
            self._zero = self.votes[:0].sum()
        return loss + self._zero  # Adds exactly 0 to the votes' gradient, whatever the loss scale.

    def carry(self, votes: Sequence[float]) -> bool:
        """Send ``votes`` with the next gradients, if they fit."""
        if len(votes) > _MAX_VOTES:
            return False
        parameter = self.votes
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        parameter.grad.numpy()[:] = (*votes, *[0] * (_MAX_VOTES - len(votes)))  # Straight into DDP's bucket.
        return True

    def sums(self, world_size: int) -> list[float]:
        means = self.votes.grad
        assert means is not None
        return [mean * world_size for mean in means.tolist()]

    def touching(self, loss: Tensor | None, parameters: Iterable[Tensor]) -> Tensor:
        """The loss, or 0 for a rank that has none. Each of ``parameters`` gets a gradient from it, if only of 0."""
        loss = self.votes.new_zeros(()) if loss is None else loss
        for parameter in parameters:
            loss = loss + parameter.reshape(-1)[:0].sum().real
        return loss

    def unreached_by(self, loss: Tensor) -> list[str]:
        """The names of the parameters that ``loss`` does not depend on."""
        reached = set(leaves_of(loss))
        return [name for name, parameter in self.averaged.items() if parameter not in reached]
