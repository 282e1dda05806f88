"""MLFlowLogger, on MLflow's own client and a local store."""

import os
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
import yaml
from hosted_runs import SlowIO, best_and_last, fit, offline_variables

import torchere as pl
from torchere.errors import Preempted
from torchere.loggers import MLFlowLogger
from torchere.plugins.io import AsyncCheckpointIO
from torchere.strategies import FSDPStrategy

from jobs import on_ranks
from reference import QUIET, Net, loader, trainer, whole


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    for name, value in offline_variables(tmp_path).items():
        monkeypatch.setenv(name, value)
    pytest.importorskip("mlflow")


def make(**arguments):
    """MLflow keeps one store for each URI, so the path is absolute."""
    return MLFlowLogger(**{"save_dir": Path("mlruns").absolute()} | arguments)


def client():
    return import_module("mlflow").MlflowClient(f"file:{Path('mlruns').absolute()}")


def all_runs():
    """Deleted ones too."""
    everything = import_module("mlflow.entities").ViewType.ALL
    return client().search_runs([each.experiment_id for each in client().search_experiments()], "", everything)


def history(logger, name="score"):
    return sorted((point.step, point.value) for point in logger.experiment.get_metric_history(logger.run_id, name))


def artifacts(logger):
    return Path(logger.experiment.download_artifacts(logger.run_id, ""))


@pytest.mark.lightning_trainer
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_run_holds_what_lightnings_does(monkeypatch):
    pytest.importorskip("lightning")
    monkeypatch.setattr("mlflow.set_tracking_uri", lambda uri: None)  # Lightning's would set it for all later tests.
    found = []
    for package in map(import_module, ("torchere", "lightning.pytorch")):

        class Model(import_module(f"{package.__name__}.demos").BoringModel):
            def training_step(self, batch, batch_idx):
                self.log("score", float(batch_idx))
                return self.step(batch)

        uri, options = f"file:{Path('mlruns').absolute()}", {"log_model": True, "prefix": "a"}
        logger = package.loggers.MLFlowLogger("trials", "first", uri, {"team": "größe"}, **options)
        logger.log_hyperparams({"sizes": {"width": 2}, "shape": (1, 2), "layers": [{"kind": "conv"}]})
        settings = {"logger": logger, "enable_checkpointing": True, "max_steps": 2, "log_every_n_steps": 1}
        (run := package.Trainer(accelerator="cpu", **QUIET | settings)).fit(Model())
        stored = client().get_run(logger.run_id)
        assert run.checkpoint_callback.dirpath == os.path.abspath(f"mlruns/{logger.name}/{logger.version}/checkpoints")
        files = {str(path.relative_to(artifacts(logger))) for path in artifacts(logger).rglob("*")}
        found.append((stored.data.to_dictionary(), stored.info.status, history(logger, "a-score"), files, logger.name))
    assert found[0] == found[1] and found[0][2] == [(0, 0), (1, 1)]


def test_resumed_jobs_continue_one_run_in_one_folder():
    for epochs in (1, 2, 3):
        logger = make()
        logger.log_hyperparams({"described": "before fit"})
        run = fit(logger, epochs, "last")
        assert Path(run.checkpoint_callback.dirpath).parent.name == logger.run_id
    fit(logger := make(), 4, run.checkpoint_callback.best_model_path)
    (stored,) = all_runs()
    assert history(logger) == [(0, 1), (1, 0), (2, 1), (3, 2)] and stored.info.status == "FINISHED"
    assert stored.data.params == {"described": "before fit", "width": "2"}


def test_a_resume_keeps_to_the_run_that_the_user_chose():
    path = fit(earlier := make()).checkpoint_callback.best_model_path
    fit(given := make(run_id=make().run_id), 2, path)
    fit(elsewhere := make(experiment_name="fine-tuning"), 2, path)
    started = make()
    assert started.experiment
    with pytest.warns(UserWarning, match=f"pass run_id='{earlier.run_id}'"):
        fit(started, 2, path)
    assert [history(each) for each in (earlier, given, elsewhere, started)] == [[(0, 1)], *[[(1, 0)]] * 3]


def test_a_run_that_is_gone_is_replaced_with_a_warning():
    path = fit(earlier := make()).checkpoint_callback.best_model_path
    with pytest.warns(UserWarning, match=f"{earlier.run_id}.*a new run"):
        fit(logger := make(save_dir=Path("other").absolute()), 2, path)
    assert history(logger) == [(1, 0)]


