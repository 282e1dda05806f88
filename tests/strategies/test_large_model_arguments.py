"""What the strategies for large models refuse before any rank starts."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

import torchere as pl
from torchere.strategies import DeepSpeedStrategy, HSDPStrategy, ModelParallelStrategy, UpdateSettings

from reference import Net, trainer

STAGE = {"zero_optimization": {"stage": 2}}


@pytest.mark.parametrize(
    ("sizes", "expected"), [((), (2, 4)), ((4,), (4, 2)), (("auto", 2), (4, 2)), ((1, 8), (1, 8))], ids=str
)
def test_the_sizes_of_a_mesh(sizes, expected, monkeypatch):
    for name, value in {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "NODE_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    strategy = trainer(strategy=ModelParallelStrategy(*sizes), devices=4, num_nodes=2).strategy
    assert (strategy.data_parallel_size, strategy.tensor_parallel_size) == expected
    assert Net().device_mesh is None and trainer().strategy.device_mesh is None


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: ModelParallelStrategy(3),
            "data_parallel_size=3 times tensor_parallel_size='auto' must be the job's 4",
        ),
        (lambda: ModelParallelStrategy(2, 4), "must be the job's 4 ranks"),
        (lambda: ModelParallelStrategy(0), "data_parallel_size"),
        (lambda: ModelParallelStrategy(pipeline_parallel_size=2), "does not support pipeline parallelism"),
        (lambda: HSDPStrategy(3), "shard_group_size=3 does not divide the job's 4 ranks"),
        (lambda: HSDPStrategy("host"), 'give a number of ranks, or "node"'),
        (lambda: "pipeline", "does not support pipeline parallelism"),
        (lambda: "xla_fsdp", "XLA on several hosts"),
        (lambda: "deepspeed_stage_3_offload_nvme", "offloading to NVMe"),
        (lambda: DeepSpeedStrategy(stage=4), "stage"),
        (lambda: DeepSpeedStrategy(stage=2, offload_parameters=True), "only stage=3"),
        (lambda: DeepSpeedStrategy(stage=3, config=STAGE), 'has "stage": 2'),
        (lambda: DeepSpeedStrategy(offload_optimizer=True, config=STAGE), 'has no "offload_optimizer"'),
        (lambda: DeepSpeedStrategy(config="absent.json"), "Could not read the DeepSpeed config absent.json"),
        (lambda: DeepSpeedStrategy(config={}), '"stage" must be 1, 2 or 3'),
        (lambda: DeepSpeedStrategy(config=STAGE | {"pipeline": {"stages": 2}}), "There is no pipeline parallelism"),
        (lambda: DeepSpeedStrategy(config=STAGE | {"scheduler": {"type": "WarmupLR"}}), "from configure_optimizers"),
        (lambda: DeepSpeedStrategy(config=STAGE | {"gradient_cliping": 1}), '"gradient_cliping": 1, which torchere'),
        (lambda: DeepSpeedStrategy(config=STAGE | {"gradient_clipping": "1"}), "takes a number"),
        (lambda: DeepSpeedStrategy(config=STAGE | {"fp16": {"enabled": "false"}}), "true or false, without quotes"),
        (
            lambda: DeepSpeedStrategy(config={"zero_optimization": {"stage": 3, "reduce_bucket_size": "5e8"}}),
            "a number",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name(make, message):
    with pytest.raises(pl.ConfigurationError, match=re.escape(message)):
        trainer(strategy=make(), devices=4)


@pytest.mark.parametrize(
    ("config", "settings", "both"),
    [
        ({"gradient_accumulation_steps": 4}, {"accumulate_grad_batches": 2}, ": 4, .* accumulate_grad_batches=2"),
        ({"gradient_clipping": 1.0}, {"gradient_clip_val": 0.5}, ": 1.0, .* gradient_clip_val=0.5"),
        ({"gradient_clipping": 1.0}, {"gradient_clip_algorithm": "value"}, "gradient_clip_algorithm='value'"),
        ({"fp16": {"enabled": True}}, {"precision": "bf16-mixed"}, "\"fp16\": .*true.* precision='bf16-mixed'"),
        ({"bf16": {"enabled": False}}, {"precision": "bf16-true"}, "\"bf16\": .*false.* precision='bf16-true'"),
        ({"train_micro_batch_size_per_gpu": 8}, {"batch_size": 4}, ": 8, .* batch_size=4"),
    ],
)
def test_a_setting_that_contradicts_the_trainers_is_refused_with_both(config, settings, both):
    Path("ds.json").write_text(json.dumps(STAGE | config), encoding="utf-8-sig")
    with pytest.raises(pl.ConfigurationError, match=f"ds.json has .*{both}"):
        DeepSpeedStrategy(config="ds.json").check_settings(UpdateSettings(**{"precision": "32-true"} | settings))


@pytest.mark.large_models
def test_the_trainer_compares_its_settings_when_it_is_built():
    if not find_spec("deepspeed"):
        pytest.skip("needs deepspeed")
    config = STAGE | {"gradient_accumulation_steps": 4, "bf16": {"enabled": True}, "gradient_clipping": "auto"}
    trainer(strategy=DeepSpeedStrategy(config=config), accumulate_grad_batches=4, precision="bf16", gradient_clip_val=2)
    with pytest.raises(pl.ConfigurationError, match="accumulate_grad_batches=1"):
        trainer(strategy=DeepSpeedStrategy(config=config), precision="bf16")
    with pytest.raises(pl.ConfigurationError, match=r"deepspeed_stage_1.*precision='64-true'"):
        trainer(strategy="deepspeed_stage_1", precision=64)
