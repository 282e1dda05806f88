"""Tables that a true half precision would round."""

import pytest
import torch
from torch import nn

import torchere as pl

from reference import Net, loader, trainer

FREQUENCIES = 10000 ** -(torch.arange(32) / 32)


def with_buffer(values, persistent):
    (model := Net()).net.register_buffer("table", values.clone(), persistent)
    return model


@pytest.mark.parametrize("persistent", [False, True])
def test_a_rounded_table_gets_one_warning_whose_fix_keeps_it(persistent):
    run, model = trainer(precision="bf16-true"), with_buffer(FREQUENCIES, persistent)
    with pytest.warns(UserWarning, match=r'keep_in_float32 = \["net.table"\]') as caught:
        run.fit(model, loader(4, 4))
        run.test(model, loader(4, 4), verbose=False)
    assert len(caught) == 1 and model.net.table.dtype is torch.bfloat16
    (model := with_buffer(FREQUENCIES, persistent)).keep_in_float32 = ["net.table"]
    trainer(precision="16-true").fit(model, loader(4, 4))
    assert torch.equal(model.net.table, FREQUENCIES) and model.net[0].weight.dtype is torch.float16


@pytest.mark.parametrize(
    ("values", "persistent"),
    [
        (torch.full((5, 5), -1e9).triu(1), False),
        (torch.arange(200.0), False),
        (torch.tensor([0.485, 0.456, 0.406]), False),
        (FREQUENCIES.bfloat16(), False),
        (FREQUENCIES.roll(5), True),
    ],
    ids=["mask", "exact", "channel means", "cast by the user", "learned"],
)
def test_other_buffers_are_cast_in_silence(values, persistent):
    (model := with_buffer(values, persistent)).norm = nn.BatchNorm1d(32)
    model.norm.running_mean.copy_(FREQUENCIES)
    pl.plugins.HalfPrecision("bf16-true").convert_module(model)
    assert model.net.table.dtype is model.norm.running_mean.dtype is torch.bfloat16


def test_a_name_that_is_no_tensor_is_refused():
    (model := Net()).keep_in_float32 = ["tabel"]
    with pytest.raises(pl.ConfigurationError, match="keep_in_float32 names 'tabel'"):
        pl.plugins.HalfPrecision().convert_module(model)


def test_an_override_of_to_does_the_cast():
    class Model(Net):
        scale = torch.ones(1)

        def to(self, *args, **kwargs):
            self.scale = self.scale.to(*args, **kwargs)
            return super().to(*args, **kwargs)

    trainer(precision=64).fit(model := Model(), loader(4, 4))
    assert model.scale.dtype is torch.float64
