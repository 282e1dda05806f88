"""The module that DistributedDataParallel wraps in place of the user's."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchere.distributed.autograd_graph import leaves_of
from torchere.internals.ddp import ignored_names, set_ignored_names

_MAX_VOTES = 4


class LossWrapper(nn.Module):
    """Owns the user's module, so that DDP averages its gradients, but passes only a loss through.

    It adds one small parameter whose gradient holds the ``votes`` of ``synchronize``: the loss weight and the stop
    requests. DDP averages them with the other gradients, which saves an all-reduce in every update.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        super().__init__()
        # Sharing the weights' dtype keeps it in their bucket, but half precision would round the votes.
        is_double = any(parameter.dtype is torch.float64 for parameter in module.parameters())
        self.votes = nn.Parameter(
            torch.zeros(_MAX_VOTES, dtype=torch.float64 if is_double else torch.float32, device=device)
        )
        self.module = module
        ignored = ignored_names(module)
        set_ignored_names(self, [f"module.{name}" for name in ignored])
        self.averaged = {
            name: parameter
            for name, parameter in module.named_parameters()
            if parameter.requires_grad and name not in ignored
        }

    def forward(self, loss: Tensor) -> Tensor:
        return loss + self.votes[:0].sum()  # Adds exactly 0 to the votes' gradient, whatever the loss scale.

    def carry(self, votes: Sequence[float]) -> bool:
        """Send ``votes`` with the next gradients, if they fit."""
        if len(votes) <= _MAX_VOTES:
            self.votes.grad = self.votes.new_tensor([*votes, *[0] * (_MAX_VOTES - len(votes))])
        return len(votes) <= _MAX_VOTES

    def sums(self, world_size: int) -> list[float]:
        assert self.votes.grad is not None
        return [mean * world_size for mean in self.votes.grad.tolist()]

    def empty_loss(self, touch_all: bool) -> Tensor:
        """A loss for a rank with nothing to give. With ``touch_all``, every parameter gets a gradient of 0."""
        loss = self.votes.new_zeros(())
        if not touch_all:
            return loss
        sparse = {layer.weight for layer in self.module.modules() if getattr(layer, "sparse", None) is True}
        no_rows = torch.zeros(0, dtype=torch.long, device=loss.device)
        for parameter in self.averaged.values():
            if parameter in sparse:  # DDP expects a sparse gradient here.
                loss = loss + nn.functional.embedding(no_rows, parameter, sparse=True).sum()
            else:
                loss = loss + parameter.reshape(-1)[:0].sum().real
        return loss

    def unreached_by(self, loss: Tensor) -> list[str]:
        """The names of the parameters that ``loss`` does not depend on."""
        reached = set(leaves_of(loss))
        return [name for name, parameter in self.averaged.items() if parameter not in reached]
