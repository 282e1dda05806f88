"""Meta tensors, safetensors, LoRA, exports and float8, on two ranks with the real libraries."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchere as pl
from torchere.batches.nesting import local_part
from torchere.plugins import Float8Precision
from torchere.strategies import DeepSpeedStrategy, FSDPStrategy
from torchere.testing import check_plugin
from torchere.utilities import load_weights

from jobs import on_ranks
from large import (
    LanguageModel,
    alone,
    assert_weights,
    needs,
    on_all,
    seeded,
    texts,
    tiny_model,
    whole_weights,
    with_lora,
)
from reference import Net, loader, sgd

pytestmark = pytest.mark.large_models
SHARDING = ("fsdp", "tensor", "deepspeed_stage_3")
ALL = (
    "ddp",
    "ddp_zero1",
    "ddp_sharded",
    "fsdp_sharded_files",
    "hsdp",
    "tensor",
    "deepspeed_stage_2",
    "deepspeed_stage_3",
)


def on_rank_zero(action):
    if dist.get_rank() == 0:
        action()
    dist.barrier()


@on_ranks(2, each=ALL)
def test_lora_trains_generates_resumes_and_is_exported(world, strategy):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    class Model(LanguageModel):
        exclude_frozen_parameters = True

        def on_validation_epoch_end(self):
            self.sample = self.continuation(texts(1, 1).dataset)

    make, prompts = partial(Model, lora=True), texts(5, 1)
    options = {"gradient_clip_val": 0.5, "num_sanity_val_steps": 0}
    alone(max_epochs=2, **options).fit(expected := make(), texts(9, 4), prompts)
    assert len({len(tokens) for tokens in expected.generated}) > 1  # So the ranks end their texts at different times.

    run = on_all(strategy, **options)
    rank, size = run.strategy.data_parallel_rank, run.strategy.data_parallel_size
    run.fit(make(), texts(9, 4 // size), prompts)
    run.save_checkpoint("half.ckpt")
    assert all("lora_" in name for name in torch.load("half.ckpt")["state_dict"])
    (run := on_all(strategy, max_epochs=2, **options)).fit(
        model := make(), texts(9, 4 // size), prompts, ckpt_path="half.ckpt"
    )
    assert_weights(model, expected)
    assert (model.generated, model.sample) == (expected.generated[5:][rank::size], expected.sample)

    run.save_pretrained("adapters")
    run.save_pretrained("merged", merge_adapters=True)
    assert_weights(model, expected)
    assert {"adapter_model.safetensors", "adapter_config.json"} <= set(os.listdir("adapters"))
    tokens = prompts.dataset
    for opened in (
        PeftModel.from_pretrained(seeded(tiny_model), "adapters"),
        AutoModelForCausalLM.from_pretrained("merged"),
    ):
        torch.testing.assert_close(opened(tokens).logits, expected.model(tokens).logits, rtol=0, atol=1e-4)


@on_ranks(2, each=("fsdp_sharded_files", "deepspeed_stage_1", "deepspeed_stage_3"))
def test_a_whole_model_with_tied_weights_is_exported(world, strategy):
    from transformers import AutoModelForCausalLM

    alone().fit(expected := LanguageModel("gpt2"), texts(7, 4))
    (run := on_all(strategy)).fit(LanguageModel("gpt2"), texts(7, 2))
    run.save_pretrained("model")
    assert_weights(AutoModelForCausalLM.from_pretrained("model"), expected.model)


@on_ranks(2, each=SHARDING)
def test_each_rank_reads_its_share_of_safetensors(world, strategy):
    class Model(LanguageModel):
        exclude_frozen_parameters = True

        def __init__(self):
            pl.Module.__init__(self)
            load_weights(base := tiny_model(tie_word_embeddings=True), "base")
            self.model, self.generated = with_lora(base), []

    on_rank_zero(lambda: tiny_model(tie_word_embeddings=True).save_pretrained("base", max_shard_size="4KB"))
    assert len(os.listdir("base")) > 5
    run = on_all(strategy, num_sanity_val_steps=0)
    with run.init_module(empty_init=True):
        model = Model()
    assert all(parameter.is_meta for parameter in model.parameters() if parameter.ndim > 1)
    run.validate(model, texts(2, 1), verbose=False)
    expected, first = Model(), whole_weights(model)
    assert all(value.any() == ("lora_B" not in name) for name, value in first.items())
    expected.load_state_dict({name: value for name, value in first.items() if "lora_A" in name}, strict=False)
    assert_weights(model, expected, 0)

    alone().fit(expected, texts(8, 4))
    run.fit(model, texts(8, 4 // run.strategy.data_parallel_size))
    assert_weights(model, expected)
    run.save_checkpoint("lora.ckpt")
    with (run := on_all(strategy)).init_module(empty_init=True):
        again = Model.load_from_checkpoint("lora.ckpt")
    assert all(parameter.is_meta for parameter in again.parameters() if parameter.ndim > 1)
    run.validate(again, texts(2, 1), verbose=False)
    assert_weights(again, expected)


@on_ranks(2, each=SHARDING)
def test_a_hugging_face_model_is_initialised_as_its_class_does(world, strategy):
    with (run := on_all(strategy)).init_module(empty_init=True):
        model = LanguageModel("llama", hidden_size=64)
    run.validate(model, texts(2, 1), verbose=False)
    weights = whole_weights(model)
    assert 0.25 < weights["model.model.layers.1.mlp.up_proj.weight"].std() < 0.35
    assert not weights["model.model.embed_tokens.weight"][0].any()  # The padding token's row.
    assert local_part(model.model.lm_head.weight).numel() == 32 * 64 // world


@on_ranks(2, each=("full", "sharded", "safetensors"))
def test_a_checkpoint_fills_layers_that_have_no_initialiser(world, kind):
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.norm = nn.Parameter(torch.randn(5, 4)), nn.BatchNorm1d(5)

        def forward(self, inputs):
            return self.norm(inputs @ self.weight.T)[:, :2]

    def make():
        model = Net()
        model.net = nn.Sequential(Plain())
        return model

    (run := on_all(FSDPStrategy(state_dict_type=kind.replace("safetensors", "full")))).fit(saved := make(), loader())
    run.save_checkpoint(path := "saved.ckpt")
    if kind == "safetensors":
        from safetensors.torch import save_file

        on_rank_zero(lambda: save_file(torch.load("saved.ckpt")["state_dict"], "saved.safetensors"))
        path = "saved.safetensors"
    expected = run.test(saved, loader(), verbose=False)
    for strategy in ("fsdp", "deepspeed_stage_3", "ddp"):
        with torch.device("meta"):
            first, second, third = make(), make(), make()
        assert on_all(strategy).test(first, loader(), ckpt_path=path, verbose=False) == [pytest.approx(expected[0])]
        load_weights(second, path)
        assert on_all(strategy).test(second, loader(), verbose=False) == [pytest.approx(expected[0])]
        with pytest.raises(pl.ConfigurationError, match=r"net.0.weight was built on the meta device.*reset_parameters"):
            on_all(strategy).test(third, loader())


@on_ranks(2)
def test_another_base_model_is_noticed(world):
    for strategy in (DeepSpeedStrategy(stage=3, exclude_frozen_parameters=True), "fsdp"):
        model = LanguageModel(lora=True)
        model.exclude_frozen_parameters = strategy == "fsdp"
        (run := on_all(strategy)).fit(model, texts(4, 2))
        run.save_checkpoint("lora.ckpt")
        assert_weights(LanguageModel.load_from_checkpoint("lora.ckpt"), model, 0)
        with pytest.raises(pl.CheckpointError, match=r"leaves out the frozen weights.*has other values for model"):
            on_all(strategy).validate(LanguageModel(lora=True, seed=1), texts(2, 1), ckpt_path="lora.ckpt")


# float8, emulated


class Wide(Net):
    def __init__(self):
        super().__init__()
        self.net = seeded(
            lambda: nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.Linear(32, 2))
        )

    def configure_model(self):
        if self.device_mesh is not None:
            from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

            parallelize_module(
                self.net, self.device_mesh["tensor_parallel"], {"1": ColwiseParallel(), "3": RowwiseParallel()}
            )


def by_hand(batches, float8):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    net = Wide().net
    if float8:
        config = Float8LinearConfig(emulate=True, round_scales_to_power_of_2=True, pad_inner_dim=True)
        convert_to_float8_training(net, config=config, module_filter_fn=lambda _, name: name in "13")
    optimizer = sgd(net.parameters())
    for inputs, targets in batches:
        optimizer.zero_grad()
        for layer in net:
            with torch.autocast("cpu", torch.bfloat16, enabled=type(layer) is nn.Linear):
                inputs = layer(inputs)
        nn.functional.mse_loss(inputs.float(), targets).backward()
        optimizer.step()
    return net


@on_ranks(2)
def test_float8_is_torchaos_and_says_that_it_is_emulated(world):
    needs("torchao")
    (run := alone(precision="fp8")).fit(model := Wide(), loader(8))
    assert_weights(model.net, by_hand(loader(8), float8=True), 0)
    assert not torch.equal(model.net[1].weight, by_hand(loader(8), float8=False)[1].weight)
    assert "emulated" in run.precision_plugin.remark and type(model.net[1]) is nn.Linear
    with pytest.warns(match="changes nothing in Net") if dist.get_rank() == 0 else torch.enable_grad():
        on_all("ddp", precision="fp8").fit(Net(), loader())


@on_ranks(2, each=("ddp", "fsdp", "tensor", "deepspeed_stage_2", "deepspeed_stage_3"))
def test_float8_under_each_strategy(world, strategy):
    needs("torchao")
    run = on_all(strategy, precision="fp8", accumulate_grad_batches=2)
    run.fit(model := Wide(), loader(4 // run.strategy.data_parallel_size, 20))
    assert_weights(model.net, by_hand(loader(8, 20), float8=True), 0.01)
    run.save_checkpoint("fp8.ckpt")
    expected = alone().test(Wide.load_from_checkpoint("fp8.ckpt"), loader(), verbose=False)
    assert on_all(strategy).test(model, loader(), verbose=False) == [pytest.approx(expected[0])]  # In float32 again.


@on_ranks(2, each=("ddp", "fsdp"))
def test_float8_passes_the_kit(world, strategy):
    """The kit's layers are too narrow for the real kernels, so all of them are emulated."""
    needs("torchao")
    plugin = partial(Float8Precision, layer_filter=lambda layer, name: True)
    assert set(check_plugin(plugin, 0.1, accelerator="cpu", devices=world, strategy=strategy).values()) == {None}
