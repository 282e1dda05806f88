"""A program loads only what it uses, and cannot tell otherwise."""

import ast
import gc
import inspect
import pickle
from importlib import import_module

import pytest

import torchere as pl
from torchere.registry import Registry

from jobs import PYTHON, run
from test_public_api import PACKAGES

UNUSED_BY_A_PLAIN_FIT = [
    *("strategies.ddp", "strategies.distributed", "strategies.dp", "strategies.fsdp", "strategies.sharded"),
    *("strategies.xla", "strategies.zero1", "strategies.optimizer_shards", "strategies.shared_state"),
    *("strategies.launchers.multiprocess", "plugins.io.async_io", "profilers.pytorch", "profilers.simple"),
    *("plugins.precision.apex_amp", "plugins.precision.native_amp", "plugins.precision.tpu"),
    *("alias", "cli", "testing", "utilities"),
]
LOADED_BY_THE_FIRST_RUN = [
    *("trainer.run", "trainer.loops.fit", "trainer.loops.evaluate", "trainer.checkpointing", "trainer.snapshots"),
    *("data.distributed_loader", "data.fetcher", "callbacks.reuse", "callbacks.weight_averaging"),
]
PLAIN_FIT = """
class Model(torchere.Module):
    def training_step(self, batch, batch_idx):
        return self.weight * batch.sum()
    def configure_optimizers(self):
        self.weight = torch.nn.Parameter(torch.ones(()))
        return torch.optim.SGD(self.parameters(), 0.1)
torchere.Trainer(accelerator="cpu", max_steps=1, barebones=True).fit(Model(), [torch.ones(1)])
"""


def in_a_new_process(program):
    return run(PYTHON, "-c", f"import sys, torch\nbefore = set(sys.modules)\nimport torchere\n{program}").output


def modules_added_by(program):
    return set(in_a_new_process(f"{program}\nprint(*sys.modules.keys() - before)").split())


def ours(names):
    return {import_module(f"torchere.{name}").__name__ for name in names}


@pytest.mark.processes
def test_an_import_and_a_listing_load_only_the_core():
    added = modules_added_by("torchere.StrategyRegistry.available_strategies(), dir(torchere.strategies)")
    assert {"torchere.trainer.trainer", "torchere.module"} <= added
    assert not added & ours([*UNUSED_BY_A_PLAIN_FIT, *LOADED_BY_THE_FIRST_RUN])
    assert not added & {"fsspec", "numpy.random", "rich", "torch._dynamo", "yaml"}
    assert "torchere.strategies.launchers.script" in added, "It notes the working folder and follows the parent rank."


@pytest.mark.processes
def test_a_plain_fit_loads_no_other_plugin():
    added = modules_added_by(PLAIN_FIT)
    assert ours(LOADED_BY_THE_FIRST_RUN) <= added
    assert not added & ours(UNUSED_BY_A_PLAIN_FIT)


@pytest.mark.processes
def test_names_work_before_their_modules_are_loaded():
    program = f"""
import pickle, pytest
registry = torchere.StrategyRegistry
listed = registry.available_strategies(), registry.available_precisions()
with pytest.raises(torchere.ConfigurationError, match="already names DataParallelStrategy"):
    registry.register("dp", torchere.strategies.SingleDeviceStrategy)
registry.register("ddp_spawn", torchere.strategies.SingleDeviceStrategy, override=True)
assert registry.entry("ddp").cls is torchere.strategies.ddp.DDPStrategy
assert registry.entry("ddp_spawn").cls is torchere.strategies.SingleDeviceStrategy
assert registry.entry(16).name == "16-mixed"
assert pickle.loads({pickle.dumps(pl.strategies.FSDPStrategy)}) is torchere.strategies.FSDPStrategy
assert torchere.profilers.simple.SimpleProfiler and torchere.utilities.grad_norm
for package in {PACKAGES}:
    module = __import__("torchere" + package, fromlist=["__all__"])
    assert set(module.__all__) <= set(dir(module))
    exec(f"from torchere{{package}} import *", {{}})
assert listed == (registry.available_strategies(), registry.available_precisions())
print("all hold")
"""
    assert "all hold" in in_a_new_process(program)


@pytest.mark.processes
def test_the_reserved_names_are_those_that_the_classes_register():
    reserved = ast.literal_eval(in_a_new_process("print(torchere.StrategyRegistry._deferred)").splitlines()[-1])
    for place in set(reserved.values()):
        kind, module, class_name = place
        getattr(import_module(module), class_name).register_strategies(own := Registry())
        assert own._names(None) == own._names(kind) == sorted(name for name in reserved if reserved[name] == place)
    assert "ddp" in reserved


@pytest.mark.parametrize("package", PACKAGES)
def test_type_checkers_see_what_a_program_gets(package):
    module, seen = import_module(f"torchere{package}"), {"__name__": "stub"}
    for statement in ast.parse(inspect.getsource(module)).body:
        if isinstance(statement, ast.If):  # The block under TYPE_CHECKING.
            exec(compile(ast.Module(statement.body, []), "stub", "exec"), seen)
    public = {name: value for name, value in seen.items() if not name.startswith("_")}
    assert public == {name: getattr(module, name) for name in public}


def test_an_unknown_name_is_an_attribute_error():
    for name in ("nothing", "no.thing", "__wrapped__", "__main__"):
        assert not hasattr(pl.strategies, name) and not hasattr(pl.callbacks, name)
    with pytest.raises(AttributeError, match="'torchere' has no attribute 'nothing'"):
        _ = pl.nothing


@pytest.mark.processes
def test_the_import_leaves_the_garbage_collector_as_it_was():
    assert gc.isenabled()
    assert run(PYTHON, "-c", "import gc; gc.disable(); import torchere; print(gc.isenabled())").output == "False\n"
