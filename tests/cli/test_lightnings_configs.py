"""Configs and checkpoints that the real Lightning wrote."""

import importlib.util
import sys
from pathlib import Path
from unittest import mock

import cli_program
import pytest
import torch
import yaml
from cli_helpers import DEFAULTS, assert_same_weights, command

from torchere.callbacks import ModelCheckpoint
from torchere.cli import LightningArgumentParser
from torchere.cli.class_paths import built_in_classes
from torchere.loggers import CSVLogger

from jobs import PYTHON, run

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::jsonargparse")

CONFIG = """
seed_everything: 7
model: {width: 5}
optimizer: {class_path: Adam, init_args: {lr: 1e-2}}
lr_scheduler: {class_path: ReduceLROnPlateau, init_args: {monitor: val_loss, mode: max, patience: 0}}
trainer:
  accelerator: cpu
  max_epochs: 3
  accumulate_grad_batches: 2
  limit_val_batches: 1
  logger: {class_path: TensorBoardLogger, init_args: {save_dir: logs, flush_secs: 5}}
  callbacks:
  - {class_path: ModelCheckpoint, init_args: {monitor: val_loss}}
  - {class_path: EarlyStopping, init_args: {monitor: val_loss}}
  - LearningRateMonitor
  - TQDMProgressBar
"""


@pytest.fixture(scope="module")
def on_lightning():
    """The same program, as a module of Lightning's classes."""
    spec = importlib.util.spec_from_file_location("cli_program_on_lightning", cli_program.__file__)
    with mock.patch.dict("os.environ", FRAMEWORK="lightning.pytorch"):
        spec.loader.exec_module(module := sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec)))
    return module


def lightning_command(program, *words, model):
    return command(*words, model=model, data=program.Samples, cls=program.cli.LightningCLI, trainer_defaults=None)


@pytest.mark.processes
@pytest.mark.lightning_trainer
@pytest.mark.filterwarnings("ignore")
def test_a_config_that_lightning_saved_gives_its_weights(on_lightning):
    expected = lightning_command(on_lightning, "fit", "--config", CONFIG, model=on_lightning.Regressor).model
    words = [cli_program.__file__, "fit", "--config", "logs/lightning_logs/version_0/config.yaml"]
    assert "Lightning's modules: []" in run(PYTHON, *words).output
    assert_same_weights(torch.load("weights.pt"), expected)
    Path("weights.pt").unlink()
    run(PYTHON, "-m", "torchere", "run", *words, FRAMEWORK="lightning.pytorch")
    assert_same_weights(torch.load("weights.pt"), expected)


@pytest.mark.lightning_trainer
@pytest.mark.filterwarnings("ignore")
def test_a_checkpoint_that_lightning_saved_builds_its_injected_objects(on_lightning):
    flags = ["--model.activation=torch.nn.ELU", "--model.shape.width=3", "--trainer", yaml.dump(DEFAULTS)]
    cli = lightning_command(on_lightning, "fit", *flags, model=on_lightning.Injected)
    cli.trainer.save_checkpoint("model.ckpt")
    model = cli_program.Injected.load_from_checkpoint("model.ckpt")
    assert (type(model.net[1]), model.shape.width, model.sizes) == (torch.nn.ELU, 3, (1, 2))
    assert_same_weights(model, cli.model)


REQUIRED = {
    "callbacks": {
        "BackboneFinetuning": {},
        "BatchSizeFinder": {},
        "DeviceStatsMonitor": {},
        "EMAWeightAveraging": {},
        "GradientAccumulationScheduler": {"scheduling": {1: 2}},
        "LambdaCallback": {},
        "LearningRateFinder": {},
        "OnExceptionCheckpoint": {"dirpath": "."},
        "RichModelSummary": {},
        "RichProgressBar": {},
        "SpikeDetection": {},
        "StochasticWeightAveraging": {"swa_lrs": 0.1},
        "Timer": {"duration": "00:01:00:00", "interval": "epoch"},
        "WeightAveraging": {},
    },
    "loggers": {"CSVLogger": {"save_dir": "."}, "MLFlowLogger": {}, "WandbLogger": {"offline": True, "group": "1"}},
    "profilers": {"AdvancedProfiler": {}, "PyTorchProfiler": {}, "SimpleProfiler": {}},
    "strategies": {
        "DDPStrategy": {"find_unused_parameters": True},
        "DeepSpeedStrategy": {"config": {"zero_optimization": {"stage": 3}}},
        "FSDPStrategy": {},
        "ModelParallelStrategy": {"data_parallel_size": 2},
        "SingleDeviceStrategy": {},
    },
}


@pytest.mark.parametrize(("package", "name"), [(package, name) for package in REQUIRED for name in REQUIRED[package]])
def test_every_argument_that_lightning_prints_of_a_class_is_taken(package, name, on_lightning):
    theirs, ours = on_lightning.cli.LightningArgumentParser(), LightningArgumentParser(exit_on_error=False)
    theirs.add_subclass_arguments(getattr(getattr(on_lightning.pl, package), name), "it", fail_untyped=False)
    spec = {"class_path": f"lightning.pytorch.{package}.{name}", "init_args": REQUIRED[package][name]}
    printed = theirs.dump(theirs.parse_object({"it": spec}), skip_unset=False)
    ours.add_subclass_arguments(cls := built_in_classes()[name], "it", fail_untyped=False)
    assert type(ours.instantiate(ours.parse_string(printed)).it) is cls


@pytest.mark.parametrize("mode", ["yaml", "omegaconf"])
def test_paths_are_translated_in_flags_and_nested_files_but_not_in_text(mode):
    path = "lightning.pytorch.callbacks.model_checkpoint.ModelCheckpoint"
    Path("lightning.yaml").write_text(f"callbacks: [{path}]\nenable_checkpointing: true")
    flags = ["--trainer.logger", "pytorch_lightning.loggers.CSVLogger", "--trainer.logger.save_dir=."]
    cli = command("--trainer=lightning.yaml", *flags, f"--model.note={path}", parser_kwargs={"parser_mode": mode})
    assert (type(cli.trainer.logger), type(cli.trainer.checkpoint_callback)) == (CSVLogger, ModelCheckpoint)
    assert cli.model.hparams.note == path


def test_a_pruning_method_is_saved_as_its_name():
    cli = command("--trainer.callbacks=ModelPruning", "--trainer.callbacks.pruning_fn=l1_unstructured")
    assert "pruning_fn: l1_unstructured" in cli.parser.dump(cli.config)


def test_a_later_config_may_put_a_default_back():
    flags = ["--trainer.strategy=DDPStrategy", "--trainer.strategy.static_graph=true"]
    assert command(*flags).trainer.strategy.ddp_kwargs["static_graph"]
    assert "static_graph" not in command(*flags, "--trainer.strategy.static_graph=false").trainer.strategy.ddp_kwargs


def test_deepspeeds_keywords_reach_its_config():
    parser = LightningArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(built_in_classes()["DeepSpeedStrategy"], "it", fail_untyped=False)
    given = parser.parse_args(["--it=DeepSpeedStrategy", "--it.stage=3", "--it.allgather_bucket_size=1000"])
    assert parser.instantiate(given).it.config["zero_optimization"] == {"stage": 3, "allgather_bucket_size": 1000}
