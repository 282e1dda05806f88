"""Meshes, DeepSpeed, float8, meta tensors and Fabric on two GPUs. On the simulated ones, gloo stands in for NCCL."""

import warnings
from functools import partial

import pytest
import torch
from torch.nn.functional import mse_loss

import torchere as pl
from torchere.plugins import Float8Precision
from torchere.strategies import HSDPStrategy, ModelParallelStrategy
from torchere.testing import check_plugin

from jobs import on_ranks
from large import LanguageModel, assert_weights, needs, texts
from reference import Net, adam, loader, network, plain_loop, trainer

pytestmark = pytest.mark.cuda
on_gpus = partial(on_ranks, 2, accelerator="cuda")
STRATEGIES = {
    "hsdp": partial(HSDPStrategy, 1),
    "tensor": partial(ModelParallelStrategy, 1, 2),
    "data": partial(ModelParallelStrategy, 2, 1),
}


def made(strategy):
    if strategy.startswith("deepspeed"):
        needs("deepspeed")
        warnings.filterwarnings("ignore", r"barrier\(\): using the device")  # The simulator ignores a group's device.
    return STRATEGIES[strategy]() if strategy in STRATEGIES else strategy


@on_gpus(each=[*STRATEGIES, "deepspeed_stage_1", "deepspeed_stage_2_offload", "deepspeed_stage_3_offload"])
def test_the_kit(world, strategy):
    chosen = STRATEGIES.get(strategy) or partial(pl.StrategyRegistry.get, made(strategy))
    check_plugin(chosen, accelerator="cuda", devices=world, precision="16-mixed")


@on_gpus(each=("fsdp", "tensor", "deepspeed_stage_3"))
def test_lora_trains_and_generates(world, strategy):
    run = trainer(accelerator="cuda", devices=world, strategy=made(strategy))
    size = 2 // run.strategy.data_parallel_size
    run.fit(model := LanguageModel(lora=True), texts(5, size), texts(3, size))
    trainer().fit(expected := LanguageModel(lora=True), texts(5, 2), texts(3, 2))
    assert_weights(model, expected)
    assert model.generated and all(text in expected.generated for text in model.generated)


@on_gpus()
def test_emulated_float8_passes_the_kit(world):
    needs("torchao")
    plugin = partial(Float8Precision, layer_filter=lambda layer, name: True, emulate=True)
    check_plugin(plugin, 0.1, accelerator="cuda", devices=world, strategy="fsdp")


@on_gpus(each=("hsdp", "fsdp_cpu_offload", "deepspeed_stage_3"))
def test_a_model_from_the_meta_device_is_initialised_and_resumed(world, strategy):
    def fitted(epochs, **arguments):
        run = trainer(accelerator="cuda", devices=world, strategy=made(strategy), max_epochs=epochs)
        with run.init_module(empty_init=True):
            model = Net(optimizer=adam)
        torch.manual_seed(0)
        run.fit(model, loader(), **arguments)
        return model

    fitted(1).trainer.save_checkpoint("first.ckpt")
    assert_weights(fitted(2, ckpt_path="first.ckpt"), fitted(2), 0)


@on_gpus(each=("ddp", "fsdp", "deepspeed_stage_3"))
def test_fabric(world, strategy):
    fabric, model = pl.Fabric(accelerator="cuda", devices=world, strategy=made(strategy)), network()
    model, optimizer = fabric.setup(model, adam(model.parameters()))
    for inputs, targets in fabric.setup_dataloaders(loader(4, 17)):
        assert inputs.device == fabric.device
        fabric.backward(mse_loss(model(inputs), targets))
        fabric.clip_gradients(model, optimizer, max_norm=0.5)
        optimizer.step(), optimizer.zero_grad()
    assert_weights(model, plain_loop(loader(8, 17), optimizer=adam, clip=0.5))
