import copy
from functools import partial

import pytest
import torch
from staged import assert_lightnings_weights, assert_resumes_exactly, assert_starts_afresh, fit, staged
from torch.optim.swa_utils import update_bn

from torchere.callbacks import BackboneFinetuning, LambdaCallback, ModelPruning, StochasticWeightAveraging
from torchere.errors import ConfigurationError

from reference import Adversaries, assert_same_weights, loader

with_batch_norm = partial(staged, batch_norm=True)


def swa(**arguments):
    return StochasticWeightAveraging(**{"swa_lrs": 0.02, "swa_epoch_start": 2, "annealing_epochs": 2} | arguments)


@pytest.mark.lightning_trainer
@pytest.mark.parametrize(
    ("batch_norm", "options"),
    [(False, {"swa_epoch_start": 0.5}), (True, {"swa_epoch_start": 2, "annealing_strategy": "linear"})],
)
def test_lightnings_weights(batch_norm, options):
    def make(callbacks):
        return callbacks.StochasticWeightAveraging(0.02, annealing_epochs=2, **options)

    theirs, ours = assert_lightnings_weights(make, batch_norm, validates=True)
    assert (ours.current_epoch, ours.max_epochs) == (theirs.current_epoch, theirs.max_epochs)


@pytest.mark.parametrize("kind", ["automatic", "manual", "dp"])
def test_it_ends_on_the_mean_with_statistics_of_its_own(kind):
    def manual_step(batch, batch_idx):
        model.optimizers().zero_grad()
        model.manual_backward(type(model).training_step(model, batch, batch_idx))
        model.optimizers().step()
        model.lr_schedulers().step()

    model, seen = with_batch_norm(), []
    if kind == "manual":
        model.automatic_optimization, model.training_step = False, manual_step
    note = LambdaCallback(on_train_epoch_start=lambda *_: seen.append(model.head.weight.detach().clone()))
    fit([note, swa()], model, samples=16, **{"strategy": "dp", "devices": 2, "batch_size": 8} if kind == "dp" else {})
    torch.testing.assert_close(model.head.weight, sum(seen[1:4]) / 3)
    assert model.backbone[1].momentum == 0.1 and ("training_step" in vars(model)) == (kind == "manual")
    expected = copy.deepcopy(model)
    update_bn(list(loader(4, 16))[:: 2 if kind == "dp" else 1], expected)  # Under dp the first replica's count.
    assert_same_weights(model, expected)


def test_frozen_batch_norm_keeps_its_statistics():
    model = with_batch_norm()
    model.backbone[1].eval().running_mean.fill_(0.5)
    assert fit(swa(), model).model.backbone[1].running_mean.eq(0.5).all()


def test_it_resumes_exactly():
    assert_resumes_exactly(lambda: [swa()], stops=[4, 8], max_epochs=3)


def test_the_batch_norm_epoch_resumes_exactly():
    assert_resumes_exactly(lambda: [swa()], with_batch_norm, stops=[7], max_epochs=2)


@pytest.mark.lightning_trainer
@pytest.mark.filterwarnings("ignore")  # Lightning has much advice.
def test_it_resumes_a_checkpoint_of_lightnings():
    lightning = pytest.importorskip("lightning.pytorch")
    saver = lightning.callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    theirs = fit([lightning.callbacks.StochasticWeightAveraging(0.02, 2, 4), saver], pl=lightning, max_epochs=5)
    ours = fit(swa(annealing_epochs=4), ckpt_path="epoch=2.ckpt", max_epochs=5)
    assert_same_weights(ours.model, theirs.lightning_module)


def test_it_resumes_beside_added_groups():
    assert_resumes_exactly(lambda: [BackboneFinetuning(1), swa(swa_lrs=[0.02, 0.01])], every=4, max_epochs=3)


def test_the_average_follows_a_pruned_parameter():
    seen = []
    note = LambdaCallback(on_train_epoch_start=lambda _, model: seen.append(model.head.bias.detach().clone()))
    pruning = ModelPruning("l1_unstructured", parameter_names=["weight"], make_pruning_permanent=False)
    torch.testing.assert_close(fit([note, swa(swa_epoch_start=1), pruning]).model.head.bias, sum(seen) / 4)


def test_a_run_that_ends_before_the_averaging_keeps_its_weights():
    limits = {"max_epochs": -1, "max_steps": 5}
    assert_same_weights(fit(swa(swa_epoch_start=9), **limits).model, fit([], **limits).model)


def test_stale_statistics_are_reported():
    with pytest.warns(UserWarning, match="update_bn"):
        fit(swa(), with_batch_norm(), max_epochs=-1, max_steps=8)


def test_another_model_starts_afresh():
    assert_starts_afresh(swa(swa_epoch_start=0.5), with_batch_norm)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda: swa(swa_lrs=0.0), "swa_lrs"),
        (lambda: swa(swa_epoch_start=1.5), "swa_epoch_start"),
        (lambda: fit(swa(swa_lrs=[0.1, 0.2])), "each of the 1 groups"),
        (lambda: fit(swa(swa_epoch_start=0.5), max_epochs=-1, max_steps=2), "fraction of max_epochs"),
        (lambda: fit(swa(), Adversaries()), "one optimizer"),
    ],
)
def test_what_is_refused(program, message):
    with pytest.raises(ConfigurationError, match=message):
        program()
