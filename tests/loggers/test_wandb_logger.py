"""WandbLogger, on wandb's own client in offline mode. The tests read the files that ``wandb sync`` would send."""

import json
import struct
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from hosted_runs import SlowIO, Tracked, best_and_last, fit, offline_variables

import torchere as pl
from torchere.loggers import WandbLogger
from torchere.plugins.io import AsyncCheckpointIO

from reference import Net, loader, trainer


@pytest.fixture(scope="module", autouse=True)
def wandb(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in offline_variables(tmp_path_factory.mktemp("wandb")).items():
            patch.setenv(name, value)
        patch.delenv("WANDB_PROJECT")
        yield (wandb := pytest.importorskip("wandb"))
        wandb.teardown()


@pytest.fixture(autouse=True)
def _finish(wandb):
    yield
    wandb.finish()


def make(**arguments):
    return WandbLogger(save_dir=Path.cwd(), offline=True, **arguments)


def records(kind):
    """Finishes the run. Its file is a header, then blocks of 32 KiB that hold the records in pieces."""
    import_module("wandb").finish()
    record, found = import_module("wandb.proto.wandb_internal_pb2").Record, []
    for path in sorted(Path("wandb").glob("offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime):
        data, at, message = path.read_bytes(), 7, b""
        while (at := at + (-at % 2**15 if -at % 2**15 < 7 else 0)) < len(data):
            _, size, piece = struct.unpack_from("<IHB", data, at)
            message, at = message + data[at + 7 : at + 7 + size], at + 7 + size
            if piece in (1, 4):  # A whole record, or the last piece of one.
                found.append(record.FromString(message))
                message = b""
    return [getattr(each, kind) for each in found if each.HasField(kind)]


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def history():
    return [values(row.item) for row in records("history")]


def scores():
    return [(row["trainer/global_step"], row["score"]) for row in history() if "score" in row]


def run_ids():
    return {run.run_id for run in records("run")}


def test_a_run_holds_what_lightnings_does():
    pytest.importorskip("lightning")
    found = []
    for package in ("torchere", "lightning.pytorch"):
        with pytest.MonkeyPatch.context() as patch:
            Path(package).mkdir()
            patch.chdir(package)
            cls = import_module(f"{package}.loggers").WandbLogger
            logger = cls("größe", Path.cwd(), id="given", project="trials", prefix="a", tags=["b"], group="c")
            logger.log_hyperparams({"sizes": {"width": 2}, "path": Path("data"), "layer": torch.nn.ReLU})
            logger.log_metrics({"loss": torch.tensor(0.5)}, 7)
            logger.log_metrics({"plain": 1})
            config, (run, *_) = dict(logger.experiment.config), records("run")
            rows = [{key: value for key, value in row.items() if key[0] != "_"} for row in history()]
            described = (run.display_name, run.project, run.run_group, list(run.tags), logger.name, logger.version)
            found.append((config, rows, described, records("metric")))
    assert found[0] == found[1] and found[0][1][0] == {"a-loss": 0.5, "trainer/global_step": 7}


def test_resumed_jobs_continue_one_run_in_one_folder(wandb):
    for epochs in (1, 2, 3):
        logger, model = make(), Tracked()
        logger.log_hyperparams({"described": "before fit"}), logger.watch(model, log_freq=1)
        run = fit(logger, epochs, "last", model)
        assert Path(run.checkpoint_callback.dirpath) == Path.cwd() / "lightning_logs" / logger.version / "checkpoints"
        assert dict(wandb.run.config) == {"described": "before fit", "width": 2}
        wandb.finish()
    assert run_ids() == {logger.version} and scores() == [(0, 1), (1, 0), (2, 1)]
    assert any(key.startswith("gradients/weight") for row in history() for key in row)


@pytest.mark.parametrize("arguments", [{"id": "given"}, {"project": "fine-tuning"}, {"resume": "never"}])
def test_a_resume_keeps_to_the_run_that_the_user_chose(wandb, arguments):
    path = fit(earlier := make()).checkpoint_callback.best_model_path
    wandb.finish()
    fit(logger := make(**arguments), 2, path)
    assert logger.version == arguments.get("id", logger.version) != earlier.version and len(run_ids()) == 2


def test_a_run_in_progress_is_used(wandb):
    run = wandb.init(dir=Path.cwd())
    fit(make(experiment=run))
    with pytest.warns(UserWarning, match=f"{run.id}, which is in progress"):
        fit(make())
    assert run_ids() == {run.id} and scores() == [(0, 1), (0, 1)]


@pytest.mark.parametrize(
    ("log_model", "expected"),
    [(True, ["1 best", "last"]), ("all", ["0 best", "last", "1 best", "last", "last"])],
)
def test_checkpoints_are_uploaded_once_they_are_written(log_model, expected):
    fit(logger := make(log_model=log_model), 3, callbacks=best_and_last(), plugins=AsyncCheckpointIO(SlowIO()))
    found = []
    for artifact in records("artifact"):
        assert (artifact.name, artifact.type) == (f"model-{logger.version}", "model") and "latest" in artifact.aliases
        (entry,), metadata = artifact.manifest.contents, json.loads(artifact.metadata)
        name = metadata["original_filename"].removesuffix(".ckpt").removeprefix("epoch=")
        found.append(f"{name} best" if "best" in artifact.aliases else name)
        assert entry.path == "model.ckpt" and metadata["score"] == abs(torch.load(entry.local_path)["epoch"] - 1)
    assert found == expected


def test_shards_go_with_their_checkpoint():
    """These files and this object stand in for a sharded run and its ModelCheckpoint."""
    for name in ("a.ckpt", "a.ckpt.0123abcd.shards/part", "b.ckpt.0123abcd.shards/part"):
        Path(name).parent.mkdir(exist_ok=True), Path(name).write_text(name)
    make(log_model="all", checkpoint_name="mine").after_save_checkpoint(SimpleNamespace(best_model_path=Path("a.ckpt")))
    (artifact,) = records("artifact")
    assert artifact.name == "mine"
    assert {entry.path for entry in artifact.manifest.contents} == {"model.ckpt", "a.ckpt.0123abcd.shards/part"}


def test_media(monkeypatch):
    """An empty module stands in for soundfile, which wandb imports, but does not use for a file."""
    monkeypatch.setitem(sys.modules, "soundfile", ModuleType("soundfile"))
    pytest.importorskip("PIL")
    Path("sound.wav").write_bytes(b"RIFF"), Path("clip.mp4").write_bytes(b"clip")
    logger = make()
    logger.log_image("images", [np.zeros((4, 4, 3), np.uint8)] * 2, 5, caption=["one", "zwölf"])
    logger.log_audio("audios", ["sound.wav"], caption=["noise"])
    logger.log_video("videos", ["clip.mp4"], format=["mp4"])
    logger.log_table("table", ["a"], [[1], [2]])
    logger.log_text("text", columns=["a"], data=[["word"]], step=6)
    with pytest.raises(TypeError, match="takes a list"):
        logger.log_image("images", "one.png")
    with pytest.raises(pl.ConfigurationError, match=r"caption='ab'.*list of 2"):
        logger.log_image("images", [1, 2], caption="ab")
    images, audios, videos, table, text = history()
    assert images["images.captions"] == ["one", "zwölf"] and images["trainer/global_step"] == 5
    assert (audios["audios.count"], videos["videos.count"], table["table.nrows"], text["text.nrows"]) == (1, 1, 2, 1)


def test_artifacts_are_fetched_through_the_run_or_the_api(wandb, monkeypatch):
    """A stand-in answers for the server, because the client refuses these calls offline."""

    def fetch(source):
        return lambda name, type: SimpleNamespace(download=lambda root: f"{source} {name} {type} {root}")

    monkeypatch.setattr(wandb, "Api", lambda: SimpleNamespace(artifact=fetch("api")))
    assert WandbLogger.download_artifact("a:v0", Path("out"), "model") == "api a:v0 model out"
    monkeypatch.setattr((logger := make()).experiment, "use_artifact", fetch("run"))
    assert logger.download_artifact("a:v0") == "run a:v0 None None"
    assert logger.download_artifact("a:v0", use_artifact=False) == "api a:v0 None None"
    assert logger.use_artifact("a:v0", "model").download("here") == "run a:v0 model here"


def test_other_ranks_start_no_run(wandb, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    logger = make(id="given")
    logger.log_hyperparams({"a": 1}), logger.log_metrics({"a": 1}), logger.log_image("a", [None]), logger.watch(Net())
    logger.experiment.config.update({"b": 1}), logger.finalize("success")
    assert wandb.run is None and not Path("wandb").exists()


@pytest.mark.processes
@pytest.mark.parametrize(("strategy", "parent_starts"), [("ddp_spawn", True), ("ddp_fork", False)])
def test_ranks_and_their_parent_share_a_run(strategy, parent_starts):
    logger = make(log_model=True)
    assert not parent_starts or logger.experiment
    fit(logger, 2, strategy=strategy, devices=2)
    trainer(logger=logger).test(Net(), loader(), verbose=False)
    assert run_ids() == {logger.version} and scores() == [(0, 1), (1, 0)] and "test_loss" in history()[-1]
    assert [artifact.name for artifact in records("artifact")].count(f"model-{logger.version}") == 1
