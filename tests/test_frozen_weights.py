"""Checkpoints that leave out frozen weights."""

import pytest
import torch
from torch import nn

import torchere as pl

from reference import Net, assert_same_weights, loader, trainer


class Adapted(Net):
    """Has a frozen base, a frozen teacher that changes, and a layer that is frozen once it has been trained."""

    exclude_frozen_parameters = True

    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)
        self.teacher = nn.Parameter(torch.zeros(2), requires_grad=False)

    def on_train_batch_end(self, *_):
        self.teacher.data.lerp_(self.net[3].bias, 0.1)
        self.net[3].bias.requires_grad_(self.global_step < 2)


def saved(path, model, **arguments):
    (run := trainer(max_epochs=arguments.pop("max_epochs", 1))).fit(model, loader(), **arguments)
    run.save_checkpoint(path)
    return set(torch.load(path)["state_dict"])


def test_only_what_the_module_can_rebuild_is_left_out():
    first, resumed = Adapted(), Adapted()
    assert saved("first.ckpt", first) == {"teacher", "net.3.weight", "net.3.bias"}
    assert_same_weights(Adapted.load_from_checkpoint("first.ckpt"), first)
    saved("unbroken.ckpt", unbroken := Adapted(), max_epochs=2)
    assert len(saved("second.ckpt", resumed, max_epochs=2, ckpt_path="first.ckpt")) == 3
    assert_same_weights(resumed, unbroken)


def test_a_frozen_weight_that_came_from_a_checkpoint_is_kept():
    (other := Adapted()).exclude_frozen_parameters = False
    other.net[0].weight.data.add_(1)
    saved("whole.ckpt", other)
    assert "net.0.weight" in saved("loaded.ckpt", Adapted.load_from_checkpoint("whole.ckpt"))
    assert "net.0.weight" in saved("resumed.ckpt", Adapted(), max_epochs=2, ckpt_path="whole.ckpt")


def test_another_base_is_refused_and_the_same_in_half_precision_is_not():
    saved("first.ckpt", Adapted())
    trainer(precision="bf16-true").validate(Adapted(), loader(), ckpt_path="first.ckpt", verbose=False)
    nn.init.normal_((other := Adapted()).net[0].weight)
    with pytest.raises(pl.CheckpointError, match=r"has other values for net\.0\.weight"):
        trainer().validate(other, loader(), ckpt_path="first.ckpt")
    assert not other.teacher.any()
