"""What test_xla.py runs, with PJRT_DEVICE=CPU and CPU_NUM_DEVICES set."""

import os

import pytest
import torch
import torch_xla
from torch import nn
from torch_xla.debug import metrics

import torchere as pl
from torchere.callbacks import ModelCheckpoint
from torchere.testing import check_plugin

from reference import Net, adam, assert_same_weights, loader, plain_loop, trainer

DEVICES = int(os.environ["CPU_NUM_DEVICES"])


def tpu(**arguments):
    return trainer(accelerator="tpu", **arguments)


def test_it_equals_one_process_with_an_odd_batch_accumulation_and_clipping():
    class Model(Net):
        def on_train_batch_start(self, batch, batch_idx):
            assert batch[0].device.type == "xla"
            assert ("devices=[2,1]" in torch_xla._XLAC._get_xla_sharding_spec(batch[0])) == (DEVICES == 2)

    expected = plain_loop(loader(8, shuffle=True), 2, optimizer=adam, clip=0.5)
    torch.manual_seed(0)
    run = tpu(max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=0.5)
    run.fit(model := Model(optimizer=adam), loader(4, shuffle=True))
    assert (run.strategy.strategy_name, run.num_devices, model.device.type) == ("xla", DEVICES, "cpu")
    assert_same_weights(model.net, expected, 1e-5)
    assert run.test(model, loader(5), verbose=False) == [pytest.approx(trainer().test(model, loader(5))[0], abs=1e-5)]
    torch.testing.assert_close(run.predict(model, loader(5)), trainer().predict(model, loader(5)))


@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed", "tpu-bf16", "bf16-true"])
def test_bfloat16(precision):
    class Model(Net):
        def forward(self, batch):
            output = super().forward(batch)
            assert output.dtype == torch.bfloat16
            return output

    (run := tpu(precision=precision)).fit(model := Model(), loader(), loader())
    is_mixed = precision != "bf16-true"
    assert isinstance(run.precision_plugin, pl.plugins.TPUHalfPrecisionPlugin) == is_mixed
    assert_same_weights(model.net, plain_loop(loader(), precision="bf16-mixed" if is_mixed else precision), 3e-2)


class Tied(Net):
    def __init__(self):
        super().__init__(optimizer=adam)
        self.net.extend([nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)])
        self.net[5].weight = self.net[4].weight = nn.Parameter(torch.eye(2))

    def on_train_start(self):
        assert self.net[5].weight is self.net[4].weight


def test_tied_weights_stay_tied():
    trainer().fit(expected := Tied(), loader())
    tpu().fit(model := Tied(), loader())
    assert model.net[5].weight is model.net[4].weight
    assert_same_weights(model, expected, 1e-5)


def test_a_checkpoint_holds_tied_weights_once():
    saver = pl.callbacks.ModelCheckpoint("tied")
    tpu(callbacks=[saver], enable_checkpointing=True).fit(Tied(), loader())
    weights = torch.load(saver.best_model_path)["state_dict"]
    assert weights["net.4.weight"].data_ptr() == weights["net.5.weight"].data_ptr()


def test_checkpoints_hold_cpu_tensors_and_resume_exactly():
    def fit(seed, ckpt_path=None):
        torch.manual_seed(seed)
        torch_xla.manual_seed(seed)
        saver = ModelCheckpoint(".", "{step}", every_n_train_steps=4, save_top_k=0 if ckpt_path else -1)
        run = tpu(max_epochs=2, callbacks=saver, enable_checkpointing=True)
        run.fit(Net(dropout=0.3, optimizer=adam), loader(shuffle=True), ckpt_path=ckpt_path)
        return run

    unbroken = fit(0)
    unbroken.save_checkpoint("afterwards.ckpt")
    for path in ("step=8.ckpt", "afterwards.ckpt"):
        places = set()
        torch.load(path, map_location=lambda storage, place, places=places: places.add(place))
        assert places == {"cpu"} and b"xla:" not in open(path, "rb").read()  # noqa: SIM115
    assert_same_weights(fit(1, "step=8.ckpt").model, unbroken.model)


def count(name):
    return (metrics.metric_data(name) or [0])[0]


def test_logging_causes_neither_a_wait_nor_a_recompilation():
    class Model(Net):
        def training_step(self, batch, batch_idx):
            counts.append((count("CompileTime"), count("TransferFromDeviceTime")))
            self.log("loss", loss := self.loss(batch), prog_bar=True, on_epoch=True)
            self.log("step", float(self.global_step))
            return loss

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    counts = []
    run = tpu(max_epochs=3, logger=True, log_every_n_steps=10, enable_progress_bar=True, gradient_clip_val=1)
    run.fit(Model(optimizer=adam), loader(2, 40), loader(2, 8))
    compiles, reads = zip(*counts, strict=True)
    assert 0 < compiles[4] == compiles[19], compiles  # Through a step that writes the log.
    assert compiles[24] == compiles[-1], compiles  # Once an epoch's turn has been compiled too.
    waited_after = [step + 1 for step in range(59) if reads[step + 1] > reads[step]]
    assert waited_after == [10, 20, 30, 40, 50], waited_after


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"strategy": "ddp"}, "strategy='ddp' cannot run on the tpu accelerator. Use strategy='xla'"),
        ({"precision": 16}, "torch.float16, which the tpu accelerator lacks"),
        ({"devices": 3}, "asks for xla:2"),
    ],
)
def test_what_cannot_work_is_refused(arguments, message):
    with pytest.raises(pl.ConfigurationError, match=message):
        tpu(**arguments)


@pytest.mark.parametrize("precision", ["32-true", "tpu-bf16"])
def test_the_conformance_kit(precision):
    check_plugin("tpu", precision=precision)


def test_auto_does_not_choose_an_emulation():
    assert trainer(accelerator="auto").accelerator.accelerator_name != "tpu"
