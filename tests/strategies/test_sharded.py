"""The three sharded training types against one process. Functions under ``on_ranks`` run on each rank."""

import itertools
import pickle
import random
import shutil
import time
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchmetrics import MeanMetric

import torchere as pl
from torchere.callbacks import ModelCheckpoint
from torchere.distributed import collective_log
from torchere.strategies import FSDPStrategy, ZeroRedundancyStrategy

import test_resume
from jobs import on_ranks
from mixed_fsdp import Blocks, check_mixed_precision
from precisions import PRECISIONS, check_precision
from reference import Net, Stream, adam, assert_same_weights, dataset, fp16, loader, network, plain_loop, trainer, whole
from test_updates import lbfgs

SHARDED = ("ddp_zero1", "ddp_sharded", "fsdp", "fsdp_cpu_offload")


def sharded(strategy, **arguments):
    return trainer(strategy=strategy, devices=dist.get_world_size(), **arguments)


def alone(**arguments):
    return trainer(devices=1, **arguments)


@on_ranks(2, 3)
def test_they_equal_one_process_with_uneven_batches_accumulation_and_clipping(world):
    choose = random.Random(world).randint
    for trial, strategy in itertools.product(range(4), SHARDED):
        samples, size, accumulate = choose(1, 40), choose(1, 5), choose(1, 3)
        torch.manual_seed(trial)
        expected = plain_loop(loader(size * accumulate * world, samples, shuffle=True), 2, optimizer=adam, clip=0.5)
        torch.manual_seed(trial)
        run = sharded(strategy, accumulate_grad_batches=accumulate, gradient_clip_val=0.5, max_epochs=2)
        run.fit(model := Net(optimizer=adam), loader(size, samples, shuffle=True))
        assert_same_weights(model.net, expected, 1e-5)


@on_ranks(2)
def test_every_precision(world):
    for strategy, precision in itertools.product(SHARDED[:3], PRECISIONS):
        check_precision(precision, exact=False, world_size=world, strategy=strategy, devices=world)


@on_ranks(2)
def test_each_rank_holds_only_its_share(world):
    class Model(Net):
        def on_train_end(self):
            state = [moments["exp_avg"] for moments in self.trainer.optimizers[0].state.values()]
            gradients = [parameter.grad for parameter in self.parameters() if parameter.grad is not None]
            parts = ([getattr(t, "_local_tensor", t) for t in part] for part in (self.parameters(), gradients, state))
            self.copies = self.trainer.strategy.agree([sum(tensor.numel() for tensor in part) / 58 for part in parts])

    for strategy, copies in (("ddp_zero1", [2, 2, 1]), ("ddp_sharded", [2, 1, 1]), ("fsdp", [1, 1, 1])):
        sharded(strategy).fit(model := Model(optimizer=adam), loader())
        assert model.copies == pytest.approx(copies), (strategy, model.copies)


class Collecting(Net):
    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.BatchNorm1d(8))
        self.mean, self.outputs, self.by_name, self.count = MeanMetric(), [], {"all": []}, 0

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.mean.update(output := self(batch))
        self.log("mean", self.mean)
        self.outputs.append(output)
        self.by_name["all"].append(output)
        self.count += len(output)

    def on_validation_epoch_end(self):
        counts = (self.count, sum(map(len, self.outputs)), sum(map(len, self.by_name["all"])))
        self.log_dict(dict(zip("abc", counts, strict=True)), reduce_fx="sum")


@on_ranks(2, 3)
def test_metrics_and_predictions_equal_one_processs(world):
    for strategy, size in itertools.product(SHARDED, (5, 23)):
        (expected,) = alone().validate(Collecting(), loader(size), verbose=False)
        run, model = sharded(strategy), Collecting()
        assert run.validate(model, loader(size), verbose=False) == [pytest.approx(expected, abs=1e-6)]
        outputs, expected = run.predict(model, loader(size)), alone().predict(Collecting(), loader(size))
        torch.testing.assert_close(outputs, expected[dist.get_rank() :: world] if dist.get_rank() else expected)


