"""Training types that are inexact by design, and say so."""

import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

import torchere as pl

NOT_THE_PLAIN_LOOP = ("weights", "accumulation", "clipping")


class HalfGradients(pl.strategies.DDPStrategy):
    """Sends gradients as float16."""

    promises_not_made = NOT_THE_PLAIN_LOOP

    def __init__(self):
        super().__init__(ddp_comm_hook=fp16_compress_hook)


class SignsOnly(pl.strategies.SingleDeviceStrategy):
    """signSGD: only each gradient's sign counts, whatever the learning rate was chosen for."""

    promises_not_made = NOT_THE_PLAIN_LOOP

    def optimizer_step(self, optimizer, closure=None, **kwargs):
        for gradient in self.named_gradients().values():
            gradient.sign_()
        return super().optimizer_step(optimizer, closure, **kwargs)


class LocalSGD(pl.strategies.DistributedStrategy):
    """Each rank steps on its own gradients, and the weights are averaged after every second step."""

    promises_not_made = (*NOT_THE_PLAIN_LOOP, "replicas")

    def connect(self, module):
        super().connect(module)
        self.optimizers, self.steps = [], 0

    def wrap(self, optimizers):
        self.optimizers = optimizers
        return optimizers

    def copy_module_state(self, src=0, parameters=True):
        super().copy_module_state(src, parameters=parameters and not self.optimizers)  # The weights only at set-up.

    def synchronize(self, loss, backward, votes):
        if loss is not None:
            backward(loss)
        return self.agree(votes)

    def agree_on_overflow(self, parameters):
        parameters = [parameter for parameter in parameters if parameter.requires_grad]
        is_finite = all(parameter.grad is None or parameter.grad.isfinite().all() for parameter in parameters)
        if not self.reduce_boolean_decision(is_finite):
            parameters[0].grad = torch.full_like(parameters[0], torch.inf)
        elif all(parameter.grad is None for parameter in parameters):  # The scaler skips a step without gradients.
            parameters[0].grad = torch.zeros_like(parameters[0])

    def optimizer_step(self, optimizer, closure=None, **kwargs):
        result = super().optimizer_step(optimizer, closure, **kwargs)
        self.steps += 1
        if self.steps % 2 == 0:
            weights = [parameter.detach() for parameter in self.module.parameters()]
            for weight, mean in zip(weights, self.reduce(weights), strict=True):
                weight.copy_(mean)
        return result

    def state_dict(self):
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        return {"steps": self.steps, "weights": self.module.state_dict(), "optimizers": optimizers}

    def load_state_dict(self, state_dict):
        self.steps = state_dict["steps"]
        self.module.load_state_dict(state_dict["weights"])
        for optimizer, state in zip(self.optimizers, state_dict["optimizers"], strict=True):
            optimizer.load_state_dict(state)
