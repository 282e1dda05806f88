import pytest
import torch
from torch import nn

from torchere.callbacks.peak_flops import peak_of
from torchere.errors import ConfigurationError
from torchere.utilities.throughput import Throughput, measure_flops


@pytest.mark.parametrize("world_size", [1, 4])
def test_lightnings_rates(world_size):
    classes = Throughput, pytest.importorskip("lightning.fabric.utilities").Throughput
    ours, theirs = (cls(available_flops=50, world_size=world_size, window_size=3, separator="|") for cls in classes)
    for count in range(1, 6):
        for each in (ours, theirs):
            each.update(time=count**1.5, batches=count, samples=3 * count, lengths=7 * count**2, flops=10 + count)
        assert ours.compute() == pytest.approx(theirs.compute())
    ours.reset()
    assert ours.compute() == {}


def test_totals_that_fall_are_refused():
    throughput = Throughput()
    throughput.update(time=1, batches=1, samples=8)
    with pytest.raises(ConfigurationError, match="total so far, which was 8"):
        throughput.update(time=2, batches=2, samples=4)


def test_flops_are_measured_without_touching_gradients():
    model, inputs = nn.Linear(4, 2), torch.ones(3, 4)
    assert measure_flops(model, lambda: model(inputs)) == 2 * 3 * 4 * 2
    assert measure_flops(model, lambda: model(inputs), torch.sum) == 2 * 2 * 3 * 4 * 2
    assert model.weight.grad is None


def test_a_card_is_not_taken_for_one_with_a_like_name():
    cards = "NVIDIA H100 80GB HBM3", "NVIDIA L4", "NVIDIA L40", "NVIDIA L40S", "NVIDIA A100-SXM4-40GB MIG 1g.5gb"
    assert [peak_of(card, torch.bfloat16) for card in cards] == [989.4e12, 121e12, 181e12, None, None]
