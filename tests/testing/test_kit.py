"""The conformance kit passes every built-in and example plugin, and catches plugins that are wrong."""

import os
import re
import runpy

import pytest
import torch
import wrong_plugins as wrong
from inexact_plugins import HalfGradients, LocalSGD, SignsOnly

import torchere as pl
from torchere.cli import main
from torchere.testing import NOT_MADE, BrokenPromiseError, check_plugin
from torchere.testing.promises import PROMISES
from torchere.testing.runs import Runs

from jobs import TESTS, on_ranks
from test_docs import samples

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
    for plugin in names:
        check_plugin(plugin, accelerator="cpu", devices=world)
    compressed = runpy.run_path(EXAMPLES / "torchere_compressed" / "torchere_compressed.py")["CompressedDDP"]
    check_plugin(compressed, tolerance=2e-3, accelerator="cpu", devices=world)


def test_the_example_plugins(registry):
    for name in ("master_weights.py", "flushing_cpu.py"):
        runpy.run_path(EXAMPLES / name)
    check_plugin("bf16-master", accelerator="cpu")
    check_plugin("cpu-flush")


@on_ranks(2)
def test_the_manuals_training_type(world):
    names = {"pl": pl, "torch": torch}
    exec(samples(TESTS.parent / "docs" / "plugins.md")[0], names)
    check_plugin("all_reduce", accelerator="cpu", devices=world, precision="16-mixed")
    pl.StrategyRegistry.remove("all_reduce")


# Wrong plugins


def verdict(plugin, promise, **arguments):
    """Makes only the runs that this promise needs."""
    runs = Runs(plugin, None, arguments | ({} if plugin.kind == "accelerator" else {"accelerator": "cpu"}))
    return PROMISES[promise](runs) or "it is kept"


@pytest.mark.parametrize("name", wrong.IN_ONE_PROCESS)
def test_a_wrong_plugin_is_told_what_to_mend(name):
    plugin, promise, message, arguments = wrong.IN_ONE_PROCESS[name]
    try:
        assert re.search(message, said := verdict(plugin, promise, **arguments)), said
    finally:
        torch.set_float32_matmul_precision("highest")


@on_ranks(2, each=list(wrong.ON_RANKS))
def test_a_wrong_training_type_is_told_what_to_mend(world, name):
    plugin, promise, message, arguments = wrong.ON_RANKS[name]
    assert re.search(message, said := verdict(plugin, promise, devices=world, **arguments)), said


def test_every_promise_has_a_plugin_that_breaks_it():
    assert {promise for _, promise, _, _ in (wrong.IN_ONE_PROCESS | wrong.ON_RANKS).values()} == set(PROMISES)


def test_the_loss_scaling_that_the_wrong_ones_start_from_is_right():
    assert check_plugin(wrong.LossScaling, accelerator="cpu") == dict.fromkeys(PROMISES)


def broken_by(plugin, **arguments):
    with pytest.raises(BrokenPromiseError) as caught:
        check_plugin(plugin, accelerator="cpu", **arguments)
    return caught.value.broken


@pytest.mark.parametrize(
    ("plugin", "promises"),
    [
        (wrong.NeverSkips, ["overflow"]),
        (wrong.ClipsEachTensor, ["clipping"]),
        (wrong.NeverUnscales, ["weights", "accumulation", "clipping"]),
    ],
)
def test_only_the_broken_promises_are_reported(plugin, promises):
    assert list(broken_by(plugin)) == promises
    assert not os.listdir()


class CannotLoad(pl.strategies.SingleDeviceStrategy):
    def load_optimizer_state(self, optimizer, state):
        raise NotImplementedError("later")


def test_an_exception_breaks_the_promise_that_met_it():
    assert broken_by(CannotLoad) == {"resume": "it raised NotImplementedError: later"}


@on_ranks(2)
def test_on_several_ranks_an_exception_ends_the_check_and_keeps_what_was_found(world):
    class CannotAccumulate(wrong.ReduceIgnoresItsOp):
        promises_not_made = "unused"

        def accumulate(self, loss, backward):
            raise NotImplementedError("later")

    broken = broken_by(CannotAccumulate, devices=world)
    assert list(broken) == ["collectives", "accumulation"]
    assert broken["accumulation"] == "it raised NotImplementedError: later"


# Plugins that are inexact by design


@on_ranks(2, each=["HalfGradients", "LocalSGD"])
def test_an_inexact_plugin_passes_with_the_promises_that_it_does_not_make(world, name):
    plugin, precision = {"HalfGradients": (HalfGradients, "32-true"), "LocalSGD": (LocalSGD, "16-mixed")}[name]
    outcomes = check_plugin(plugin, accelerator="cpu", devices=world, precision=precision)
    assert outcomes == dict.fromkeys(PROMISES) | dict.fromkeys(plugin.promises_not_made, NOT_MADE)
    assert "differ by" in verdict(plugin, plugin.promises_not_made[-1], devices=world, precision=precision)


@on_ranks(2)
def test_a_static_graph_does_not_promise_unused_parameters(world):
    outcomes = check_plugin(lambda: pl.strategies.DDPStrategy(static_graph=True), accelerator="cpu", devices=world)
    assert outcomes == dict.fromkeys(PROMISES) | {"unused": NOT_MADE}


def test_a_plugin_may_learn_at_another_rate_than_sgd():
    assert check_plugin(SignsOnly, accelerator="cpu")["learning"] is None


def without(promises, plugin):
    return type(plugin.__name__, (plugin,), {"promises_not_made": promises})


def test_the_other_promises_are_still_checked():
    all_but_learning = list(PROMISES)[1:]
    assert list(broken_by(without(all_but_learning, wrong.NeverCopiesItsMastersBack))) == ["learning"]
    assert list(broken_by(without(("weights", "accumulation", "clipping"), wrong.NeverSkips))) == ["overflow"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("weights", "clipping", "acumulation"), "names 'acumulation', which is no promise. Choose from.*accumulation"),
        ("weights, clipping", "names 'weights, clipping', which is no promise"),
        (True, "names True, which is no promise"),
        (["learning"], "PrecisionPlugin.promises_not_made names 'learning', which every plugin must make"),
    ],
)
def test_a_name_that_is_no_promise_is_refused(names, message):
    with pytest.raises(pl.ConfigurationError, match=message):
        check_plugin(without(names, pl.PrecisionPlugin), accelerator="cpu")


@pytest.mark.parametrize("tolerance", [-1, float("nan"), "1e-3"])
def test_a_bad_tolerance_is_refused(tolerance):
    with pytest.raises(pl.ConfigurationError, match="give a number from 0 up"):
        check_plugin("32-true", tolerance, accelerator="cpu")


def test_the_command_shows_what_is_not_promised(registry, capsys):
    pl.StrategyRegistry.register("never_skips", without("overflow", wrong.NeverSkips))
    assert main(["check", "--accelerator", "cpu", "--precision", "never_skips"]) == 0
    output = capsys.readouterr().out
    assert "overflow      not made\n" in output and output.count(" ok\n") == len(PROMISES) - 1


def test_the_manual_lists_every_promise():
    table = (TESTS.parent / "docs" / "plugins.md").read_text("utf-8").partition("| Promise |")[2].partition("\n\n")[0]
    assert re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE) == list(PROMISES)
