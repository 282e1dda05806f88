"""Real DeepSpeed on CPU ranks, against one process."""

import copy
import json
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchere as pl
from torchere.batches.nesting import local_part
from torchere.strategies import DeepSpeedStrategy
from torchere.testing import check_plugin
from torchere.utilities import grad_norm

from jobs import on_ranks
from large import (
    Blocks,
    alone,
    assert_weights,
    check_checkpoints_travel,
    check_exact_resume,
    check_one_answer,
    needs,
    on_all,
    seeded,
    whole_weights,
)
from reference import Net, Stream, adam, dataset, loader, plain_loop, sgd

pytestmark = pytest.mark.large_models
STAGES = [f"deepspeed_stage_{stage}" for stage in (1, 2, 3)]
PRESETS = [*STAGES, *(f"{name}_offload" for name in STAGES)]


@pytest.fixture(autouse=True)
def _deepspeed():
    needs("deepspeed")


@on_ranks(3, each=PRESETS)
def test_one_answer(world, strategy):
    check_one_answer(strategy)


@on_ranks(3, each=PRESETS)
def test_the_kit(world, strategy):
    on_all(strategy)
    precision = "32-true" if strategy.endswith("offload") else "16-mixed"
    assert set(check_plugin(strategy, accelerator="cpu", devices=world, precision=precision).values()) == {None}


@on_ranks(3, each=STAGES[1:])
def test_exact_resume_in_half_precision(world, strategy):
    check_exact_resume(strategy, precision="bf16-true")


@on_ranks(3)
def test_half_precision_weights_keep_float32_copies(world):
    """Each update is far below bfloat16's resolution, and all of them together are not."""

    class Model(pl.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(3))

        def training_step(self, batch, batch_idx):
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 2**-11)

    for strategy in ("deepspeed_stage_1", "deepspeed_stage_3_offload"):
        on_all(strategy, precision="bf16-true").fit(model := Model(), loader(1, 16 * world))
        assert whole_weights(model)["weight"].tolist() == [1 - 2**-7] * 3


@on_ranks(3)
def test_checkpoints_are_plain_and_any_strategy_loads_them(world):
    check_checkpoints_travel([*PRESETS[:3], "fsdp_sharded_files", PRESETS[5], "ddp", PRESETS[4]])
    alone().fit(plain := Net(optimizer=adam), loader(12))
    plain.trainer.save_checkpoint(f"plain{dist.get_rank()}.ckpt")
    found, expected = torch.load("1.ckpt"), torch.load(f"plain{dist.get_rank()}.ckpt")
    for key in ("state_dict", "optimizer_states"):
        torch.testing.assert_close(found[key], expected[key], rtol=0, atol=1e-5)


@on_ranks(3, each=STAGES)
def test_each_rank_holds_only_its_share(world, strategy):
    class Model(Net):
        def configure_optimizers(self):
            assert [parameter.ndim for parameter in self.parameters()] == [2, 1, 2, 1]
            return adam(self.parameters())

        def on_before_optimizer_step(self, optimizer):
            self.norms = grad_norm(self, 2)

    (run := on_all(strategy)).fit(model := Model(), loader(2, 6))
    alone().fit(expected := Model(), loader(6, 6))
    torch.testing.assert_close(model.norms, expected.norms)
    moments = sum(state["exp_avg"].numel() for state in run.optimizers[0].state.values())
    weights = sum(local_part(parameter).numel() for parameter in model.parameters())
    assert run.strategy.agree([moments]) == [58] and moments <= 24
    assert weights == (21 if strategy.endswith("3") else 58)  # With padding.


@on_ranks(3, each=("32-true", "bf16-mixed"))
def test_stage_3_keeps_no_whole_weight_for_the_backward_pass(world, precision):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            self.kept = []
            with torch.autograd.graph.saved_tensors_hooks(lambda t: self.kept.append(t.numel()) or t, lambda t: t):
                return self.loss(batch)

    on_all("deepspeed_stage_3", precision=precision).fit(model := Model(), loader(1, 3))
    assert 0 < max(model.kept) <= 8  # The weights have 32 and 16 elements.


class Branching(Net):
    def __init__(self):
        super().__init__()
        self.spare, self.rare = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        if (first := batch[0][0, 0]) == dataset().tensors[0][3, 0]:
            return None
        return self.loss(batch) * (self.rare if first > 0.5 else 1)


@on_ranks(3, each=[name for name in PRESETS if "3" not in name])
def test_skipped_batches_and_parameters_that_some_ranks_leave_unused(world, strategy):
    for rounds in (1, 2):
        alone(accumulate_grad_batches=world * rounds).fit(expected := Branching(), loader(1))
        on_all(strategy, accumulate_grad_batches=rounds).fit(model := Branching(), loader(1))
        assert_weights(model, expected)
    assert model.spare.item() == 1


@on_ranks(3, each=PRESETS)
def test_streams_that_end_within_an_update_and_weights_that_grow(world, strategy):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "loss_weight": batch[2].item()}

    samples = [(*sample, 1 + index**2) for index, sample in enumerate(dataset(13))]
    alone(accumulate_grad_batches=3 * world).fit(expected := Model(), torch.utils.data.DataLoader(samples))
    own = torch.utils.data.DataLoader(Stream(samples[dist.get_rank() :: world]))
    on_all(strategy, accumulate_grad_batches=3).fit(model := Model(), own)
    assert_weights(model, expected)


