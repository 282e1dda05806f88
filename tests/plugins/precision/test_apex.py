"""Choosing Apex, and the order of calls against a stand-in. test_apex_real.py has the real library."""

import sys
from contextlib import contextmanager

import pytest

import torchere as pl

from apex_on_cpu import ApexAnywhere
from reference import Scalar, numbers, trainer


class StandInForAmp:
    """Not Apex. It scales by 8 and notes the calls, and like Apex it swaps ``step`` after an overflow."""

    def __init__(self):
        self.calls = []

    def initialize(self, models, optimizers, opt_level, **options):
        self.calls.append(f"initialize {opt_level}")

    @contextmanager
    def scale_loss(self, loss, optimizers, delay_unscale=False):
        yield loss * 8
        self.calls.append("backward" if delay_unscale else "unscale")
        for optimizer in () if delay_unscale else optimizers:
            (weight,) = optimizer.param_groups[0]["params"]
            weight.grad /= 8
            if not weight.grad.isfinite():
                optimizer.step = lambda optimizer=optimizer: self.calls.append("skip") or delattr(optimizer, "step")

    def state_dict(self):
        return {"loss_scaler0": {"loss_scale": 8}}


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setitem(sys.modules, "apex.amp", amp := StandInForAmp())
    return amp


def test_gradients_are_unscaled_once_an_update_before_clipping(stand_in):
    run = trainer(precision=ApexAnywhere("O2"), accumulate_grad_batches=2, gradient_clip_val=3)
    run.fit(model := Scalar(), numbers([1, 3, 1, float("inf"), 4, 6]))
    update = ["backward", "backward", "unscale"]
    assert stand_in.calls == ["initialize O2", *update, *update, "skip", *update]
    assert model.weight.item() == pytest.approx(-2 - 3)


def test_both_spellings_choose_it(stand_in, registry):
    registry.register("apex", ApexAnywhere, override=True)
    assert trainer(precision="apex").precision_plugin.amp_level == "O2"
    assert trainer(precision="apex", amp_level="O3").precision_plugin.amp_level == "O3"
    assert trainer(precision=16, amp_backend="apex", amp_level="O1").precision_plugin.amp_level == "O1"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"precision": "apex"}, "cannot run on the cpu accelerator. Use precision='16-mixed'"),
        ({"precision": "apex", "amp_level": "02"}, "O0, O1, O2, O3, with the letter O"),
        ({"precision": 16, "amp_level": "O2"}, "do not go together"),
        ({"precision": "bf16", "amp_backend": "apex"}, "do not go together"),
        ({"precision": "apex", "strategy": "fsdp"}, "ApexMixedPrecisionPlugin patches.*strategy='fsdp'"),
    ],
)
def test_what_cannot_work_is_refused(stand_in, arguments, message):
    with pytest.raises(pl.ConfigurationError, match=message):
        trainer(**arguments)


def test_without_apex_amp_the_error_names_the_last_apex_and_the_native_setting(monkeypatch):
    monkeypatch.setitem(sys.modules, "apex.amp", None)
    with pytest.raises(pl.ConfigurationError, match=r"tag 25\.05.*precision='16-true'"):
        trainer(precision="apex", amp_level="O3")
