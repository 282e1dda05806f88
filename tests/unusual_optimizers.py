"""Small optimizers of the kinds that users write."""

import torch
from torch.optim import SGD, Optimizer


class Lion(Optimizer):
    """Works element by element."""

    def __init__(self, parameters, lr=0.01):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            for weight in weights:
                moment = self.state[weight].setdefault("moment", torch.zeros_like(weight))
                self.move(weight, group["lr"] * moment.lerp_(weight.grad, 0.1).tanh(), weights)

    def move(self, weight, update, weights):
        weight.sub_(update)


class Reassigning(Lion):
    def move(self, weight, update, weights):
        weight.data = weight.data - update


class Noisy(Lion):
    def move(self, weight, update, weights):
        weight.sub_(update + 0.01 * torch.randn_like(weight))


class LayerNormalized(Lion):
    """Needs each parameter whole."""

    def move(self, weight, update, weights):
        weight.sub_(update / (1 + weight.grad.abs().sum().item()))


class GloballyNormalized(Lion):
    def move(self, weight, update, weights):
        weight.sub_(update / sum(other.grad.abs().sum().item() for other in weights))


class Clipping(SGD):
    """Its statistic counts only for large gradients."""

    def step(self, closure=None):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 50.0)
        return super().step()


class WithModes(Lion):
    def train(self):
        pass

    eval = train


class Lookahead(Optimizer):
    def __init__(self, parameters):
        self.inner, self.steps = SGD(parameters, 0.1, momentum=0.9), 0
        super().__init__(self.inner.param_groups, self.inner.defaults)

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step()
        self.steps += 1
        for weight in self.param_groups[0]["params"]:
            slow = self.inner.state[weight].setdefault("slow", weight.clone())
            if self.steps % 2 == 0:
                weight.copy_(slow.lerp_(weight, 0.5))

    def state_dict(self):
        return self.inner.state_dict() | {"steps": self.steps}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups, self.steps = self.inner.param_groups, state["steps"]


class KeyedById(Lion):
    def state_dict(self):
        return super().state_dict() | {"extra": {id(weight): 1 for weight in self.state}}


class TwoPasses(SGD):
    """Sharpness-aware minimisation, through a closure."""

    @torch.no_grad()
    def step(self, closure):
        weights = self.param_groups[0]["params"]
        with torch.enable_grad():
            loss = closure()
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in weights])
        shifts = [0.05 * weight.grad / norm for weight in weights]
        for weight, shift in zip(weights, shifts, strict=True):
            weight.add_(shift)
        self.zero_grad()
        with torch.enable_grad():
            closure()
        for weight, shift in zip(weights, shifts, strict=True):
            weight.sub_(shift)
        super().step()
        return loss
