"""The saved config repeats the run, and one rank writes it."""

import os
from pathlib import Path

import pytest
import torch
from cli_helpers import DEFAULTS, assert_same_weights, command

import torchere as pl
from torchere.cli import SaveConfigCallback

from jobs import PYTHON, TESTS, on_ranks, run

CSV = ["--trainer.logger=CSVLogger", "--trainer.logger.save_dir=."]


def test_the_saved_config_repeats_the_run(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "5")
    flags = ["--optimizer=Adam", "--model.note=1e3 über: null", "--trainer.limit_train_batches=1"]
    first = command("fit", *CSV, *flags, "--trainer.callbacks+=LearningRateMonitor")
    monkeypatch.setenv("PL_GLOBAL_SEED", "6")
    saved = Path("lightning_logs/version_0/config.yaml")
    second = command("fit", "--config", saved)
    assert_same_weights(first.model, second.model)
    assert (second.model.hparams.note, second.trainer.global_step) == ("1e3 über: null", 1)
    assert Path("lightning_logs/version_1/config.yaml").read_bytes() == saved.read_bytes()


def test_an_earlier_config_is_kept_unless_it_may_be_overwritten():
    command("validate")
    for flags in ([], ["--model.width=3"]):
        with pytest.raises(RuntimeError, match="holds the config of an earlier run"):
            command("validate", *flags)
    assert "width: 8" in Path("config.yaml").read_text()
    command("validate", "--model.width=3", save_config_kwargs={"overwrite": True})
    assert "width: 3" in Path("config.yaml").read_text()


@pytest.mark.parametrize("logger", [[], CSV], ids=["no logger", "CSV"])
def test_one_command_starts_and_resumes(logger):
    words = ["fit", "--optimizer=SGD", "--ckpt_path=last", "--trainer.enable_checkpointing=true", *logger]
    assert_same_weights(command(*words).model, (again := command(*words)).model)
    assert again.trainer.ckpt_path


def test_parts_from_files_of_their_own_may_stay_apart():
    Path("model.yaml").write_text("width: 3")
    command("validate", "--model=model.yaml", *CSV, save_config_kwargs={"multifile": True})
    assert "width: 3" in Path("lightning_logs/version_0/model.yaml").read_text()


def test_a_subclass_may_save_elsewhere_and_does_so_once():
    stages = []

    class Elsewhere(SaveConfigCallback):
        def save_config(self, trainer, pl_module, stage):
            stages.append(stage)

    options = {"save_config_kwargs": {"save_to_log_dir": False}}
    cli = command("validate", save_config_callback=Elsewhere, **options)
    cli.trainer.validate()
    assert stages == ["validate"] and not Path("config.yaml").exists()
    with pytest.raises(pl.ConfigurationError, match="saved nowhere"):
        command(**options)


@on_ranks(2)
def test_rank_zero_decides_for_ranks_with_other_disks(world_size):
    rank = torch.distributed.get_rank()
    defaults = DEFAULTS | {"strategy": "ddp", "devices": world_size, "default_root_dir": f"disk_{rank}"}
    command("fit", "--optimizer=SGD", trainer_defaults=defaults)
    assert os.path.exists(f"disk_{rank}/config.yaml") == (rank == 0)
    with pytest.raises(RuntimeError, match="holds the config of an earlier run"):
        command("fit", "--optimizer=SGD", trainer_defaults=defaults)


@pytest.mark.processes
@pytest.mark.heavy
def test_spawned_ranks_save_one_config_for_two_calls():
    flags = ["--trainer.strategy=ddp_spawn", "--trainer.devices=2", "--trainer.accelerator=cpu", *CSV]
    run(PYTHON, TESTS / "cli/cli_program.py", "fit", "--optimizer=SGD", "--trainer.max_epochs=1", *flags)
    assert list(Path().rglob("config.yaml")) == [Path("lightning_logs/version_0/config.yaml")]
