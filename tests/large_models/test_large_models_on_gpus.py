"""Meshes, DeepSpeed, float8, meta tensors and Fabric on two GPUs. On the simulated ones, gloo stands in for NCCL."""

import warnings
from functools import partial

import pytest
import torch
from torch.nn.functional import mse_loss

import torchere as pl
from torchere.plugins import Float8Precision
from torchere.strategies import DeepSpeedStrategy, FSDPStrategy, HSDPStrategy, ModelParallelStrategy
from torchere.testing import check_plugin

from jobs import on_ranks
from large import assert_weights, needs
from reference import Net, adam, loader, network, plain_loop, trainer

pytestmark = pytest.mark.cuda
on_gpus = partial(on_ranks, 2, accelerator="cuda")
STRATEGIES = {
    "hsdp": partial(HSDPStrategy, 1),
    "tensor": partial(ModelParallelStrategy, 1, 2),
    "data": partial(ModelParallelStrategy, 2, 1),
    "fsdp_cpu_offload": partial(FSDPStrategy, cpu_offload=True),
    "deepspeed_stage_1": partial(DeepSpeedStrategy, stage=1),
    "deepspeed_stage_2_offload": partial(DeepSpeedStrategy, stage=2, offload_optimizer=True),
    "deepspeed_stage_3": partial(DeepSpeedStrategy, stage=3),
    "deepspeed_stage_3_offload": partial(DeepSpeedStrategy, stage=3, offload_optimizer=True, offload_parameters=True),
}


@on_gpus(each=[name for name in STRATEGIES if name != "fsdp_cpu_offload"])
def test_the_kit(world, strategy):
    if strategy.startswith("deepspeed"):
        needs("deepspeed")
        warnings.filterwarnings("ignore", r"barrier\(\): using the device")  # The simulator ignores a group's device.
    check_plugin(STRATEGIES[strategy], accelerator="cuda", devices=world, precision="16-mixed")


@on_gpus()
def test_emulated_float8_passes_the_kit(world):
    needs("torchao")
    plugin = partial(Float8Precision, layer_filter=lambda layer, name: True, emulate=True)
    check_plugin(plugin, 0.1, accelerator="cuda", devices=world, strategy="fsdp")


@on_gpus(each=("hsdp", "fsdp_cpu_offload"))
def test_a_model_from_the_meta_device_is_initialised_and_resumed(world, strategy):
    def fitted(epochs, **arguments):
        run = trainer(accelerator="cuda", devices=world, strategy=STRATEGIES[strategy](), max_epochs=epochs)
        with run.init_module(empty_init=True):
            model = Net(optimizer=adam)
        torch.manual_seed(0)
        run.fit(model, loader(), **arguments)
        return model

    fitted(1).trainer.save_checkpoint("first.ckpt")
    assert_weights(fitted(2, ckpt_path="first.ckpt"), fitted(2), 0)


@on_gpus(each=("ddp", "fsdp"))
def test_fabric(world, strategy):
    fabric, model = pl.Fabric(accelerator="cuda", devices=world, strategy=strategy), network()
    model, optimizer = fabric.setup(model, adam(model.parameters()))
    for inputs, targets in fabric.setup_dataloaders(loader(4, 17)):
        assert inputs.device == fabric.device
        fabric.backward(mse_loss(model(inputs), targets))
        fabric.clip_gradients(model, optimizer, max_norm=0.5)
        optimizer.step(), optimizer.zero_grad()
    assert_weights(model, plain_loop(loader(8, 17), optimizer=adam, clip=0.5))
