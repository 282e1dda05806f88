import multiprocessing
import os
import shutil
import signal
import sys
from collections import Counter
from importlib.util import find_spec

import pytest
import torch

import simulated_gpu
from clusters import two_node_slurm
from gpu_probes import no_races
from jobs import FOLDERS, TESTS

sys.path += FOLDERS
os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # Or torch_xla may ask a cloud's metadata server.
vars(sys.modules["__main__"]).setdefault("__file__", pytest.__file__)  # A worker of pytest-xdist is no notebook.
signal.signal(signal.SIGINT, signal.default_int_handler)  # In the background of a shell, jobs would ignore Ctrl-C.
torch.set_num_threads(1)  # The models are tiny, and one thread gives the same bits as a rank.
# From Python 3.14 on, workers come from a fork server. Each would otherwise take seconds to import these.
if sys.version_info >= (3, 14):
    multiprocessing.set_forkserver_preload(
        ["quick_start", "reference", "torchmetrics", "torchdata.stateful_dataloader"]
    )


@pytest.fixture(autouse=True)
def _clean_slate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    torch.manual_seed(0)


@pytest.fixture
def registry():
    """The registry, less whatever the test adds to it."""
    from torchere import StrategyRegistry

    tables = {name: dict(table) for name, table in vars(StrategyRegistry).items()}
    yield StrategyRegistry
    vars(StrategyRegistry).update(tables)


@pytest.fixture
def forked_workers():
    """For a test whose loaders cannot be pickled, or whose workers must share this process's variables."""
    default = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(default, force=True)


@pytest.fixture(scope="session")
def slurm():
    with two_node_slurm() as cluster:
        yield cluster


class _ModuleOfCLITests(pytest.Module):
    def collect(self):
        pytest.importorskip("jsonargparse")
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    """These files import the CLI at their top, so they are skipped whole where its extra is not installed."""
    if module_path.parent == TESTS / "cli" or module_path == TESTS / "internals" / "test_lightning_cli_names.py":
        return _ModuleOfCLITests.from_parent(parent, path=module_path)
    return None


def pytest_collection_modifyitems(config, items):
    """In a parallel run the files that start the most jobs go first, so that no worker is left alone with one."""
    if hasattr(config, "workerinput"):
        jobs = Counter(item.path for item in items if item.get_closest_marker("processes"))
        items.sort(key=lambda item: (-jobs[item.path], item.path))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.device_count():
        assert "TORCHERE_REQUIRE_GPU" not in os.environ, "This Python sees no GPU."
        pytest.skip("needs an NVIDIA GPU, or make test-gpu")
    if item.get_closest_marker("compiles") and not shutil.which(os.environ.get("CXX", "g++")):
        pytest.skip("needs a C++ compiler")
    if item.get_closest_marker("simulator") and not simulated_gpu.is_active():
        pytest.skip("needs the simulated GPU")
    if item.get_closest_marker("real_gpu") and simulated_gpu.is_active():
        pytest.skip("the simulated GPU cannot show this")
    if item.get_closest_marker("lightning_trainer") and find_spec("torch_xla"):
        pytest.skip("with torch_xla installed, Lightning asks a cloud for its TPUs")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with no_races():
        return (yield)
