"""An ordinary loop under Fabric on three ranks, against the same loop in plain PyTorch."""

import copy
import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

import torchere as pl
from torchere.strategies import ModelParallelStrategy

from jobs import on_ranks
from large import STRATEGIES, assert_weights, needs, seeded, whole_weights
from reference import Adversaries, Noisy, Stream, adam, dataset, fp16, loader, network, plain_loop

pytestmark = pytest.mark.large_models
ALL = ("ddp", "ddp_zero1", "ddp_sharded", "fsdp", "deepspeed_stage_1", "deepspeed_stage_2", "deepspeed_stage_3")


def on_all(strategy="ddp", **arguments):
    if str(strategy).startswith("deepspeed"):
        needs("deepspeed")
    chosen = STRATEGIES[strategy]() if strategy in STRATEGIES else strategy
    return pl.Fabric(accelerator="cpu", strategy=chosen, devices=dist.get_world_size(), quiet=True, **arguments)


class Plain:
    """Stands in for a Fabric, with nothing but PyTorch."""

    def setup(self, *objects):
        return objects

    def setup_dataloaders(self, batches):
        return batches

    def backward(self, loss, **options):
        loss.backward(**options)

    def no_backward_sync(self, module, enabled):
        return torch.enable_grad()

    def clip_gradients(self, module, optimizer, max_norm):
        return nn.utils.clip_grad_norm_(module.parameters(), max_norm)


def train(fabric, batches, accumulate=1):
    """Returns the model, and the norms of its gradients."""
    model = network()
    schedule, optimizer = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.9), adam(model.parameters())
    before_setup = schedule(optimizer) if accumulate == 1 else None
    model, optimizer = fabric.setup(model, optimizer)
    scheduler, batches, norms = before_setup or schedule(optimizer), fabric.setup_dataloaders(batches), []
    for _ in range(2):
        for number, (inputs, targets) in enumerate(batches, 1):
            is_accumulating = number % accumulate and number < len(batches)
            with fabric.no_backward_sync(model, enabled=is_accumulating):
                fabric.backward(mse_loss(model(inputs), targets) / accumulate)
            if not is_accumulating:
                norms.append(fabric.clip_gradients(model, optimizer, max_norm=0.5).item())
                optimizer.step(), scheduler.step(), optimizer.zero_grad()
    return model, norms


@on_ranks(3, each=ALL)
def test_an_ordinary_loop_gives_one_processs_answer(world, strategy):
    """The last round is full, short, cut up among the ranks, and too small for that."""
    for samples, size, accumulate in ((12, 2, 1), (17, 3, 2), (22, 3, 2), (13, 4, 1), (2, 1, 3)):
        expected, norms = train(Plain(), seeded(lambda: loader(size * world, samples, shuffle=True)), accumulate)  # noqa: B023
        torch.manual_seed(0)
        model, found = train(on_all(strategy), loader(size, samples, shuffle=True), accumulate)
        assert_weights(model, expected)
        assert found == pytest.approx(norms, rel=1e-4)


@on_ranks(3)
def test_tensor_parallelism(world):
    def split(module, mesh):
        return parallelize_module(module, mesh["tensor_parallel"], {"0": ColwiseParallel(), "2": RowwiseParallel()})

    def trained(fabric):
        model = seeded(lambda: nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)))
        model, optimizer = fabric.setup(model, adam(model.parameters()))
        for inputs, targets in fabric.setup_dataloaders(loader()):
            fabric.backward(mse_loss(model(inputs), targets))
            optimizer.step(), optimizer.zero_grad()
        return model

    assert_weights(trained(on_all(ModelParallelStrategy(1, world, parallelize_fn=split))), trained(Plain()))


