"""The check of fsdp under a mixed precision: matrices are gathered in half, and all else is as under autocast alone."""

from functools import partial

import pytest
import torch
from torch import nn

from reference import Net, assert_same_weights, fp16, loader, trainer, whole
from user_plugins import RoundedInputs


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.batch_norm = nn.Linear(4, 4), nn.LayerNorm(4), nn.BatchNorm1d(4).eval()
        self.decay, self.seen = nn.Parameter(torch.full((1, 4), 0.999)), set()  # In bfloat16 that is 1.

    def forward(self, inputs):
        self.seen.add((inputs.dtype, self.linear.weight.dtype, self.norm.weight.dtype))
        normalised = nn.functional.layer_norm(inputs, (4,), self.norm.weight, self.norm.bias)  # Not through self.norm.
        return inputs * self.decay**20 + self.batch_norm(self.linear(normalised))


class Blocks(Net):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.places = nn.Sequential(nn.Embedding(1, 4))
        constrained = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)).eval()
        self.net = nn.Sequential(Block(), Block().requires_grad_(False), constrained, nn.Linear(4, 2))

    def forward(self, batch):
        return self.net(batch[0] + self.places(torch.zeros(1, dtype=torch.long, device=batch[0].device)))

    def on_train_epoch_start(self):
        self.net[1].requires_grad_(self.current_epoch > 0)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        with torch.inference_mode() if batch_idx % 2 else torch.no_grad():
            self.sample = self([torch.ones(1, 4, device=self.device)])  # With no autocast.

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.002)


def check_mixed_precision(device, strategy, precision, world):
    def make(**arguments):
        plugins = {"16-mixed": partial(fp16, device=device), "user": RoundedInputs}
        return trainer(accelerator=device, precision=plugins.get(precision, lambda: precision)(), **arguments)

    half, full = torch.float16 if precision == "16-mixed" else torch.bfloat16, torch.float32
    make(strategy="ddp", devices=world, max_epochs=2).fit(expected := Blocks(), loader(4, 24))
    make(strategy=strategy, devices=world, max_epochs=2).fit(model := Blocks(), loader(4, 24), loader(4, 24))
    assert model.net[0].seen == model.net[1].seen == {(full, half, full), (full, full, full)}
    assert_same_weights(model, expected, 1e-5)
    torch.testing.assert_close(model.sample, expected.sample)

    # Another run has its own precision.
    (plain := Blocks()).load_state_dict(whole(model.state_dict()))
    (result,) = trainer(accelerator=device, strategy=strategy, devices=world).test(model, loader(), verbose=False)
    assert [pytest.approx(result)] == trainer(devices=1).test(plain, loader(), verbose=False)
