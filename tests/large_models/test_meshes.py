"""hsdp and tensor parallelism on four ranks, against one process."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import torchere as pl
from torchere.batches.nesting import local_part
from torchere.plugins.io.shares import gathered
from torchere.strategies import HSDPStrategy, ModelParallelStrategy
from torchere.testing import check_plugin

from jobs import on_ranks
from large import (
    STRATEGIES,
    Block,
    Blocks,
    LanguageModel,
    SplitNet,
    alone,
    assert_weights,
    check_checkpoints_travel,
    check_exact_resume,
    check_one_answer,
    on_all,
    seeded,
    texts,
    whole_weights,
)
from reference import Net, adam, loader, plain_loop

pytestmark = pytest.mark.large_models
MESHES = ("hsdp", "2x2", "tensor")


@on_ranks(4, each=MESHES)
def test_one_answer(world, strategy):
    check_one_answer(strategy)


@on_ranks(4, each=MESHES[:2])
def test_exact_resume(world, strategy):
    check_exact_resume(strategy)


@on_ranks(4, each=MESHES[:2])
def test_the_kit(world, strategy):
    outcomes = check_plugin(STRATEGIES[strategy], accelerator="cpu", devices=world, precision="16-mixed")
    assert set(outcomes.values()) == {None}


@on_ranks(4)
def test_any_strategy_loads_their_checkpoints(world):
    whole_file = ModelParallelStrategy(2, 2, save_distributed_checkpoint=False)
    sharded_hsdp = HSDPStrategy(2, state_dict_type="sharded")
    check_checkpoints_travel(["ddp", "2x2", "hsdp", "tensor", "fsdp_sharded_files", whole_file, sharded_hsdp, "2x2"])


@on_ranks(4, each=("fsdp_sharded_files", "2x2"))
def test_a_hook_reads_and_changes_a_sharded_checkpoint(world, strategy):
    class Reading(SplitNet):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["copy"] = self.net[0].weight.detach().clone()

        def on_load_checkpoint(self, checkpoint):
            self.seen = [gathered(checkpoint["copy"]), gathered(checkpoint["state_dict"]["net.0.weight"]).clone()]
            checkpoint["state_dict"]["net.0.weight"].zero_()

    (run := on_all(strategy)).fit(saved := Reading(), loader())
    run.save_checkpoint("read.ckpt")
    on_all(strategy).fit(model := Reading(), loader(), ckpt_path="read.ckpt")
    weights = whole_weights(saved)
    assert all(torch.equal(seen, weights["net.0.weight"]) for seen in model.seen)
    assert_weights(model, weights | {"net.0.weight": 0 * weights["net.0.weight"]}, 0)


@on_ranks(4)
def test_what_each_rank_holds(world):
    for strategy, copies in (("hsdp", 2), ("2x2", 1), ("tensor", 1)):
        (run := on_all(strategy)).fit(model := SplitNet(), loader())
        assert run.strategy.agree([local_part(model.net[0].weight).numel()]) == [32 * copies]
    first, second, third, fourth = run.strategy.gather_objects(run.strategy.data_parallel_rank)
    assert first == second == third == fourth == 0 and model.device_mesh["tensor_parallel"].size() == 4
    assert model.net[0].weight.device_mesh == model.device_mesh["tensor_parallel"]


@on_ranks(4, each=("blocks", "root", "module", "foreach"))
def test_a_module_that_applies_fsdp_itself(world, how):
    class Model(Blocks):
        def configure_model(self):
            super().configure_model()
            chosen = {"blocks": [*self.net[1:3], self.net], "root": [self.net], "module": [self], "foreach": []}[how]
            for part in chosen if self.device_mesh is not None else ():
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    make = partial(Model, partial(torch.optim.Adam, lr=0.01, foreach=how == "foreach"))
    alone(gradient_clip_val=0.1).fit(expected := seeded(make), loader(8))
    for strategy, size in (("2x2", 4), ("tensor", 8)):
        (run := on_all(strategy, gradient_clip_val=0.1)).fit(model := seeded(make), loader(size))
        assert_weights(model, expected)
        # configure_model could not split it twice.
        assert run.test(model, loader(5), verbose=False) == [
            pytest.approx(alone().test(expected, loader(5), verbose=False)[0], abs=1e-5)
        ]


@on_ranks(4, each=("2x2", "tensor"))
def test_sequence_parallelism(world, strategy):
    class Model(pl.Module):
        def __init__(self):
            super().__init__()
            self.block = Block()

        def configure_model(self):
            if self.device_mesh is not None:
                plan = {
                    "norm": SequenceParallel(),
                    "up": ColwiseParallel(input_layouts=Shard(1)),
                    "down": RowwiseParallel(output_layouts=Replicate()),
                }
                parallelize_module(self.block, self.device_mesh["tensor_parallel"], plan)

        def training_step(self, batch, batch_idx):
            mesh, block = self.device_mesh and self.device_mesh["tensor_parallel"], self.block
            own = batch.chunk(mesh.size(), 1)[mesh.get_local_rank()] if mesh else batch
            return (block.down(block.up(block.norm(own)).tanh()) - batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5, momentum=0.5)

    data = torch.randn(7, 4, 4, generator=torch.Generator().manual_seed(0))
    alone(gradient_clip_val=0.3).fit(expected := seeded(Model), torch.utils.data.DataLoader(data, 4))
    run = on_all(strategy, gradient_clip_val=0.3, accumulate_grad_batches=2)
    run.fit(model := seeded(Model), torch.utils.data.DataLoader(data, 2 // run.strategy.data_parallel_size))
    assert_weights(model, expected)


@on_ranks(4, each=("fsdp", "hsdp", "model_parallel"))
def test_activation_checkpointing_by_layer_class(world, name):
    alone().fit(expected := seeded(Blocks), loader(8, 16))
    sizes = {"hsdp": {"shard_group_size": 2}, "model_parallel": {"tensor_parallel_size": 2}}.get(name, {})
    run = on_all(pl.StrategyRegistry.get(name, activation_checkpointing_policy={Block}, **sizes))
    Block.calls = 0
    run.fit(model := seeded(Blocks), loader(8 // run.strategy.data_parallel_size, 16))
    assert Block.calls == 2 * 2 * 2  # Two updates, two blocks, and each of them twice.
    assert_weights(model, expected)


@on_ranks(4, each=("llama", "qwen3", "phi3"))
def test_a_hugging_face_model_is_split_by_its_own_plan(world, kind):
    options = {"gradient_clip_val": 0.5, "num_sanity_val_steps": 0}
    alone(**options).fit(expected := LanguageModel(kind), texts(11, 8), texts(3, 1))
    layer = type(expected.model.model.layers[0])
    run = on_all(
        ModelParallelStrategy(2, 2, activation_checkpointing_policy=layer), accumulate_grad_batches=2, **options
    )
    run.fit(model := LanguageModel(kind), texts(11, 2), texts(3, 1))
    assert_weights(model, expected)
    assert model.generated == expected.generated[run.strategy.data_parallel_rank :: 2]
    for layer in (model.model.model.layers[0].self_attn.o_proj, model.model.lm_head):
        assert local_part(layer.weight).numel() == layer.weight.numel() // 4


@on_ranks(4)
def test_what_cannot_be_split(world):
    with pytest.raises(
        pl.ConfigurationError, match=r"tensor_parallel_size=4 by its own plan.*num_key_value_heads is 2"
    ):
        on_all("tensor").fit(LanguageModel(), texts(4, 2))
    with pytest.warns(match="No layer of Net is split") if dist.get_rank() == 0 else torch.enable_grad():
        on_all("2x2").fit(model := Net(optimizer=adam), loader(2))
    assert_weights(model.net, plain_loop(loader(4), optimizer=adam))
    with pytest.raises(pl.ConfigurationError, match="sharded this Net in another layout"):
        on_all("fsdp").test(model, loader())


@on_ranks(4)
def test_ranks_that_were_built_differently_start_from_rank_zeros_weights(world):
    on_all("2x2", limit_train_batches=0).fit(model := seeded(Blocks, dist.get_rank()), loader())
    assert_weights(model, whole_weights(seeded(Blocks)), 0)


@on_ranks(4, each=("hsdp", "2x2"))
def test_a_model_from_the_meta_device_equals_one_that_was_built_whole(world, strategy):
    class Untied(Blocks):
        def __init__(self):
            Net.__init__(self, optimizer=adam)
            self.net = nn.Sequential(nn.Linear(4, 4), Block(), Block(), nn.Linear(4, 2))

    alone().fit(expected := seeded(Untied), [next(iter(loader(8, 8)))])
    run = on_all(strategy)
    with run.init_module(empty_init=True):
        model = seeded(Untied)
    assert all(parameter.is_meta for parameter in model.parameters())
    run.fit(model, loader(8 // run.strategy.data_parallel_size, 8))
    assert_weights(model, expected)