@on_ranks(3, each=STAGES)
def test_hooks_that_change_or_freeze_weights(world, strategy):
    import deepspeed

    class Model(Blocks):
        def on_train_batch_start(self, batch, batch_idx):
            self.net[4].requires_grad_(self.global_step != 1)

        def on_train_batch_end(self, *_):
            with deepspeed.zero.GatheredParameters(self.net[0].weight, modifier_rank=0), torch.no_grad():
                self.net[0].weight.mul_(0.9)

    alone().fit(expected := seeded(Model), loader(6, 24))
    on_all(strategy).fit(model := seeded(Model), loader(2, 24))
    assert_weights(model, expected)


@on_ranks(3, each=STAGES)
def test_the_module_serves_later_runs_and_calls(world, strategy):
    expected, batch = plain_loop(loader(6), 2, optimizer=adam), next(iter(loader()))
    model = Net()
    optimizer = adam(model.parameters())
    model.configure_optimizers = lambda: optimizer
    (run := on_all(strategy)).fit(model, loader(2))
    run.test(model, loader(5), verbose=False)
    on_all(strategy).fit(model, loader(2))
    for _ in range(2):
        torch.testing.assert_close(model(batch), expected(batch[0]))
    if strategy != "deepspeed_stage_3":
        assert_weights(pickle.loads(pickle.dumps(model.net)), expected)
        assert_weights(copy.deepcopy(model.net), expected)
        assert not any(map(vars, model.parameters()))


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p.grad is not None):
                moment = self.state[parameter].setdefault("moment", torch.zeros_like(parameter))
                parameter.sub_(self.direction(moment.lerp_(parameter.grad, 0.1)), alpha=group["lr"])

    def direction(self, moment):
        return moment.mul(100).tanh()


class Normalised(Lion):
    def direction(self, moment):
        return moment / moment.norm()


@on_ranks(3)
def test_other_optimizers(world):
    for optimizer in (Lion, partial(torch.optim.Adagrad, initial_accumulator_value=0.1), torch.optim.NAdam):
        on_all("deepspeed_stage_3").fit(model := Net(optimizer=optimizer), loader(2))
        assert_weights(model.net, plain_loop(loader(6), optimizer=optimizer))
    for optimizer in (Normalised, torch.optim.Adafactor):
        with pytest.raises(pl.ConfigurationError, match=r'sees only a share.*Use strategy="ddp_zero1"'):
            on_all("deepspeed_stage_2").fit(Net(optimizer=optimizer), loader())


@on_ranks(3)
def test_what_deepspeed_cannot_follow_is_refused(world):
    class Thawing(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.net[0].requires_grad_(self.global_step > 0)

    class Clamping(Net):
        def on_train_batch_end(self, *_):
            with torch.no_grad():
                self.net[0].weight.clamp_(-0.1, 0.1)

    class Apart(Branching):
        def training_step(self, batch, batch_idx):
            rare = self.rare
            return self.loss(batch) * (rare if self.global_rank else 1)

    class Penalised(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) + sum(parameter.square().sum() for parameter in self.parameters())

    with pytest.raises(pl.ConfigurationError, match=r"a parameter that was empty.*weight_decay"):
        on_all("deepspeed_stage_3").fit(Penalised(), loader(2))
    (model := Thawing()).net[0].requires_grad_(False)
    with pytest.raises(pl.ConfigurationError, match=r"unfrozen or added during fit: net.0.weight"):
        on_all("deepspeed_stage_2").fit(model, loader(2))
    with pytest.raises(pl.ConfigurationError, match=r"net.0.weight was changed in place.*GatheredParameters"):
        on_all("deepspeed_stage_3").fit(Clamping(), loader(2))
    with pytest.raises(pl.RankError, match=r"depend on different parameters \(rare\)"):
        on_all("deepspeed_stage_3").fit(Apart(), loader(2))


@on_ranks(3)
def test_a_users_file(world):
    config = {
        "zero_optimization": {
            "stage": 2,
            "overlap_comm": True,
            "reduce_bucket_size": 2e1,
            "offload_optimizer": {"device": "none"},
        },
        "gradient_clipping": 0.5,
        "gradient_accumulation_steps": "auto",
        "train_batch_size": 4 * world,
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "SGD", "params": {"lr": "auto", "momentum": 0.9}},
    }
    (path := Path(f"{dist.get_rank()}.json")).write_text(json.dumps(config))
    on_all(DeepSpeedStrategy(config=path), accumulate_grad_batches=2).fit(model := Net(), loader(2))
    assert_weights(model.net, plain_loop(loader(4 * world), optimizer=sgd, clip=0.5))
    with pytest.raises(
        pl.ConfigurationError,
        match=r'json has "train_batch_size": 12, but .*batch_size=1 and accumulate_grad_batches=2',
    ):
        on_all(DeepSpeedStrategy(config=path), accumulate_grad_batches=2).fit(Net(), loader(1))
    with pytest.raises(pl.ConfigurationError, match=r'"optimizer": .*SGD.*configure_optimizers returns Adam'):
        on_all(DeepSpeedStrategy(config=path)).fit(Net(optimizer=adam), loader(4))
