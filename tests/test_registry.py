import pytest
import torch

import torchere as pl
from torchere.accelerators import CPUAccelerator, MPSAccelerator
from torchere.plugins import MixedPrecision, TorchCheckpointIO
from torchere.strategies import DataParallelStrategy, DDPStrategy, SingleDeviceStrategy

from reference import Net, loader, trainer
from user_plugins import BrainFloatHost, Counting, RoundedInputs


def test_built_ins_are_registered(registry):
    assert registry.available_accelerators() == ["cpu", "cuda", "gpu", "mps", "tpu", "xpu"]
    assert {"single_device", "dp", "ddp", "ddp_spawn", "ddp_fork", "ddp_notebook"} <= {*registry.available_strategies()}
    assert {"32-true", "64-true", "16-mixed", "bf16-mixed", "16-true", "bf16-true"} <= {
        *registry.available_precisions()
    }
    assert 16 in registry and "bf16" in registry and "nothing" not in registry


def test_get_builds_a_new_instance_with_overrides(registry):
    @registry.register("my_ddp", description="DDP with small buckets", bucket_cap_mb=1)
    class MyDDP(DDPStrategy): ...

    first, second = registry.get("my_ddp"), registry.get("my_ddp", bucket_cap_mb=2)
    assert type(first) is MyDDP and first is not second
    assert (first.ddp_kwargs["bucket_cap_mb"], second.ddp_kwargs["bucket_cap_mb"]) == (1, 2)
    assert first.strategy_name == "my_ddp"
    assert registry.entry("my_ddp").description == "DDP with small buckets"


def test_duplicates_need_override_and_aliases_follow(registry):
    with pytest.raises(pl.ConfigurationError, match=r"already names.*override=True"):
        registry.register("16-mixed", RoundedInputs)
    registry.register("16-mixed", RoundedInputs, override=True)
    assert type(trainer(precision=16).precision_plugin) is RoundedInputs
    registry.remove("16-mixed")
    assert "16-mixed" not in registry and 16 not in registry


def test_a_class_lists_its_own_names(registry):
    class Twice(Counting):
        @classmethod
        def register_strategies(cls, registry):
            registry.register("from_0", cls)
            registry.register("from_7", cls, start=7)

    Twice.register_strategies(registry)
    assert (registry.get("from_0").steps, registry.get("from_7").steps) == (0, 7)


@pytest.mark.parametrize("thing", [int, Counting(), "dp"])
def test_only_plugin_classes_can_be_registered(registry, thing):
    with pytest.raises(pl.ConfigurationError, match="Pass a subclass"):
        registry.register("thing", thing)


@pytest.mark.parametrize("way", ["names", "instances", "plugins", "accelerator"])
def test_user_plugins_resolve_alike_however_they_are_given(registry, way):
    registry.register("host", BrainFloatHost)
    registry.register("counting", Counting)
    registry.register("my-bf16", RoundedInputs)
    arguments = {
        "names": {"accelerator": "host", "strategy": "counting", "precision": "my-bf16"},
        "instances": {"accelerator": BrainFloatHost(), "strategy": Counting(), "precision": RoundedInputs()},
        "plugins": {"accelerator": "auto", "plugins": [BrainFloatHost(), "counting", RoundedInputs()]},
        "accelerator": {"accelerator": BrainFloatHost(RoundedInputs(), Counting())},
    }[way]
    run = trainer(**arguments)
    run.fit(Net(), loader())
    assert type(run.accelerator) is BrainFloatHost and run.precision == "my-bf16" and run.strategy.steps == 6
    assert run.strategy is run.accelerator.training_type_plugin
    assert run.precision_plugin is run.accelerator.precision_plugin


def test_an_accelerator_decides_what_an_alias_means():
    assert trainer(accelerator=BrainFloatHost(), precision=16).precision == "bf16-mixed"
    assert trainer(precision=16).precision == "16-mixed"


def test_a_registered_subclass_does_not_become_the_automatic_choice(registry):
    registry.register("a_host", BrainFloatHost)
    assert type(trainer(accelerator="auto", devices=1).accelerator) is not BrainFloatHost


