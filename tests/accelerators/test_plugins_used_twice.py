"""Plugins' arguments, and plugins that are given to a second Trainer or model."""

from datetime import timedelta

import pytest
import torch
from torch import nn

import torchere as pl
from torchere.accelerators import CPUAccelerator
from torchere.plugins import HalfPrecision, MixedPrecision, TorchCheckpointIO
from torchere.strategies import DataParallelStrategy, DDPStrategy, FSDPStrategy, SingleDeviceStrategy

from reference import Net, assert_same_weights, fp16, loader, trainer


def test_the_loss_scale_goes_on_only_with_the_same_trainer_and_model():
    plugin, batches = fp16(growth_interval=1), loader(4, 8)
    (first := trainer(precision=plugin)).fit(model := Net(), batches)
    first.max_epochs = 2
    first.fit(model, batches)
    assert plugin.scaler.get_scale() == 1024 * 2**4
    (second := trainer(precision=plugin)).fit(Net(), batches)
    assert second.precision_plugin is plugin and plugin.scaler.get_scale() == 1024 * 2**2
    assert first.precision_plugin.scaler.get_scale() == 1024 * 2**4


def test_each_trainer_keeps_its_own_devices_storage_and_model(tmp_path):
    strategy, storage = DataParallelStrategy(), TorchCheckpointIO()
    (first := trainer(strategy=strategy, devices=3, plugins=storage)).fit(model := Net(), loader(4, 4))
    (second := trainer(strategy=strategy, devices=2)).fit(Net(), loader(4, 8))
    assert (first.num_devices, second.num_devices) == (3, 2) and second.strategy is strategy
    assert first.strategy.checkpoint_io is storage is not strategy.checkpoint_io
    first.save_checkpoint(tmp_path / "first.ckpt")
    assert_same_weights(Net.load_from_checkpoint(tmp_path / "first.ckpt"), model)


def test_an_accelerator_keeps_each_trainers_plugins():
    accelerator = CPUAccelerator()
    runs = [trainer(accelerator=accelerator, precision=precision) for precision in ("64-true", "bf16-mixed")]
    assert [run.precision for run in runs] == ["64-true", "bf16-mixed"]


def test_a_strategy_that_is_in_use_is_refused():
    class Model(Net):
        def on_train_end(self):
            trainer(strategy=self.trainer.strategy)

    with pytest.raises(pl.ConfigurationError, match="SingleDeviceStrategy belongs to a Trainer that is running"):
        trainer().fit(Model(), loader(4, 4))


@pytest.mark.parametrize(
    ("cls", "arguments"),
    [
        (SingleDeviceStrategy, {"device": "gpu"}),
        (SingleDeviceStrategy, {"checkpoint_io": TorchCheckpointIO}),
        (DataParallelStrategy, {"parallel_devices": 2}),
        (DataParallelStrategy, {"parallel_devices": ["cpu", "cuda:0"]}),
        (DataParallelStrategy, {"batch_dim": 0.5}),
        (DataParallelStrategy, {"threaded": "no"}),
        (DDPStrategy, {"timeout": timedelta(0)}),
        (DDPStrategy, {"process_group_backend": "glo"}),
        (DDPStrategy, {"cluster_environment": "slurm"}),
        (DDPStrategy, {"ddp_comm_hook": "fp16"}),
        (DDPStrategy, {"find_unused_parameters": "false"}),
        (DDPStrategy, {"bucket_cap_mb": -1}),
        (FSDPStrategy, {"auto_wrap_policy": "Block"}),
        (FSDPStrategy, {"auto_wrap_policy": [nn.Identity()]}),
        (FSDPStrategy, {"activation_checkpointing_policy": lambda module, recurse, size: True}),
        (FSDPStrategy, {"cpu_offload": "no"}),
        (FSDPStrategy, {"sharding_strategy": "FULL_SHARD"}),
        (FSDPStrategy, {"shard_options": {"mesh": None}}),
        (FSDPStrategy, {"shard_options": {"mp_policy": torch.bfloat16}}),
        (MixedPrecision, {"device": "gpu"}),
        (MixedPrecision, {"scaler": torch.amp.GradScaler}),
        (CPUAccelerator, {"precision_plugin": HalfPrecision}),
    ],
)
def test_a_bad_argument_is_refused_at_construction(cls, arguments):
    with pytest.raises(pl.ConfigurationError, match=rf"{cls.__name__}\({next(iter(arguments))}"):
        cls(**arguments)


def test_nccl_is_refused_on_the_cpu():
    with pytest.raises(pl.ConfigurationError, match='"nccl" cannot run on the cpu'):
        trainer(strategy=DDPStrategy(process_group_backend="nccl"))