@on_ranks(2)
def test_uneven_streams_and_weightless_batches(world):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "loss_weight": 0 if self.global_rank and batch_idx == 1 else 1}

    samples = list(dataset(8))
    used = [[0, 5, 1], [2, 7, 3], [4]]  # In two rounds to an update. Sample 6 has no weight.
    expected = plain_loop([torch.utils.data.default_collate([samples[index] for index in update]) for update in used])
    for strategy in SHARDED:
        own = torch.utils.data.DataLoader(Stream(samples[5:] if dist.get_rank() else samples[:5]))
        sharded(strategy, accumulate_grad_batches=2).fit(model := Model(), own)
        assert_same_weights(model.net, expected, 1e-5)


@on_ranks(2)
def test_skipped_batches_and_unused_parameters(world):
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.spare, self.rare = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))

        def training_step(self, batch, batch_idx):
            if (first := batch[0][0, 0]) == dataset().tensors[0][3, 0]:
                return None
            return self.loss(batch) * (self.rare if first > 0 else 1)

    alone(accumulate_grad_batches=2).fit(expected := Model(), loader(1))
    for strategy in ("ddp_sharded", ZeroRedundancyStrategy(find_unused_parameters=True)):
        sharded(strategy).fit(model := Model(), loader(1))
        assert_same_weights(model, expected, 1e-5)

    class Branching(Model):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (self.rare if self.global_rank else 1)

    with pytest.raises(pl.RankError, match=r"depend on different parameters.*ddp_sharded"):
        sharded("fsdp").fit(Branching(), loader())


@on_ranks(2)
def test_an_overflow_in_one_ranks_share_skips_the_step_on_all(world):
    class Model(Net):
        def on_after_backward(self):
            gradients = [p.grad for p in self.parameters() if p.grad is not None]
            if self.global_step == 0 and (self.global_rank == 1 or self.trainer.strategy.strategy_name == "ddp_zero1"):
                getattr(gradients[0], "_local_tensor", gradients[0]).fill_(torch.inf)

    for strategy in SHARDED:
        (run := sharded(strategy, precision=fp16())).fit(model := Model(), loader(4, 16))
        assert run.precision_plugin.scaler.get_scale() == 512, strategy
        assert_same_weights(model.net, plain_loop(list(loader(8, 16))[1:], precision="16-mixed"), 1e-3)


@on_ranks(2)
def test_a_rank_that_owns_no_parameter(world):
    def first_only(parameters):
        return adam([next(iter(parameters))])

    alone(precision=fp16(), gradient_clip_val=0.1).fit(expected := Net(optimizer=first_only), loader(8))
    for strategy in SHARDED[:2]:
        sharded(strategy, precision=fp16(), gradient_clip_val=0.1).fit(model := Net(optimizer=first_only), loader())
        assert_same_weights(model, expected, 1e-3)


@on_ranks(2)
def test_optimizers_keep_their_groups_and_settings(world):
    def grouped(cls, parameters):
        first, *rest = parameters
        return cls([{"params": [first], "lr": 0.05}, {"params": rest, "weight_decay": 0.1}], lr=0.01)

    for strategy, cls in itertools.product(SHARDED[:3], (torch.optim.AdamW, torch.optim.Adagrad)):
        run = sharded(strategy, gradient_clip_val=0.1, gradient_clip_algorithm="value")
        run.fit(model := Net(optimizer=partial(grouped, cls)), loader())
        run = alone(gradient_clip_val=0.1, gradient_clip_algorithm="value")
        run.fit(expected := Net(optimizer=partial(grouped, cls)), loader(8))
        assert_same_weights(model, expected, 1e-5)
    for strategy in SHARDED:
        with pytest.raises(pl.ConfigurationError, match=f"LBFGS works on all parameters.*'{strategy}'"):
            sharded(strategy).fit(Net(optimizer=lbfgs), loader())


