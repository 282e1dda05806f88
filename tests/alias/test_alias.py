"""Programs that import Lightning run on torchere with no line changed."""

import json
from importlib import import_module
from pathlib import Path

import pytest

import torchere
from torchere.alias import names
from torchere.cli import main

from jobs import PYTHON, run

RUN = (PYTHON, "-m", "torchere", "run")
NOTICE = "stands in for Lightning"

PROGRAM = """
import json, subprocess, sys
import lightning as L
import torch
from pytorch_lightning.utilities import rank_zero_only
from neighbour import SAMPLES

def whose(cls):
    return cls.__module__.partition(".")[0]

def check_worker(_):
    assert whose(L.Trainer) == sys.argv[1]

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(3, 1)
    def training_step(self, batch, batch_idx):
        assert whose(type(self.trainer)) == sys.argv[1]
        return (self.net(batch) - 1).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

if __name__ == "__main__":
    L.seed_everything(0)
    strategy = sys.argv[2]
    workers = {"num_workers": 1, "multiprocessing_context": "spawn", "worker_init_fn": check_worker}
    data = torch.utils.data.DataLoader(torch.randn(SAMPLES, 3), 4, **workers if strategy == "auto" else {})
    L.Trainer(
        accelerator="cpu", strategy=strategy, devices=1 if strategy == "auto" else 2, max_epochs=1, barebones=True,
        accumulate_grad_batches=2 if strategy == "auto" else 1,
    ).fit(model := Model(), data)
    if strategy == "auto":
        check = f"import lightning; assert lightning.Trainer.__module__.startswith({sys.argv[1]!r})"
        subprocess.run([sys.executable, "-c", check], check=True)
    rank_zero_only(print)("RESULT", json.dumps([sys.argv[3:], model.net.weight[0].tolist()]))
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """Its last batch is short, and shares an update with a full one."""
    folder = tmp_path_factory.mktemp("a folder")
    (folder / "neighbour.py").write_text("SAMPLES = 14")
    (folder / "train.py").write_text(PROGRAM)
    return folder / "train.py"


def result_of(job):
    return json.loads(job.output.partition("RESULT ")[2].splitlines()[0])


@pytest.fixture(scope="module")
def weights_on_lightning(program):
    pytest.importorskip("lightning")
    return result_of(run(PYTHON, program, "lightning", "auto"))[1]


@pytest.mark.processes
@pytest.mark.parametrize("strategy", ["auto", "ddp", "ddp_spawn"])
def test_a_script_gives_lightnings_numbers_in_ranks_workers_and_subprocesses(program, strategy, weights_on_lightning):
    """Two ranks see the batches that one device accumulates."""
    passed_on = ["--version", "-m", "--", "a b", "-h"]
    job = run(*RUN, program, "torchere", strategy, *passed_on)
    arguments, weights = result_of(job)
    assert arguments == passed_on and weights == pytest.approx(weights_on_lightning, abs=1e-6)
    assert job.output.count(NOTICE) == 1


@pytest.mark.processes
def test_the_cases_under_the_alias():
    cases = Path(__file__).with_name("cases_under_alias.py")
    job = run(*RUN, "-m", "pytest", "-p", "no:cacheprovider", "-q", cases, succeeds=None)
    assert job.code == 0 and " passed" in job.output, job.output


@pytest.mark.processes
def test_the_programs_own_error_and_exit_code(tmp_path):
    (tmp_path / "fails.py").write_text("import lightning\nlightning.Trainer(max_epochs='many')")
    job = run(*RUN, tmp_path / "fails.py", succeeds=False)
    assert job.code == 1 and 'fails.py", line 2' in job.output


def test_a_script_that_is_not_there(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "train"])
    assert "there is no file 'train'. For a module, put -m" in capsys.readouterr().err


def test_it_is_too_late_once_lightning_is_imported():
    pytest.importorskip("lightning")
    with pytest.raises(torchere.ConfigurationError, match="lightning is imported already"):
        torchere.as_lightning()


@pytest.mark.parametrize("root", ["lightning", "lightning.pytorch", "lightning.fabric"])
def test_lightning_has_each_module_and_name(root):
    assert pytest.importorskip("lightning").__version__ == names.INTERFACE_VERSION
    for path, places in names.ROOTS[root].items():
        real = import_module(f"{root}.{path}".rstrip("."))
        listed = [name.partition("=")[0] for name in " ".join(places.values()).split()]
        assert [name for name in listed if not hasattr(real, name)] == [], real.__name__
