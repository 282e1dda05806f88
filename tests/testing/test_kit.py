"""The conformance kit passes every built-in and example plugin, and catches plugins that are wrong."""

import os
import runpy

import pytest
import torch

import torchere as pl
from torchere.testing import BrokenPromiseError, check_plugin

from jobs import TESTS, on_ranks
from user_plugins import AllReduce

EXAMPLES = TESTS.parent / "examples" / "plugins"
PRECISIONS = ["32-true", "64-true", "16-mixed", "bf16-mixed", "16-true", "bf16-true"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("name", "devices"), [("single_device", 1), ("dp", [0, 0]), *((name, 1) for name in PRECISIONS)]
)
def test_built_in_plugins_of_one_process(name, devices, device):
    check_plugin(name, accelerator=device, devices=devices)
    assert not os.listdir()


@on_ranks(2)
def test_plugins_of_several_ranks(world):
    names = ["ddp", "ddp_find_unused_parameters_true", "ddp_zero1", "ddp_sharded", "fsdp", "fsdp_cpu_offload"]
    for plugin in (*names, AllReduce):
        check_plugin(plugin, accelerator="cpu", devices=world)
    compressed = runpy.run_path(EXAMPLES / "torchere_compressed" / "torchere_compressed.py")["CompressedDDP"]
    check_plugin(compressed, tolerance=2e-3, accelerator="cpu", devices=world)


def test_the_example_plugins(registry):
    for name in ("master_weights.py", "flushing_cpu.py"):
        runpy.run_path(EXAMPLES / name)
    check_plugin("bf16-master", accelerator="cpu")
    check_plugin("cpu-flush")


class NeverUnscales(pl.PrecisionPlugin):
    def backward(self, loss, differentiate):
        differentiate(loss * 2)


class ForgetsEarlierGradients(pl.strategies.SingleDeviceStrategy):
    def accumulate(self, loss, backward):
        pass


class ClipsEachTensor(pl.strategies.SingleDeviceStrategy):
    def clip_grad_norm(self, optimizer, parameters, max_norm):
        for parameter in parameters:
            super().clip_grad_norm(optimizer, [parameter], max_norm)


class NeverEntersAutocast(pl.PrecisionPlugin):
    dtype = torch.bfloat16


class ForgetsTheRandomState(pl.accelerators.CPUAccelerator):
    def set_random_state(self, state):
        pass


class LeavesItsSetting(pl.accelerators.CPUAccelerator):
    def setup_device(self, device):
        torch.set_float32_matmul_precision("high")


class CannotLoad(pl.strategies.SingleDeviceStrategy):
    def load_optimizer_state(self, optimizer, state):
        raise NotImplementedError("later")


@pytest.mark.parametrize(
    ("plugin", "broken", "message"),
    [
        (NeverUnscales, ["weights", "accumulation"], "a plain loop's differ by"),
        (ForgetsEarlierGradients, ["accumulation"], "a plain loop's differ by"),
        (ClipsEachTensor, ["clipping"], "a plain loop's differ by"),
        (NeverEntersAutocast, ["evaluation"], "did not compute in .*bfloat16"),
        (ForgetsTheRandomState, ["resume"], "resumed run and an unbroken"),
        (LeavesItsSetting, ["teardown"], "matmul precision was highest and is high"),
        (CannotLoad, ["resume"], "it raised NotImplementedError: later"),
    ],
)
def test_a_wrong_plugin_is_told_which_promise_it_breaks(plugin, broken, message):
    try:
        with pytest.raises(BrokenPromiseError, match=message) as caught:
            check_plugin(plugin, **({} if plugin.kind == "accelerator" else {"accelerator": "cpu"}))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert list(caught.value.broken) == broken


@on_ranks(2)
def test_a_training_type_that_sums_where_it_should_average(world):
    class Summing(AllReduce):
        def reduce(self, tensor, group=None, reduce_op="mean"):
            return super().reduce(tensor, group, "sum")

    with pytest.raises(BrokenPromiseError, match="weights: The weights and a plain loop's differ"):
        check_plugin(Summing, accelerator="cpu", devices=world)