@on_ranks(2)
def test_they_resume_exactly(world):
    makers = [partial(str, name) for name in SHARDED] + [partial(FSDPStrategy, state_dict_type="sharded")]
    for seed in range(300, 310):
        case = test_resume.Case(seed, world, strategy=makers[seed % 5])
        case.check()


@on_ranks(2)
def test_any_strategy_and_world_size_resumes_their_checkpoints(world):
    expected = plain_loop(loader(8), epochs=2, optimizer=adam)
    makers = [partial(str, name) for name in ("ddp", *SHARDED[:3])] + [partial(FSDPStrategy, state_dict_type="sharded")]
    for index, writer in enumerate(makers):
        (run := sharded(writer())).fit(Net(optimizer=adam), loader())
        run.save_checkpoint(path := f"{index}.ckpt")
        assert torch.load(path)["state_dict"].keys() == Net().state_dict().keys()
        assert_same_weights(Net.load_from_checkpoint(path), run.model)
        for reader in SHARDED[:3]:
            sharded(reader, max_epochs=2).fit(model := Net(optimizer=adam), loader(), ckpt_path=path)
            assert_same_weights(model.net, expected, 1e-5)
        alone(max_epochs=2).fit(model := Net(optimizer=adam), loader(8), ckpt_path=path)
        assert_same_weights(model.net, expected, 1e-5)


@on_ranks(2, 3)
def test_shards_of_two_ranks_resume_on_three(world):
    path = Path("../../two ranks.ckpt")  # The launch on two ranks comes first.
    if world == 2:
        (run := sharded(FSDPStrategy(state_dict_type="sharded"))).fit(Net(optimizer=adam), loader(3))
        run.save_checkpoint(path)
        assert len(list(path.parent.glob("two ranks.ckpt.*.shards/*.distcp"))) == 2
    else:
        sharded("fsdp", max_epochs=2).fit(model := Net(optimizer=adam), loader(2), ckpt_path=path)
        assert_same_weights(model.net, plain_loop(loader(6), epochs=2, optimizer=adam), 1e-5)


@on_ranks(2)
def test_shards_go_with_their_file_and_run_no_code(world):
    run = sharded(
        FSDPStrategy(state_dict_type="sharded"),
        max_epochs=3,
        enable_checkpointing=True,
        callbacks=ModelCheckpoint(".", save_last=True),
    )
    run.fit(Net(), loader())
    if dist.get_rank() == 0:
        names = sorted(path.name.split(".")[0] + path.suffix for path in Path().iterdir())
        assert names == ["epoch=2-step=9.ckpt", "epoch=2-step=9.shards", "last.ckpt", "last.shards"], names
        (folder,) = Path().glob("last*.shards")
        (folder / ".metadata").write_bytes(pickle.dumps(print))
        for _ in range(2):
            with pytest.raises(pl.CheckpointError, match=r"missing or damaged\. Copy the two together"):
                Net.load_from_checkpoint("last.ckpt")
            shutil.rmtree(folder, ignore_errors=True)


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Tanh())
        self.calls = []

    def forward(self, inputs):
        self.calls.append(torch.is_grad_enabled())
        return super().forward(inputs)


class Deep(Net):
    """Built a block at a time, with a weight that is tied across blocks, and one that a step uses directly."""

    def __init__(self):
        super().__init__()
        del self.net

    def configure_model(self):
        if not hasattr(self, "net"):
            torch.manual_seed(1)
            self.net = nn.Sequential(*(self.shard(Block()) for _ in range(3)), Block(), Block())
            self.sharded_while_built = [hasattr(block[0].weight, "full_tensor") for block in self.net]
            self.net[4][0].weight = self.net[3][0].weight
            self.head = nn.Parameter(torch.eye(4)[:, :2].clone())

    def forward(self, batch):
        return self.net(batch[0]) @ self.head