def test_a_resume_that_fails_starts_no_run():
    (logger := make()).log_hyperparams({"a": 1})
    with pytest.raises((pl.CheckpointError, FileNotFoundError)):
        fit(logger, ckpt_path="missing.ckpt")
    assert not all_runs()
    assert Path(fit(logger).checkpoint_callback.dirpath).parent.name == logger.run_id


@pytest.mark.parametrize(("error", "status"), [(ZeroDivisionError, "FAILED"), (Preempted, "KILLED")])
def test_the_status_follows_the_job(error, status):
    class Fails(pl.Callback):
        def on_train_start(self, trainer, module):
            assert all_runs()[0].info.status == "RUNNING"
            raise error

    fit(make())
    with pytest.raises(error):
        fit(make(), 2, "last", callbacks=Fails())
    assert [run.info.status for run in all_runs()] == [status]


def test_what_mlflow_would_refuse_costs_a_warning_and_not_the_run():
    logger = make(synchronous=False)
    logger.log_hyperparams({"rate": 0.1, "text": "x" * 10_000, **{f"p{index}": index for index in range(120)}})
    with pytest.warns(UserWarning, match=r"'acc@1' is 'acc1'|'note' is left out|rate=0\.1, not 0\.2") as caught:
        logger.log_metrics({"acc@1": torch.tensor(0.5), "größe": 2, "note": "text"}, 3)
        logger.log_hyperparams({"rate": 0.2, "p1": 1})
    logger.finalize()
    (stored,) = all_runs()
    assert len(caught) == 3 and stored.data.metrics == {"acc1": 0.5, "größe": 2} and len(stored.data.params) == 122


@pytest.mark.parametrize(("log_model", "epochs"), [(False, None), (True, [1]), ("all", [0, 1])])
@pytest.mark.parametrize("folder", ["kept", "memory://kept"])
def test_checkpoints_are_uploaded_once_they_are_written(log_model, epochs, folder, tmp_path):
    saver = best_and_last(f"{folder}/{tmp_path.name}")
    fit(logger := make(log_model=log_model), 3, callbacks=saver, plugins=AsyncCheckpointIO(SlowIO()))
    root = artifacts(logger)
    found = {path.parent.name: torch.load(path)["epoch"] for path in root.rglob("*.ckpt")}
    assert found == ({f"epoch={epoch}": epoch for epoch in epochs} | {"last": 2} if log_model else {})
    if log_model:
        assert [(root / name / "aliases.txt").read_text().count("best") for name in ("epoch=1", "last")] == [1, 0]
        metadata = yaml.safe_load((root / "epoch=1/metadata.yaml").read_text())
        assert metadata["score"] == 0 and metadata["Checkpoint"]["monitor"] == "score"


def test_a_checkpoint_that_is_no_file_is_named():
    class Elsewhere(SlowIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None): ...

    with pytest.warns(UserWarning, match="cannot upload.*epoch=0"):
        fit(make(log_model=True), plugins=Elsewhere())


def test_a_database_serves_as_the_store():
    pytest.importorskip("alembic")
    uri = f"sqlite:///{Path('runs.db').absolute()}"
    for epochs in (1, 2):
        run = fit(logger := MLFlowLogger(tracking_uri=uri, artifact_location=Path("files").absolute()), epochs, "last")
    assert history(logger) == [(0, 1), (1, 0)]
    assert run.checkpoint_callback.dirpath == os.path.abspath(f"{logger.name}/{logger.run_id}/checkpoints")


@pytest.mark.processes
def test_the_parent_of_forked_ranks_knows_the_run():
    for epochs in (1, 2):
        fit(logger := make(), epochs, "last", strategy="ddp_fork", devices=2)
    assert history(logger) == [(0, 1), (1, 0)] and len(all_runs()) == 1


@on_ranks(2)
def test_ranks_share_a_run_and_a_sharded_checkpoint_is_uploaded_whole(world_size):
    os.environ.update(offline_variables(Path.cwd()))
    for epochs in (1, 2):
        logger, strategy = make(log_model=True), FSDPStrategy(state_dict_type="sharded")
        run = trainer(logger=logger, strategy=strategy, devices=2, max_epochs=epochs, enable_checkpointing=True)
        run.fit(model := Net(), loader(), ckpt_path="last")
        run.strategy.barrier()
    assert len(set(run.strategy.gather_objects((logger.name, logger.version), "comparing"))) == 1
    weights = whole(model.state_dict())
    if run.is_global_zero:
        assert len(all_runs()) == 1
        uploaded = Net.load_from_checkpoint(next(artifacts(logger).rglob("epoch=1*.ckpt")))
        torch.testing.assert_close(dict(uploaded.state_dict()), dict(weights), rtol=0, atol=0)
    else:
        assert "mlflow" not in sys.modules
