"""Models with unusual parameters, or that change during a fit, and a hand-written loop that trains them."""

import torch
from torch import nn
from torch.nn.functional import mse_loss

from reference import Net, dataset


def linear(inputs, outputs, seed=3):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return nn.Linear(inputs, outputs)


class Changing(Net):
    """``between`` is called before each batch, and ``within`` at the start of its step. Both get the update's index."""

    def between(self, update, optimizer):
        pass

    def within(self, update):
        pass

    def on_train_batch_start(self, batch, batch_idx):
        self.between(self.global_step, self.trainer.optimizers[0])

    def training_step(self, batch, batch_idx):
        self.within(self.global_step)
        return self.loss(batch)


def by_hand(model, rows, samples, epochs=2):
    """An update takes ``rows`` samples, one at a time, so that each may take a path of its own."""
    optimizer, samples = model.configure_optimizers(), list(zip(*dataset(samples).tensors, strict=True))
    for update, start in enumerate(list(range(0, len(samples), rows)) * epochs):
        model.between(update, optimizer)
        optimizer.zero_grad()
        model.within(update)
        batch = samples[start : start + rows]
        torch.stack([model.loss((x[None], y[None])) for x, y in batch]).mean().backward()
        optimizer.step()
    return model


class Frozen(Changing):
    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)


class Unused(Changing):
    def __init__(self):
        super().__init__()
        self.spare = linear(2, 2)


class Routed(Changing):
    """Each sample takes one of two heads of the same shape."""

    def __init__(self):
        super().__init__()
        self.left, self.right = linear(2, 2), linear(2, 2, seed=4)

    def forward(self, batch):
        return (self.left if batch[0][0, 0] > 0 else self.right)(super().forward(batch))


class Tied(Changing):
    def __init__(self):
        super().__init__()
        self.more = nn.Sequential(linear(2, 2), nn.Tanh(), linear(2, 2, seed=4))
        self.more[2].weight = self.more[0].weight

    def forward(self, batch):
        return self.more(super().forward(batch))


class Sparse(Changing):
    """Some samples do not use the table."""

    def __init__(self):
        super().__init__(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1))
        self.table = nn.Embedding.from_pretrained(torch.ones(5, 2), freeze=False, sparse=True)

    def forward(self, batch):
        rows = (batch[0][:, 1].abs() * 3).long().clamp(max=4)
        return super().forward(batch) + (self.table(rows) if batch[0][0, 0] > 0 else 0)


class TiedSparse(Changing):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, 8, sparse=True)
        self.table.weight = self.net[3].weight

    def forward(self, batch):
        return super().forward(batch) + self.table((batch[0][:, 0] > 0).long())[:, :2]


class Lazy(Changing):
    def __init__(self):
        super().__init__()
        self.net[0] = nn.LazyLinear(8)


class FreezesAndThaws(Changing):
    def between(self, update, optimizer):
        self.net[0].requires_grad_(update not in (1, 2))


class FreezesInItsLastStep(Changing):
    """Where the round is uneven, an idle rank does not see it happen."""

    def within(self, update):
        if update >= 2:
            self.net[0].requires_grad_(False)


class ThawsInItsLastStep(Frozen):
    def within(self, update):
        if update >= 2:
            self.net[0].requires_grad_(True)


class NewHead(Changing):
    def between(self, update, optimizer):
        if update == 1 and len(optimizer.param_groups) == 1:
            self.net[3] = linear(8, 2, seed=5 + self.global_rank).to(self.device)
            optimizer.add_param_group({"params": self.net[3].parameters(), "lr": 0.05})


class NewParameter(Changing):
    def __init__(self):
        super().__init__()
        self.register_parameter("scale", None)

    def between(self, update, optimizer):
        if update == 2 and self.scale is None:
            self.scale = nn.Parameter(torch.ones(2, device=self.device))
            optimizer.add_param_group({"params": [self.scale]})

    def forward(self, batch):
        return super().forward(batch) * (1 if self.scale is None else self.scale)


class NewTeacher(Changing):
    """Its parameters are trainable, but get no gradient."""

    def between(self, update, optimizer):
        if update == 1 and not hasattr(self, "teacher"):
            self.teacher = linear(4, 2).to(self.device)

    def loss(self, batch):
        with torch.no_grad():
            shift = self.teacher(batch[0]) if hasattr(self, "teacher") else 0
        return mse_loss(self(batch), batch[1] + shift)


class AssignsData(Changing):
    def between(self, update, optimizer):
        self.net[0].weight.data = self.net[0].weight.data.clamp(-0.3, 0.3)


class Caching(Changing):
    """Its first step leaves a tensor on the device, in a plain attribute."""

    shift = None

    def forward(self, batch):
        if self.shift is None:
            self.shift = torch.ones(2, device=batch[0].device)
        return super().forward(batch) + self.shift


class OwnMethods(Changing):
    def zero_grad(self):
        super().zero_grad()

    def train(self, mode=True):
        super().train(mode)
        self.net[2].eval()

    def to(self, *args, **kwargs):
        self.moved = True
        return super().to(*args, **kwargs)

    def state_dict(self):
        return {name: value for name, value in super().state_dict().items() if name != "net.0.bias"}