@on_ranks(2)
def test_fsdp_shards_a_model_as_it_is_built_and_recomputes_activations(world):
    alone(precision=64).fit(expected := Deep(), loader(8))
    for options in ({}, {"auto_wrap_policy": {Block}, "activation_checkpointing_policy": Block}):
        run = sharded(FSDPStrategy(**options), precision=64)
        run.fit(model := Deep(), loader())
        assert model.sharded_while_built == [True, True, True, False, False]
        assert_same_weights(model, expected, 1e-10)
        assert len(model.net[1].calls) == (6 if options else 3)
    with pytest.raises(pl.ConfigurationError, match=r"auto_wrap_policy=.*matches no submodule of Net"):
        sharded(FSDPStrategy(auto_wrap_policy=Block)).fit(Net(), loader())
    with pytest.raises(pl.ConfigurationError, match=r"left this Deep sharded.*load_from_checkpoint"):
        alone().test(model, loader())


@on_ranks(2)
def test_fsdp_shards_the_chosen_modules_from_rank_zeros_weights(world):
    from torch.distributed.fsdp import FSDPModule

    for policy, units in ((None, ["net.0", "net.3"]), (lambda part: isinstance(part, nn.Sequential), ["net"])):
        model = Net()
        model.net[0].weight.data += dist.get_rank()
        sharded(FSDPStrategy(auto_wrap_policy=policy)).test(model, loader(), verbose=False)
        assert [name for name, part in model.named_modules() if isinstance(part, FSDPModule)] == units
        assert torch.equal(whole(model.net[0].weight), Net().net[0].weight)


@on_ranks(2)
def test_hooks_that_thaw_a_layer_average_a_teacher_call_the_model_and_read_gradients(world):
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.net[0].requires_grad_(False)
            self.teacher, self.head = network().requires_grad_(False), nn.Linear(2, 2)
            nn.init.eye_(self.head.weight), nn.init.zeros_(self.head.bias)

        def forward(self, batch):
            return self.head(self.net(batch[0])) + self.teacher(batch[0])

        def on_train_epoch_start(self):
            self.net[0].requires_grad_(self.current_epoch > 0)

        def on_before_optimizer_step(self, optimizer):
            self.norm = pl.utilities.grad_norm(self, 2)["grad_2.0_norm_total"].item()

        @torch.no_grad()
        def on_train_batch_end(self, outputs, batch, batch_idx):
            for slow, fast in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
                slow.lerp_(fast, 0.5)
            self.sample = self([torch.ones(1, 4)]).sum().item()

    alone(max_epochs=2).fit(expected := Model(), loader(10))
    for strategy in ("ddp", *SHARDED[:3]):
        sharded(strategy, max_epochs=2).fit(model := Model(), loader(5))
        assert_same_weights(model, expected, 1e-5)
        assert (model.norm, model.sample) == pytest.approx((expected.norm, expected.sample), abs=1e-5), strategy


@on_ranks(2)
def test_what_sharding_cannot_follow_is_an_error_on_all_ranks(world):
    class Sampling(Net):
        def on_train_epoch_end(self):
            if self.trainer.is_global_zero:
                self([torch.ones(1, 4)])

    class Growing(Net):
        def on_train_epoch_start(self):
            self.trainer.optimizers[0].add_param_group({"params": [self.net[0].weight]})

    with pytest.raises(pl.RankError, match="rank 0 is at 'a call of the sharded model'"):
        sharded("fsdp").fit(Sampling(), loader())
    with pytest.raises(pl.ConfigurationError, match="added to the optimizer"):
        sharded("ddp_sharded").fit(Growing(optimizer=lambda parameters: adam(list(parameters)[1:])), loader())