@on_ranks(3, each=("ddp", "fsdp"))
def test_every_sample_is_scored_once(world, strategy):
    fabric = on_all(strategy)
    model = fabric.setup(network())
    for samples in (1, 12, 13, 14, 17, 23):
        seen = []
        with torch.no_grad():
            for inputs, _, indices in fabric.setup_dataloaders(DataLoader(Noisy(samples, noise=0), 4)):
                model(inputs)
                seen += [] if strategy == "fsdp" and fabric.has_dummy_batch else indices.tolist()
        assert sorted(fabric.all_gather(torch.tensor(seen, dtype=torch.long)).flatten().tolist()) == [*range(samples)]


@on_ranks(3)
def test_a_dummy_batch_that_may_be_counted_is_reported(world):
    fabric = on_all()
    with pytest.warns(match="fabric.has_dummy_batch") if fabric.global_rank else torch.enable_grad(), torch.no_grad():
        for inputs, _ in fabric.setup_dataloaders(loader(4, 13)):
            fabric.all_reduce(inputs.sum())


@on_ranks(3)
def test_streams_and_weights_of_the_loops_own(world):
    samples = [(*sample, 1.0 + index) for index, sample in enumerate(dataset(11))]
    expected, optimizer = (net := network()), adam(net.parameters())
    for inputs, targets, weights in DataLoader(samples, world):
        ((expected(inputs) - targets).square().mean(1) @ weights.float() / weights.sum()).backward()
        optimizer.step(), optimizer.zero_grad()
    fabric = on_all()
    model = fabric.setup_module(network())
    optimizer = fabric.setup_optimizers(adam(model.parameters()))
    for inputs, targets, weight in fabric.setup_dataloaders(DataLoader(Stream(samples[fabric.global_rank :: world]))):
        fabric.backward(mse_loss(model(inputs), targets), weight=weight)
        optimizer.step(), optimizer.zero_grad()
    assert_weights(model, expected)


@on_ranks(3, each=("ddp", "fsdp", "ddp_zero1", "deepspeed_stage_2", "deepspeed_stage_3"))
def test_two_modules(world, strategy):
    """One runs twice before a backward pass, and the other's loss leaves gradients in it, which it must drop."""

    def trained(fabric, size):
        both = Adversaries()
        maker, for_maker = fabric.setup(both.maker, adam(both.maker.parameters()))
        judge, for_judge = fabric.setup(both.judge, adam(both.judge.parameters()))
        for inputs, targets in fabric.setup_dataloaders(loader(size, 19)):
            made = maker(inputs)
            judge.zero_grad()
            fabric.backward((judge(made.detach()).sigmoid() - judge(targets).sigmoid()).mean())
            for_judge.step(), for_maker.zero_grad()
            fabric.backward(-judge(made).sigmoid().mean())
            for_maker.step()
        return both

    assert_weights(trained(on_all(strategy), 2), trained(Plain(), 2 * world))


@on_ranks(3, each=("ddp", "fsdp", "deepspeed_stage_2", "deepspeed_stage_3"))
def test_a_frozen_module_beside_a_trained_one(world, strategy):
    """It gives the targets, and then passes gradients on. Three backward passes follow two forward passes."""

    def trained(fabric, size):
        both = Adversaries()
        maker, optimizer = fabric.setup(both.maker, adam(both.maker.parameters()))
        judge = both.judge.requires_grad_(False)
        judge = judge if isinstance(fabric, Plain) else fabric.setup_module(judge)
        for inputs, targets in fabric.setup_dataloaders(loader(size, 17)):
            losses = mse_loss(judge(maker(inputs)), judge(targets)), maker(inputs).square().mean()
            fabric.backward(losses[0]), fabric.backward(losses[1], retain_graph=True), fabric.backward(losses[1] * 2)
            optimizer.step(), maker.zero_grad()
        return both

    assert_weights(trained(on_all(strategy), 2), trained(Plain(), 2 * world))