def test_automatic_choices_are_printed_in_one_line_with_reasons(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    pl.Trainer()
    assert capsys.readouterr().err == (
        "accelerator=cpu (auto: no GPU found), strategy=single_device (auto: one device), "
        "devices=1, precision=32-true\n"
    )
    assert pl.Trainer(devices=2).strategy.strategy_name == "ddp"


@pytest.mark.parametrize(("devices", "count"), [(2, 2), ("2", 2), ("0,1,2", 3), ("0,", 1), ((0, 1), 2), (-1, 1)])
def test_ways_to_give_devices(devices, count):
    assert trainer(strategy="dp", devices=devices).num_devices == count


@pytest.mark.parametrize("cls", [SingleDeviceStrategy, DataParallelStrategy, DDPStrategy])
def test_every_training_type_has_the_common_interface(cls):
    storage = TorchCheckpointIO()
    strategy = trainer(strategy=cls(checkpoint_io=storage)).strategy
    assert type(pl.StrategyRegistry.get(strategy.strategy_name)) is cls
    assert (strategy.global_rank, strategy.local_rank, strategy.node_rank, strategy.world_size) == (0, 0, 0, 1)
    assert strategy.checkpoint_io is storage and strategy.root_device == torch.device("cpu")


def test_model_to_device_moves_to_the_root_device():
    strategy, model = SingleDeviceStrategy("meta"), Net()
    strategy.connect(model)
    strategy.model_to_device()
    assert model.device.type == "meta"


def test_parallel_devices_are_kept_and_choose_the_accelerator():
    assert pl.Trainer(strategy=DataParallelStrategy(parallel_devices=["cpu"] * 3)).num_devices == 3


class PretendMPS(MPSAccelerator):
    """A stand-in that claims a device, for the checks that come before any is used."""

    @classmethod
    def auto_device_count(cls):
        return 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"strategy": "dpp"}, r"Unknown strategy 'dpp'. Did you mean 'dp'\? Choose from: ddp, "),
        ({"precision": "bf16-mixd"}, "Did you mean 'bf16-mixed'"),
        ({"precision": 8}, "Unknown precision 8.*16-mixed"),
        ({"accelerator": "cdua"}, "Did you mean 'cuda'"),
        ({"accelerator": "ddp"}, "pass it as strategy='ddp'"),
        ({"strategy": DDPStrategy}, r"Pass an instance: DDPStrategy\(\)"),
        ({"strategy": MixedPrecision()}, "Pass it as precision="),
        ({"plugins": [object()]}, "plugins cannot be"),
        ({"precision": 64, "plugins": [MixedPrecision()]}, "given twice, as 64 and as a NativeMixed"),
        ({"precision": "bf16", "plugins": MixedPrecision("16-mixed")}, "given twice"),
        ({"strategy": "dp", "accelerator": CPUAccelerator(training_type_plugin=Counting())}, "given twice"),
        ({"strategy": DDPStrategy(checkpoint_io=TorchCheckpointIO()), "plugins": TorchCheckpointIO()}, "given twice"),
        ({"strategy": DataParallelStrategy(["cpu"] * 2), "devices": 3}, "Give the devices once"),
        ({"devices": 0}, "give a count"),
        ({"devices": "two"}, "give a count"),
        ({"strategy": "single_device", "devices": 2}, 'uses one device.*strategy="ddp"'),
        ({"strategy": "dp", "num_nodes": 2}, "runs in one process"),
        ({"strategy": "ddp", "num_nodes": 2}, "no launcher started this process.*MASTER_ADDR"),
        ({"strategy": "ddp", "devices": 2, "sync_batchnorm": True}, "SyncBatchNorm needs"),
        ({"precision": MixedPrecision("16-mixed", "cuda")}, "cannot run on the cpu accelerator"),
        ({"accelerator": PretendMPS(), "precision": 64}, "'64-true'.*mps accelerator lacks.*32-true"),
        ({"accelerator": PretendMPS(), "strategy": "ddp"}, "'ddp' cannot run on the mps"),
        ({"accelerator": PretendMPS(), "devices": [1]}, "asks for mps:1, but this process sees 1 such device"),
        ({"max_epochs": 2.5}, "whole number"),
        ({"accumulate_grad_batches": 0}, "1 or more"),
        ({"limit_val_batches": 1.5}, "fraction up to 1.0"),
        ({"gradient_clip_algorithm": "l2"}, "choose from 'norm', 'value'"),
        ({"prefetch_batches": -1}, "0 for none"),
        ({"callbacks": [pl.callbacks.ModelCheckpoint()]}, "enable_checkpointing=False, but"),
        ({"callbacks": [pl.Callback]}, "Pass instances"),
    ],
)
def test_what_cannot_work_is_refused_at_construction(arguments, message):
    with pytest.raises(pl.ConfigurationError, match=message):
        trainer(**arguments)


def test_a_name_and_the_instance_that_it_means_do_not_conflict():
    plugin = MixedPrecision("16-mixed")
    assert trainer(precision=16, plugins=[plugin]).precision_plugin is plugin


@pytest.mark.parametrize("name", ["cuda", "mps", "xpu"])
def test_a_missing_device_is_named(name):
    if pl.StrategyRegistry.get(name).is_available():
        pytest.skip(f"this machine has {name}")
    with pytest.raises(pl.ConfigurationError, match=f"sees no {name} device.*choose from: auto, cpu"):
        trainer(accelerator=name)


@pytest.mark.parametrize("keyword", ["find_unused_params", "mixed_precision"])
def test_ddp_refuses_keywords_that_it_would_ignore(keyword):
    with pytest.raises(pl.ConfigurationError, match=f"does not take {keyword}"):
        DDPStrategy(**{keyword: True})