@on_ranks(2)
def test_compiled_steps(world):
    warnings.filterwarnings("ignore", "The .grad attribute")  # torch hides it, unless warnings are errors.
    warnings.filterwarnings("ignore", 'compile="update" cannot.*(cannot be traced|sharded)')
    for strategy in SHARDED[:3]:
        torch.compiler.reset()
        for mode in ({}, {"mode": "update"}):
            sharded(strategy, compile={"backend": "aot_eager"} | mode).fit(model := Net(), loader(5))
            assert_same_weights(model.net, plain_loop(loader(10)), 1e-5)


@on_ranks(2)
def test_a_collective_on_an_uneven_round_is_refused_on_all_ranks(world):
    class Gathering(Net):
        def training_step(self, batch, batch_idx):
            self.all_gather(self(batch))
            return self.loss(batch)

    with pytest.raises(pl.RankError, match="drop_last=True"):
        sharded("fsdp").fit(Gathering(), loader(5))


@pytest.mark.parametrize("strategy", ["ddp_sharded", "fsdp"])
def test_manual_optimisation_is_refused(strategy):
    (model := Net()).automatic_optimization = False
    with pytest.raises(pl.ConfigurationError, match=r'automatic_optimization = False. Use strategy="ddp"'):
        trainer(strategy=strategy, devices=2).fit(model, loader())


@pytest.mark.parametrize("name", SHARDED)
def test_a_launcher_with_a_parent_is_refused(name):
    with pytest.raises(pl.ConfigurationError, match="cannot hand its shards back"):
        trainer(strategy=pl.StrategyRegistry.get(name, launcher="fork"), devices=2)


class LayerDrop(Net):
    def __init__(self, choose):
        super().__init__()
        self.blocks, self.choose = nn.ModuleList(nn.Linear(2, 2) for _ in range(2)), choose

    def forward(self, batch):
        outputs = super().forward(batch)
        for index in self.choose(self.global_rank):
            outputs = self.blocks[index](outputs)
        return outputs


@on_ranks(2)
def test_fsdp_ranks_that_run_different_blocks_of_one_shape(world):
    """Each would take the other's shard for half of its own block."""
    with pytest.raises(pl.RankError, match="depend on different parameters"):
        sharded("fsdp").fit(LayerDrop(lambda rank: [rank]), loader())


@on_ranks(2)
def test_fsdp_ranks_may_repeat_a_block_that_stays_whole(world):
    strategy = FSDPStrategy(shard_options={"reshard_after_forward": False})
    model = LayerDrop(lambda rank: [0, 1] + [1] * rank)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(collective_log, "PATIENCE", 0.0)
        model.on_test_batch_end = lambda *arguments: time.sleep(0.3)
        (result,) = sharded(strategy).test(model, loader(), verbose=False)
    assert result["test_loss"] > 0


@on_ranks(2, each=["16-mixed", "bf16-mixed", "user"])
def test_fsdp_gathers_matrices_in_half_precision(world, precision):
    check_mixed_precision("cpu", "fsdp", precision, world)


@on_ranks(2)
def test_fsdp_keeps_a_policy_of_the_users(world):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    strategy = FSDPStrategy(shard_options={"mp_policy": MixedPrecisionPolicy()})
    sharded(strategy, precision="bf16-mixed").test(model := Blocks(), loader(), verbose=False)
    assert model.net[0].seen == {(torch.float32,) * 3}


@on_ranks(2, each=SHARDED[:2])
def test_an_optimizer_that_holds_a_share_serves_a_second_fit_of_its_kind_only(world, strategy):
    kept = adam((model := Net()).parameters())
    model.configure_optimizers = lambda: kept
    for _ in range(2):
        sharded(strategy).fit(model, loader())
    assert_same_weights(model.net, plain_loop(loader(8), 2, optimizer=adam), 1e-5)
    with pytest.raises(pl.ConfigurationError, match=f"strategy='{strategy}' left each rank a share of this Adam's"):
        sharded("ddp").fit(model, loader())
