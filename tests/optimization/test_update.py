"""``Update`` in a hand-written loop, with no Trainer, against plain PyTorch."""

import itertools

import pytest
import torch
from torch.nn.functional import mse_loss

import torchere as pl
from torchere.optimization import Update, UpdateHooks

from reference import assert_same_weights, fp16, loader, network, plain_loop, sgd


def train(batches, accumulate=1, clip=None, precision=None, hooks=None):
    accelerator, net = pl.accelerators.CPUAccelerator(), network()
    precision = precision or pl.PrecisionPlugin()
    accelerator.compose(pl.strategies.SingleDeviceStrategy(), precision, [torch.device("cpu")], None)
    (optimizer,) = accelerator.setup(net, lambda: [sgd(net.parameters())])
    update, remaining = Update(accelerator, hooks), iter(batches)
    while of_update := list(itertools.islice(remaining, accumulate)):
        update.zero_grad(optimizer)
        update.weights.begin(accumulate)
        for number, (inputs, targets) in enumerate(of_update, 1):
            with precision.forward_context():
                loss = mse_loss(net(inputs), targets)
            update.add(optimizer, loss, weight=len(inputs), is_last=number == len(of_update))
        update.finish_gradients(optimizer)
        if clip:
            update.clip(optimizer, clip)
        update.step(optimizer)
        update.end()
    accelerator.teardown([optimizer])
    return net


@pytest.mark.parametrize("clip", [None, 0.3])
def test_it_gives_a_plain_loops_bits(clip):
    assert_same_weights(train(loader(), clip=clip), plain_loop(loader(), clip=clip))
    assert_same_weights(
        train(loader(), clip=clip, precision=fp16()), plain_loop(loader(), clip=clip, precision="16-mixed")
    )


def test_accumulated_batches_of_any_size_make_one_large_batch():
    """23 samples: the second update has only batches of 5 and 3."""
    assert_same_weights(train(loader(5), accumulate=3, clip=0.3), plain_loop(loader(15), clip=0.3), 1e-6)
    inputs, targets = next(iter(loader(23)))
    growing = list(zip(inputs.split([2, 0, 7, 14]), targets.split([2, 0, 7, 14]), strict=True))  # One loss is NaN.
    assert_same_weights(train(growing, accumulate=4), plain_loop(loader(23)), 1e-6)


def test_hooks_come_in_order():
    calls = []
    hooks = UpdateHooks(
        before_backward=lambda loss: calls.append("before"),
        after_backward=lambda: calls.append("after"),
        before_step=lambda optimizer: calls.append("step"),
    )
    train(loader(12), accumulate=2, hooks=hooks)
    assert calls == ["before", "after", "before", "after", "step"]
