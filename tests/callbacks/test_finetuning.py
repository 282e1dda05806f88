import pytest
import torch
from staged import assert_lightnings_weights, assert_resumes_exactly, assert_starts_afresh, fit, staged
from torch import nn

from torchere.callbacks import BackboneFinetuning, BaseFinetuning
from torchere.errors import ConfigurationError

from reference import Net, loader, sgd


def layer_by_layer(base):
    class LayerByLayer(base):
        def freeze_before_training(self, pl_module):
            self.freeze(pl_module.backbone, train_bn=False)

        def finetune_function(self, pl_module, epoch, optimizer):
            if epoch in (1, 2):
                self.unfreeze_and_add_param_group(pl_module.backbone[2 - epoch], optimizer)

    return LayerByLayer()


@pytest.mark.lightning_trainer
@pytest.mark.parametrize(
    ("make", "batch_norm"),
    [
        (lambda callbacks: callbacks.BackboneFinetuning(1), False),
        (lambda callbacks: callbacks.BackboneFinetuning(0, lambda epoch: epoch, backbone_initial_lr=0.02), False),
        (lambda callbacks: layer_by_layer(callbacks.BaseFinetuning), True),
    ],
)
def test_lightnings_weights(make, batch_norm):
    assert_lightnings_weights(make, batch_norm)


def test_the_backbone_resumes_exactly():
    assert_resumes_exactly(lambda: [BackboneFinetuning(1)], stops=[4], max_epochs=3)


def test_thawed_batch_norm_resumes_exactly():
    assert_resumes_exactly(lambda: [layer_by_layer(BaseFinetuning)], lambda: staged(batch_norm=True), every=2)


def test_another_model_starts_afresh():
    assert_starts_afresh(BackboneFinetuning(2))


def test_a_parameter_that_equals_one_in_the_optimizer_is_added():
    first, second = nn.LayerNorm(2), nn.LayerNorm(2)
    BaseFinetuning.unfreeze_and_add_param_group(
        (layer for layer in [second, second]), optimizer := sgd(first.parameters())
    )
    assert [*map(id, optimizer.param_groups[1]["params"])] == [*map(id, second.parameters())]


def test_an_optimizer_that_holds_everything_keeps_its_rate():
    with pytest.warns(UserWarning, match="already holds 2"):
        run = fit(BackboneFinetuning(1), staged(trained=nn.Module.parameters))
    assert [group["lr"] for group in run.optimizers[0].param_groups] == [pytest.approx(0.1 * 0.9**4)]


def test_a_second_fit_thaws_the_backbone_again():
    run = fit(BackboneFinetuning(1), max_epochs=2)
    before, run.max_epochs = run.model.backbone[0].weight.clone(), 3
    run.fit(run.model, loader())
    assert not torch.equal(before, run.model.backbone[0].weight)


def test_what_is_refused():
    with pytest.raises(ConfigurationError, match=r"Net\.backbone"):
        fit(BackboneFinetuning(), Net())
    with pytest.raises(ConfigurationError, match="not a Parameter"):
        BaseFinetuning.freeze(Net().parameters())
    with pytest.raises(ConfigurationError, match="unfreeze_backbone_at_epoch"):
        BackboneFinetuning("3")
