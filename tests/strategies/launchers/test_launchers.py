"""The launchers that start ranks where nothing else has."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from torchere.errors import ConfigurationError
from torchere.strategies.launchers import base

from jobs import PYTHON, Job, run
from programs import command, reports
from reference import Net, loader, trainer

pytestmark = pytest.mark.processes

TWO_LOCAL_RANKS = [[0, 0, 0, 2], [1, 1, 0, 2]]


def places(folder="."):
    return [report["place"] for report in reports(folder)]


def test_two_jobs_at_once_rerun_a_script_and_a_module():
    script = command("train", devices=2)
    module = (PYTHON, "-m", "programs", *script[2:])
    for folder in ("script", "module"):
        Path(folder).mkdir()
    with Job(*script, cwd="script") as first, Job(*module, cwd="module") as second:
        assert (first.wait(), second.wait()) == (0, 0), first.output + second.output
    assert places("script") == places("module") == TWO_LOCAL_RANKS
    assert reports("script")[0]["port"] != reports("module")[0]["port"]
    assert reports("script")[0]["pid"] == first.process.pid
    assert [report["prepared_by"] for report in reports("script")] == [[0], [0]]
    assert first.output.count("strategy=ddp (auto: several devices)") == 1


def test_spawned_ranks_report_to_their_parent_and_share_the_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    alone = int(run(PYTHON, "-c", "import torch; print(torch.get_num_threads())").output)
    job = run(*command("train", strategy="ddp_spawn", devices=2))
    assert places() == TWO_LOCAL_RANKS and job.process.pid not in [report["pid"] for report in reports()]
    assert [report["threads"] for report in reports()] == [max(1, alone // 2)] * 2


def test_a_group_that_the_program_made_is_adopted():
    run(*command("train_in_own_group"))
    assert places() == TWO_LOCAL_RANKS and reports()[0]["environment"] == "ProcessGroupEnvironment"


def test_prepare_data_may_outlast_the_timeout():
    run(*command("train", devices=2, timeout=4, seconds=6))
    assert [report["prepared_by"] for report in reports()] == [[0], [0]]


NOTEBOOK = """
import json, torch, torchere as pl
from reference import *
from torchere.callbacks import ModelCheckpoint

SHOWN = {"enable_progress_bar": True, "enable_model_summary": True}

class InACell(Net):
    def configure_optimizers(self):
        optimizer = sgd(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 1)]

refusals = []
for strategy in ("ddp", "ddp_spawn"):
    try:
        trainer(strategy=strategy, devices=2).fit(InACell(), loader())
    except pl.ConfigurationError as error:
        refusals.append(str(error))

torch.ones(1000, 1000).sum()  # Starts OpenMP's threads, which do not survive a fork.
model, best = InACell(), ModelCheckpoint(monitor="val_loss")
run = trainer(devices=2, callbacks=best, enable_checkpointing=True, logger=True, **SHOWN)
run.fit(model, loader(2), loader())
assert_same_weights(model.net, expected := plain_loop(loader(4)), 1e-5)
assert run.optimizers[0].state[model.net[0].weight]["momentum_buffer"].abs().sum() > 0
run.max_epochs = 2
run.fit(model, loader(2), loader())
run.save_checkpoint("by_hand.ckpt")
validated = run.callback_metrics["val_loss"].item()
(tested,) = run.test(dataloaders=loader(), verbose=False)
seen = {
    "refusals": refusals,
    "counters": [run.current_epoch, run.global_step],
    "best": [best.best_model_path, best.best_model_score.item()],
    "losses": [validated, tested["test_loss"]],
    "weight": model.net[0].weight.tolist(),
}
open("seen.json", "w").write(json.dumps(seen))
"""


def test_a_model_from_a_notebook_cell_is_fitted_twice():
    """In a real Jupyter kernel."""
    Path("cell.py").write_text(NOTEBOOK)
    runner = "import jupyter_client.runapp as app; app.OUTPUT_TIMEOUT = 120; app.main()"  # Its own is 10 s.
    job = run(PYTHON, "-c", runner, "cell.py", IPYTHONDIR="ipython", JUPYTER_RUNTIME_DIR="jupyter")
    assert "\rEpoch 1/1  6/6" in job.output and "Sequential" in job.output and "from fork" not in job.output
    seen = json.loads(Path("seen.json").read_text())
    assert ['Use strategy="ddp_fork"' in refusal for refusal in seen["refusals"]] == [True, True]
    assert seen["counters"] == [2, 12]
    path, score = seen["best"]
    assert [Path(path)] == [found.absolute() for found in Path("lightning_logs").rglob("*.ckpt")]
    assert path.endswith("version_0/checkpoints/epoch=1-step=12.ckpt")
    assert seen["losses"] == pytest.approx([score, score])
    saved = torch.load("by_hand.ckpt")
    assert saved["state_dict"]["net.0.weight"].tolist() == seen["weight"] and saved["optimizer_states"][0]["state"]


def test_the_parent_takes_weights_whose_shapes_the_ranks_changed():
    output = run(*command("reshape_in_ranks")).output
    (saved,) = Path().glob("weights-*.pt")
    assert f"They are in {saved.absolute()}" in output and "net.0.weight_mask" in torch.load(saved)


@pytest.mark.parametrize(("strategy", "devices"), [("ddp", 2), ("ddp_spawn", 2), ("ddp_spawn", 1)])
def test_starting_ranks_on_windows_is_refused(strategy, devices, monkeypatch):
    """Only the platform's name is imitated."""
    monkeypatch.setattr(base, "sys", SimpleNamespace(platform="win32", modules=sys.modules))
    with pytest.raises(ConfigurationError, match=r"cannot start ranks on Windows.*devices=1"):
        trainer(strategy=strategy, devices=devices).fit(Net(), loader())