@on_ranks(3, each=("fsdp", "deepspeed_stage_3"))
def test_weights_are_loaded_and_grouped_by_shape_after_sharding(world, strategy):
    def adamw(parameters):
        matrices = [parameter for parameter in parameters if parameter.dim() == 2]
        others = {"params": [parameter for parameter in parameters if parameter.dim() < 2], "weight_decay": 0}
        return torch.optim.AdamW([{"params": matrices}, others], 0.01, weight_decay=2)

    fabric, expected = on_all(strategy), seeded(lambda: nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2)))
    model = fabric.setup_module(nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2)))
    outcome = model.load_state_dict(state := expected.state_dict() | {"other": torch.ones(1)}, strict=False)
    assert (outcome.missing_keys, outcome.unexpected_keys) == ([], ["other"]) and type(state["0.bias"]) is torch.Tensor
    optimizer = fabric.setup_optimizers(adamw([*model.parameters()]))
    for runner, net, own in ((Plain(), expected, adamw([*expected.parameters()])), (fabric, model, optimizer)):
        runner.backward(net(torch.ones(1, 4)).square().sum())
        own.step()
    assert_weights(model, expected)


@on_ranks(3, each=(False, True))
def test_a_change_that_stage_3_would_lose_is_refused(world, empty_init):
    with (fabric := on_all("deepspeed_stage_3")).init_module(empty_init):
        model = nn.Linear(4, 2)
    model = fabric.setup_module(model)
    nn.init.ones_(model.weight)
    with pytest.raises(pl.ConfigurationError, match="weight was changed in place"):
        fabric.setup_optimizers(adam(model.parameters()))


@on_ranks(3, each=("ddp_sharded", "deepspeed_stage_1", "deepspeed_stage_3"))
def test_torchs_clipping_of_hidden_gradients_gets_a_warning(world, strategy):
    fabric, model = on_all(strategy), network()
    model, optimizer = fabric.setup(model, adam(model.parameters()))
    fabric.backward(model(torch.ones(1, 4)).sum())
    with pytest.warns(match="fabric.clip_gradients") if fabric.is_global_zero else torch.enable_grad():
        nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    assert [*model.parameters()]  # A warning here would be an error.
    with pytest.raises(pl.ConfigurationError, match="Call the closure first"):
        optimizer.step(lambda: None)


@on_ranks(3)
def test_a_loss_of_shards_is_explained(world):
    fabric, model = on_all("fsdp"), network()
    model, _ = fabric.setup(model, adam(model.parameters()))
    with pytest.raises(RuntimeError, match="use the optimizer's weight_decay"):
        fabric.backward(model(torch.ones(1, 4)).sum() + sum(p.square().sum() for p in model.parameters()))


@on_ranks(3)
def test_a_closure(world):
    def trained(fabric, size):
        model = network().double()
        model, optimizer = fabric.setup(
            model, torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
        )
        for inputs, targets in fabric.setup_dataloaders(loader(size, 17)):

            def closure(inputs=inputs, targets=targets):
                optimizer.zero_grad()
                fabric.backward(loss := mse_loss(model(inputs.double()), targets.double()))
                return loss

            optimizer.step(closure)
        return model

    assert_weights(trained(on_all(), 3), trained(Plain(), 3 * world), 1e-8)


@on_ranks(3, each=("ddp", "fsdp", "deepspeed_stage_2"))
def test_an_overflow_on_one_rank_skips_the_step_on_all(world, strategy):
    fabric, model = on_all(strategy, precision=fp16()), network()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01))
    for index, (inputs, targets) in enumerate(fabric.setup_dataloaders(loader(2, 24))):
        outputs = model(inputs)
        assert outputs.dtype is torch.float32
        fabric.backward(mse_loss(outputs, targets) * (torch.inf if (index, fabric.global_rank) == (1, 1) else 1))
        fabric.clip_gradients(model, optimizer, max_norm=0.5)
        optimizer.step(), model.zero_grad()
    first, _, *rest = loader(6, 24)
    assert_weights(model, plain_loop([first, *rest], clip=0.5, precision="16-mixed"), 2e-3)


