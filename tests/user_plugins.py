"""One plugin of each kind, written as a user would write them: with public names only."""

import torch

import torchere as pl


class RoundedInputs(pl.PrecisionPlugin):
    """bfloat16 autocast, from the base class alone."""

    precision = "my-bf16"
    dtype = torch.bfloat16

    def assign_device(self, device):
        self.device_type = device.type

    def forward_context(self):
        return torch.autocast(self.device_type, torch.bfloat16)


class AllReduce(pl.strategies.DistributedStrategy):
    """Data parallelism without DDP: one all-reduce for each gradient, after backward."""

    strategy_name = "all_reduce"

    def synchronize(self, loss, backward, votes):
        if loss is not None:
            backward(loss)
        parameters = list(self.module.parameters())
        users = self.agree([parameter.grad is not None for parameter in parameters])
        for parameter, is_used in zip(parameters, users, strict=True):
            if is_used:
                parameter.grad = self.reduce(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
        return self.agree(votes)


class Counting(pl.strategies.SingleDeviceStrategy):
    """Counts the optimizer's steps."""

    def __init__(self, start=0):
        super().__init__()
        self.steps = start

    def optimizer_step(self, optimizer, closure=None, **kwargs):
        self.steps += 1
        return super().optimizer_step(optimizer, closure, **kwargs)


class BrainFloatHost(pl.accelerators.CPUAccelerator):
    """A host on which 16 means bfloat16."""

    def precision_alias(self, name):
        return {"16": "bf16-mixed"}.get(name, name)
