"""NVIDIA's real Apex 25.05 against a hand-written loop, wherever ``apex.amp`` can be imported."""

import warnings
from contextlib import nullcontext

import pytest
import torch

import torchere as pl
from torchere.testing import check_plugin

from apex_on_cpu import ApexAnywhere, disguised_as_cuda
from jobs import on_ranks
from reference import Net, adam, assert_same_weights, loader, plain_loop, trainer

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    pytest.importorskip("apex.amp", reason="needs NVIDIA Apex 25.05, the last with apex.amp", exc_type=ImportError)

pytestmark = pytest.mark.filterwarnings("ignore:The torch.cuda.*DtypeTensor constructors")

TOLERANCES = {"O0": 1e-6, "O1": 2e-3, "O2": 2e-3, "O3": 5e-3}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def apex(request):
    """Makes a Trainer for a level."""

    def make(level, **arguments):
        if request.param == "cuda":
            return trainer(
                accelerator="cuda", devices=1, precision=16, amp_backend="apex", amp_level=level, **arguments
            )
        return trainer(precision=ApexAnywhere(level), **arguments)

    with disguised_as_cuda() if request.param == "cpu" else nullcontext():
        yield make


class Watched(Net):
    """Starts at a scale that does not overflow."""

    def __init__(self, overflow_at=None, **arguments):
        super().__init__(**arguments)
        self.overflow_at, self.dtypes = overflow_at, set()
        self.net[0].register_forward_hook(lambda layer, inputs, output: self.dtypes.add(output.dtype))

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (torch.inf if self.global_step == self.overflow_at else 1)

    def on_train_start(self):
        state = self.trainer.precision_plugin.state_dict()
        if state["scalers"]["loss_scaler0"]["loss_scale"] > 1024:
            state["scalers"]["loss_scaler0"]["loss_scale"] = 1024.0
            self.trainer.precision_plugin.load_state_dict(state)


@pytest.mark.parametrize("level", TOLERANCES)
def test_accumulation_and_clipping_then_a_second_run(apex, level):
    expected, untouched = plain_loop(loader(8), clip=0.5), torch.nn.functional.linear
    run = apex(level, accumulate_grad_batches=2, gradient_clip_val=0.5)
    run.fit(model := Watched(), loader(), loader())
    assert_same_weights(model.net, expected, TOLERANCES[level])
    validated = run.callback_metrics["val_loss"].item()
    assert run.test(model, loader(), verbose=False) == [{"test_loss": pytest.approx(validated, abs=1e-4)}]
    assert model.dtypes == {torch.float32 if level == "O0" else torch.float16}
    assert torch.nn.functional.linear is untouched and "forward" not in vars(model.net)


def test_a_window_whose_batches_grow(apex):
    inputs, targets = loader().dataset.tensors

    class Model(Watched):
        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "loss_weight": len(batch[0])}

    apex("O2", accumulate_grad_batches=2).fit(model := Model(), [(inputs[:3], targets[:3]), (inputs[3:], targets[3:])])
    assert_same_weights(model.net, plain_loop(loader(23)), 1e-3)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_overflow_skips_the_step_and_its_scheduler(apex, level):
    class Model(Watched):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ConstantLR(optimizer, 1), "interval": "step"}]

    (run := apex(level)).fit(model := Model(overflow_at=0), loader())
    assert run.lr_scheduler_configs[0].scheduler.last_epoch == 5
    assert run.precision_plugin.state_dict()["scalers"]["loss_scaler0"]["loss_scale"] == 512
    assert_same_weights(model.net, plain_loop(list(loader())[1:]), 2e-3)


@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
def test_a_resume_is_exact_with_scale_and_master_weights(apex, level):
    arguments = {"optimizer": adam, "overflow_at": None if level == "O0" else 1}
    saver = pl.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=3, save_top_k=-1)
    apex(level, callbacks=saver, enable_checkpointing=True).fit(unbroken := Watched(**arguments), loader())
    apex(level).fit(model := Watched(**arguments), loader(), ckpt_path="step=3.ckpt")
    assert_same_weights(model, unbroken)
    assert {tensor.dtype for tensor in torch.load("step=3.ckpt")["state_dict"].values()} == {torch.float32}


def test_a_checkpoint_of_another_precision_reaches_the_master_weights(apex):
    (run := trainer()).fit(Net(), loader())
    run.save_checkpoint("float32.ckpt")
    resumed = apex("O2", max_epochs=2)
    resumed.fit(model := Watched(), loader(), ckpt_path="float32.ckpt")
    assert_same_weights(model.net, plain_loop(loader(), epochs=2), 2e-3)


@pytest.mark.parametrize("level", TOLERANCES)
def test_the_conformance_kit(level):
    with disguised_as_cuda():
        check_plugin(lambda: ApexAnywhere(level), accelerator="cpu")


@on_ranks(2)
def test_ddp(world):
    expected = plain_loop(list(loader(12))[1:] + list(loader(12)), clip=0.5)
    for level in ("O1", "O2"):
        with disguised_as_cuda():
            arguments = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "max_epochs": 2}
            model = Watched(overflow_at=0 if torch.distributed.get_rank() else None)
            trainer(strategy="ddp", devices=world, precision=ApexAnywhere(level), **arguments).fit(model, loader(3))
        assert_same_weights(model.net, expected, 2e-3)