def resumable(fabric, load=None, saves=(), workers=0):
    """Three epochs. ``saves`` names steps, and the ends of epochs by their negative number."""
    pl.seed_everything(fabric.global_rank + (7 if load else 0), verbose=False)
    model = network(dropout=0.3)
    model, optimizer = fabric.setup(model, adam(model.parameters()))
    batches = fabric.setup_dataloaders(DataLoader(Noisy(19), 2, shuffle=True, num_workers=workers))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": batches, "epoch": 0, "step": 0}
    assert not load or fabric.load(load, state) == {}
    while state["epoch"] < 3:
        for inputs, targets, _ in batches:
            fabric.backward(mse_loss(model(inputs), targets) * (1 + random.random()))
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
            state["step"] += 1
            if state["step"] in saves:
                fabric.save(f"{state['step']}.ckpt", state)
        state["epoch"] += 1
        if -state["epoch"] in saves:
            fabric.save(f"{-state['epoch']}.ckpt", state)
    assert state["step"] == 12
    return whole_weights(model)


@on_ranks(3, each=("ddp", "fsdp_sharded_files", "deepspeed_stage_3", "workers", "fp16"))
def test_a_saved_loader_resumes_exactly(world, kind):
    def make():
        return (
            on_all(precision=fp16(2**20, growth_interval=2))
            if kind == "fp16"
            else on_all(kind.replace("workers", "ddp"))
        )

    run, saves = partial(resumable, workers=int(kind == "workers")), (1, 4, -1, 6, 7)
    unbroken = run(make(), saves=saves)
    for save in saves:
        torch.testing.assert_close(run(make(), f"{save}.ckpt"), unbroken, rtol=0, atol=0, msg=f"From {save}")


@on_ranks(3)
def test_any_strategy_and_plain_pytorch_load_its_checkpoints(world):
    expected, path = plain_loop(loader(6), 3, optimizer=adam), None
    for index, strategy in enumerate(("deepspeed_stage_3", "fsdp_sharded_files", "ddp_zero1")):
        fabric, model = on_all(strategy), network()
        model, optimizer = fabric.setup(model, adam(model.parameters()))
        state = {"model": model, "optimizer": optimizer}
        assert not path or fabric.load(path, state) == {"note": index - 1}
        for inputs, targets in fabric.setup_dataloaders(loader(2)):
            fabric.backward(mse_loss(model(inputs), targets))
            optimizer.step(), optimizer.zero_grad()
        fabric.save(path := f"{index}.ckpt", state | {"note": index})
    (plain := copy.deepcopy(expected)).load_state_dict(torch.load(path)["model"])
    assert_weights(plain, expected)


@on_ranks(3)
def test_a_model_from_the_meta_device_loads_bare_weights(world):
    fabric = on_all("fsdp")
    with fabric.rank_zero_first():
        if fabric.is_global_zero:
            torch.save(network().state_dict(), "bare.pt")
    with fabric.init_module(empty_init=True):
        model = network()
    assert model[0].weight.is_meta
    fabric.load_raw("bare.pt", model := fabric.setup(model))
    assert_weights(model, network(), 0)


@on_ranks(3)
def test_collectives_and_mistakes(world):
    fabric, model = on_all(), network()
    assert fabric.all_reduce({"a": fabric.global_rank}, reduce_op="sum") == {"a": 3}
    assert fabric.all_gather(fabric.global_rank).tolist() == [0, 1, 2] and fabric.broadcast(fabric.global_rank, 2) == 2
    model, optimizer = fabric.setup(model, adam(model.parameters()))
    model(torch.ones(4)).sum().backward()
    with pytest.raises(pl.ConfigurationError, match=r"fabric.backward\(loss\) in place of"):
        optimizer.step()
    inputs, _ = list(fabric.setup_dataloaders(loader(2, 6)))[0]  # noqa: RUF015
    with pytest.warns(match="outside the loop over a loader") if fabric.is_global_zero else torch.enable_grad():
        fabric.backward(model(inputs).sum())
