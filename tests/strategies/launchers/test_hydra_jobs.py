"""Real Hydra scripts under ddp: one folder for a job, and each job of a sweep trains once, alike on all ranks."""

import json
import sys
from pathlib import Path

import pytest
import torch
import yaml

from torchere.strategies.launchers import hydra_jobs

from jobs import PYTHON, run
from reference import loader, plain_loop

hydra = pytest.importorskip("hydra")

SCRIPT = """
import functools, json, os
import hydra, torch
from hydra.core.hydra_config import HydraConfig
import torchere as pl
from reference import Net, loader, trainer

class Model(Net):
    def __init__(self, cfg, objects):
        super().__init__(optimizer=functools.partial(torch.optim.SGD, lr=cfg.rate))
        self.save_hyperparameters()

    def on_fit_end(self):
        cfg = self.hparams.cfg
        assert not cfg.fails, "This job fails"
        seen = {"rate": cfg.rate, "cwd": os.getcwd(), "number": cfg.number, "resumed": bool(self.trainer.ckpt_path)}
        with open(f"{cfg.folder}/rank_{self.global_rank}.json", "x") as file:
            json.dump(seen, file)
        torch.save(self.net.state_dict(), f"{cfg.folder}/rank_{self.global_rank}.pt")

@hydra.main(version_base=None, config_path=".", config_name="config")
def main(cfg):
    objects = None
    if cfg.root:  # Their descriptions must be the same in a new process.
        from test_trial_identity import MAKERS
        objects = [make(1) for make in MAKERS.values()]
    run = trainer(strategy=cfg.strategy, devices=cfg.devices, enable_checkpointing=True, default_root_dir=cfg.root)
    run.fit(Model(cfg, objects), loader(8 // cfg.devices, 16), ckpt_path="last" if cfg.root else None)

if __name__ == "__main__":
    main()
"""
CONFIG = {"rate": 0.1, "strategy": "ddp", "devices": 2, "fails": False, "root": None, "number": 0}


@pytest.fixture
def script():
    Path("code").mkdir()
    Path("code/config.yaml").write_text(yaml.dump(CONFIG | {"folder": "${hydra:runtime.output_dir}"}))
    Path("code/train.py").write_text(SCRIPT)
    return "code/train.py"


def assert_trained(folder, rate, ranks=2):
    """Returns what each rank saw, which is the same."""
    seen = [json.loads(path.read_text()) for path in folder.glob("rank_*.json")]
    assert seen == [seen[0]] * ranks and seen[0]["rate"] == rate
    expected = plain_loop(loader(8, 16), optimizer=lambda parameters: torch.optim.SGD(parameters, lr=rate))
    for path in folder.glob("rank_*.pt"):
        torch.testing.assert_close(torch.load(path), expected.state_dict())
    return seen[0]


@pytest.mark.processes
def test_each_job_of_a_sweep_trains_once_in_its_own_folder(script):
    sweep = ["devices=1,2", "rate=0.1,0.2", "hydra.job.chdir=true", "number=${hydra:job.num}"]
    run(PYTHON, script, "-m", *sweep, "--config-name", "config")
    (root,) = Path().glob("multirun/*/*")
    for number, (ranks, rate) in enumerate([(1, 0.1), (1, 0.2), (2, 0.1), (2, 0.2)]):
        seen = assert_trained(folder := root / str(number), rate, ranks)
        assert seen["number"] == number and folder.samefile(seen["cwd"])
        assert yaml.safe_load((folder / ".hydra/hydra.yaml").read_text())["hydra"]["mode"] == "MULTIRUN"
    assert sorted(path.name for path in Path().iterdir()) == ["code", "multirun"]


@pytest.mark.heavy
@pytest.mark.processes
def test_a_sweep_goes_on_after_a_failed_job_and_then_fails(script):
    job = run(PYTHON, script, "--multirun", "fails=true,false", succeeds=False)
    assert_trained(*Path().glob("multirun/*/*/1"), 0.1)
    assert "This job fails" in job.output


@pytest.mark.heavy
@pytest.mark.processes
def test_a_restart_in_a_new_folder_resumes(script):
    for _ in range(2):
        run(PYTHON, script, f"root={Path.cwd()}", "hydra.job.chdir=true")
    assert [assert_trained(folder, 0.1)["resumed"] for folder in sorted(Path().glob("outputs/*/*"))] == [False, True]


@pytest.mark.heavy
@pytest.mark.processes
def test_spawned_ranks_can_resolve_hydras_interpolations(script):
    run(PYTHON, script, "strategy=ddp_spawn", "hydra.job.chdir=true")
    assert_trained(*Path().glob("outputs/*/*"), 0.1)


@pytest.mark.parametrize("folder", ["hydra.run.dir='it\\'s a=b,c/${now:%f}'", "hydra.job.name=plain"])
@pytest.mark.skipif(sys.version_info >= (3, 14), reason="hydra.main of Hydra 1.3 fails on its argparse")
def test_another_rank_is_given_this_runs_folder_and_writes_no_config(folder, monkeypatch):
    @hydra.main(version_base=None)
    def main(config):
        job = hydra.core.hydra_config.HydraConfig.get()
        seen.append((job.runtime.output_dir, job.run.dir, config, hydra_jobs.arguments_for(1, only_this_job=False)))

    def start(*arguments):
        monkeypatch.setattr(sys, "orig_argv", ["python", *arguments])
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments[2:]])
        main()

    seen = []
    monkeypatch.setenv("HYDRA_MAIN_MODULE", "__main__")
    start("-m", "train", "+rate=1", folder, "hydra/job_logging=none", "hydra/hydra_logging=none", "--run")
    (written := Path(seen[0][0], ".hydra/config.yaml")).write_text("rank 0's")
    start(*seen[0][3])
    assert seen[1][:3] == seen[0][:3] and written.read_text() == "rank 0's"
