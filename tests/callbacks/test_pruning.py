import copy

import pytest
import torch
from staged import (
    assert_lightnings_weights,
    assert_resumes_exactly,
    assert_same_model,
    assert_starts_afresh,
    fit,
    staged,
)
from torch import nn

from torchere.callbacks import LambdaCallback, ModelPruning
from torchere.errors import ConfigurationError

from reference import Net, loader, trainer

NO_RESET = {"use_lottery_ticket_hypothesis": False}
LOCAL = {"use_global_unstructured": False, "parameter_names": ["weight"]}


@pytest.mark.lightning_trainer
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("l1_unstructured", NO_RESET),
        ("l1_unstructured", {"use_lottery_ticket_hypothesis": lambda epoch: epoch == 1, "amount": 3}),
        ("random_unstructured", {"resample_parameters": True, "prune_on_train_epoch_end": False}),
        ("ln_structured", NO_RESET | LOCAL | {"pruning_dim": 1, "pruning_norm": 2, "make_pruning_permanent": False}),
    ],
)
def test_lightnings_weights(method, options):
    def make(callbacks):
        return callbacks.ModelPruning(method, **{"amount": 0.2} | options)

    assert_lightnings_weights(make, validates=True)


def test_every_reset_goes_back_to_the_first_values():
    first, seen = staged().head.weight, []
    note = LambdaCallback(on_train_epoch_end=lambda _, model: seen.append(model.head.weight_orig.equal(first)))
    fit([ModelPruning("l1_unstructured", amount=0.1), note])
    assert seen == [True] * 4


@pytest.mark.parametrize("options", [{}, NO_RESET | {"make_pruning_permanent": False}])
def test_it_resumes_exactly(options):
    def make():
        return [ModelPruning("l1_unstructured", amount=0.3, **options)]

    assert_resumes_exactly(make, stops=[2, 3, 5], max_epochs=3)


def test_two_callbacks_resume_exactly():
    def make():
        return [ModelPruning("random_unstructured", parameter_names=[name], amount=0.3) for name in ("weight", "bias")]

    assert_resumes_exactly(make, stops=[4], every=3, max_epochs=3)


def test_a_checkpoint_loads_into_a_plain_model_and_other_masks_are_left_alone():
    def make():
        model = staged()
        model.register_buffer("causal_mask", torch.ones(2))
        return model

    save = LambdaCallback(on_train_epoch_end=lambda run, _: run.save_checkpoint("pruned.ckpt"))
    run, plain = fit([ModelPruning("l1_unstructured"), save], make(), max_epochs=1), make()
    plain.load_state_dict(torch.load("pruned.ckpt")["state_dict"])
    assert_same_model(plain, run.model)
    assert sum(int((parameter == 0).sum()) for parameter in plain.parameters()) == 29


def test_a_model_that_keeps_its_masks_can_be_copied_and_validated():
    pruning = ModelPruning("l1_unstructured", make_pruning_permanent=False, prune_on_train_epoch_end=False)
    run = fit(pruning, validates=True, max_epochs=1)
    before = copy.deepcopy(run.model)
    run.validate(run.model, loader(), verbose=False)
    assert_same_model(before, run.model)


def test_attention_goes_on_training():
    class Attending(Net):
        def forward(self, batch):
            return self.net(self.attention(*[batch[0]] * 3)[0])

    model, seen = Attending(), []
    model.attention = nn.MultiheadAttention(4, 1)
    note = LambdaCallback(on_after_backward=lambda *_: seen.append(all(p.grad is not None for p in model.parameters())))
    fit([ModelPruning("l1_unstructured"), note], model, max_epochs=2)
    assert seen == [True] * 6


def test_it_reports_and_finds_layers_that_are_built_late(capsys):
    class Late(Net):
        def configure_model(self):
            self.net = nn.Linear(4, 2)

    trainer(callbacks=ModelPruning("l1_unstructured", verbose=2)).fit(Late(), loader())
    said = capsys.readouterr().err
    assert "5 of 10 entries (50.00%)" in said and "net.bias" in said


def test_another_model_starts_afresh():
    assert_starts_afresh(ModelPruning("l1_unstructured", amount=0.2))


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda: ModelPruning("l2"), "l1_unstructured"),
        (lambda: ModelPruning("random_structured"), "pruning_dim"),
        (lambda: ModelPruning("random_structured", pruning_dim=0), "use_global_unstructured=False"),
        (lambda: ModelPruning("l1_unstructured", amount=1.5), "amount"),
        (lambda: fit(ModelPruning("l1_unstructured", [(nn.Linear(1, 1), "weight")])), "no parameter of this Staged"),
    ],
)
def test_what_is_refused(program, message):
    with pytest.raises(ConfigurationError, match=message):
        program()
