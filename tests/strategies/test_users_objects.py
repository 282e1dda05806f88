"""What the training types do with users' optimizers, parameters and buffers, against a hand-written loop."""

import warnings
from functools import partial

import changing_models as models
import pytest
import torch
import torch.distributed as dist
import unusual_optimizers as optimizers
from torch import nn

import torchere as pl
from torchere.strategies import ZeroRedundancyStrategy
from torchere.strategies.optimizer_shards.trial import check_whole_parameters

from jobs import on_ranks
from reference import Net, adam, assert_same_weights, loader, network, plain_loop, trainer, whole

SHARDED = ("ddp_zero1", "ddp_sharded", "fsdp")


def fit(model, strategy, batches, **arguments):
    run = trainer(strategy=strategy, devices=2, quiet=True, **arguments)
    run.fit(model, batches)
    return run


def of_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def check_against_loop(cls, strategy, accumulate=1, **arguments):
    """Each epoch makes three updates, and its last round is uneven."""
    samples, rows = 4 * accumulate + 1, 2 if strategy == "dp" else 1
    fit(model := cls(), strategy, loader(rows, samples), accumulate_grad_batches=accumulate, max_epochs=2, **arguments)
    expected = models.by_hand(cls(), 2 * accumulate, samples)
    torch.testing.assert_close(whole(dict(model.named_parameters())), dict(expected.named_parameters()))


# Optimizers


@pytest.mark.parametrize("shares_gradients", [False, True])
@pytest.mark.parametrize(
    ("cls", "fault"),
    [
        (optimizers.Noisy, None),
        (optimizers.LayerNormalized, None),
        (optimizers.KeyedById, None),
        (optimizers.GloballyNormalized, "other updates"),
        (partial(optimizers.Clipping, lr=0.0), "other updates"),
        (optimizers.TwoPasses, "other updates"),
        (optimizers.WithModes, r"train\(\) and eval\(\)"),
    ],
)
def test_the_trial_finds_which_optimizers_can_be_sharded_and_leaves_no_trace(cls, fault, shares_gradients):
    optimizer = cls((net := network()).parameters())
    random_state, check = torch.get_rng_state(), partial(check_whole_parameters, optimizer, "mine", shares_gradients)
    if fault:
        with pytest.raises(pl.ConfigurationError, match=f'{type(optimizer).__name__}.*{fault}.*strategy="ddp"'):
            check()
        optimizer.supports_sharding = True
    check()
    assert_same_weights(net, network())
    assert not optimizer.state and torch.equal(torch.get_rng_state(), random_state)


@on_ranks(2, each=SHARDED)
def test_an_optimizer_that_wraps_another_is_sharded_saved_and_resumed(world, strategy):
    fit(Net(optimizer=optimizers.Lookahead), strategy, loader()).save_checkpoint("first.ckpt")
    for reader in ("ddp", strategy):
        run = trainer(strategy=reader, devices=2, max_epochs=2)
        run.fit(model := Net(optimizer=optimizers.Lookahead), loader(), ckpt_path="first.ckpt")
        assert_same_weights(model.net, plain_loop(loader(8), 2, optimizer=optimizers.Lookahead), 1e-5)
    with pytest.raises(pl.ConfigurationError, match=r'GloballyNormalized.*Use strategy="ddp"\.'):
        fit(Net(optimizer=optimizers.GloballyNormalized), strategy, loader())


@on_ranks(2)
def test_optimizers_that_only_some_strategies_serve(world):
    for cls, strategy in ((optimizers.LayerNormalized, "ddp_zero1"), (optimizers.Reassigning, "ddp_sharded")):
        fit(model := Net(optimizer=cls), strategy, loader())
        assert_same_weights(model.net, plain_loop(loader(8), optimizer=cls), 1e-5)
    with pytest.raises(pl.ConfigurationError, match=r'LayerNormalized.*Use strategy="ddp_zero1"'):
        fit(Net(optimizer=optimizers.LayerNormalized), "fsdp", loader())


@on_ranks(2)
def test_a_method_that_sets_weights_from_a_share_of_the_state_is_refused(world):
    class Swapping(optimizers.Lion):
        def swap(self):
            for weight, state in self.state.items():
                weight.data.copy_(state["moment"])

    (optimizer,) = fit(Net(optimizer=Swapping), "ddp_zero1", loader(4, 8)).optimizers
    with pytest.raises(pl.ConfigurationError, match=r"Swapping\.swap\(\) changed weights outside step"):
        optimizer.swap()


@on_ranks(2)
def test_an_optimizer_that_adds_noise_leaves_the_ranks_alike(world):
    fit(model := Net(optimizer=optimizers.Noisy), "ddp", loader(4, 16))
    first, second = of_all_ranks(model.net[0].weight.tolist())
    assert first == second


class Overriding(torch.optim.Adam):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.01)
        self.calls = []

    def step(self, closure=None):
        self.calls.append("step")
        return super().step(closure)

    def zero_grad(self):
        self.calls.append("zero_grad")
        super().zero_grad()

    def state_dict(self):
        return super().state_dict() | {"steps": self.calls.count("step")}


@on_ranks(2, each=SHARDED)
def test_a_subclass_keeps_its_overrides_and_hooks(world, strategy):
    def build(parameters):
        built.append(optimizer := Overriding(parameters := list(parameters)))
        optimizer.register_step_post_hook(lambda *_: seen.append(whole([p.detach().clone() for p in parameters])))
        optimizer.register_state_dict_post_hook(lambda _, state: state | {"hooked": True})
        return optimizer

    built, seen = [], []
    (run := fit(Net(optimizer=build), strategy, loader())).save_checkpoint("last.ckpt")
    assert built[0].calls == run.optimizers[0].calls == ["zero_grad", "step"] * 3
    expected = list(plain_loop(loader(8), optimizer=adam).parameters())
    torch.testing.assert_close(seen[-1], expected)
    (state,) = torch.load("last.ckpt")["optimizer_states"]
    assert (state["steps"], state["hooked"], list(state["state"])) == (3, True, [0, 1, 2, 3])


@on_ranks(2)
def test_an_optimizer_that_holds_other_parameters_than_the_modules(world):
    early = adam((model := Net()).parameters())
    model.configure_optimizers = lambda: early
    with pytest.raises(pl.ConfigurationError, match="Adam holds parameters that are not the module's"):
        fit(model, "fsdp", loader())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(Net(optimizer=lambda own: adam([*own, nn.Parameter(torch.ones(7))])), "ddp", loader(4, 8))
    assert ["(7,)" in str(warning.message) for warning in caught] == [True] * (dist.get_rank() == 0)


# Parameters

FINDING_UNUSED = "ddp_find_unused_parameters_true"
RIGHT = {
    models.Routed: (FINDING_UNUSED, "ddp_sharded"),
    models.Unused: ("fsdp",),
    models.Sparse: ("ddp",),
    models.TiedSparse: ("ddp", "fsdp"),
    models.FreezesAndThaws: ("ddp", "ddp_sharded"),
    models.FreezesInItsLastStep: ("ddp", "ddp_sharded"),
    models.ThawsInItsLastStep: ("ddp", "ddp_sharded"),
    models.NewHead: ("ddp_zero1",),
    models.NewParameter: ("ddp",),
    models.NewTeacher: ("ddp", "fsdp"),
    models.AssignsData: ("ddp_sharded",),
}
REFUSED = {
    (models.Lazy, "ddp"): r"lazy.*net\.0\.weight",
    (models.Lazy, "ddp_sharded"): r"lazy.*net\.0\.weight",
    (models.Lazy, "fsdp"): r"lazy.*net\.0\.weight",
    (models.Sparse, "ddp_sharded"): r"sparse.*table\.weight",
    (models.Sparse, "fsdp"): r"sparse.*table\.weight",
    (models.Routed, "fsdp"): r"different parameters \(left\.bias",
    (models.NewHead, "fsdp"): r"added or replaced.*net\.3\.weight",
    (models.AssignsData, "fsdp"): r"\.data of net\.0\.weight",
}


@on_ranks(2, each=[cls.__name__ for cls in RIGHT])
def test_parameters_behave_as_in_a_loop(world, name):
    for strategy in RIGHT[cls := getattr(models, name)]:
        check_against_loop(cls, strategy, accumulate=2 if cls in (models.Routed, models.Sparse) else 1)


@on_ranks(2)
def test_parameters_that_are_refused_by_name(world):
    for (cls, strategy), message in REFUSED.items():
        with pytest.raises((pl.ConfigurationError, pl.RankError), match=message):
            check_against_loop(cls, strategy)


@on_ranks(2)
def test_fsdp_calls_a_modules_own_methods(world):
    fit(model := models.OwnMethods(), "fsdp", loader(4, 8)).save_checkpoint("last.ckpt")
    saved, expected = torch.load("last.ckpt")["state_dict"], plain_loop(loader(8, 8))
    assert model.moved and "net.0.bias" not in saved
    torch.testing.assert_close(saved["net.0.weight"], expected[0].weight)


@on_ranks(2)
def test_a_second_fit_that_would_move_an_optimizers_state_to_other_ranks_is_refused(world):
    kept = adam((model := models.Frozen()).parameters())
    model.configure_optimizers = lambda: kept
    fit(model, "ddp_sharded", loader(4, 8))
    with pytest.raises(pl.ConfigurationError, match="shared out this Adam's state in another way"):
        fit(model.requires_grad_(), "ddp_sharded", loader(4, 8))


@on_ranks(2)
def test_a_layer_that_only_rank_zero_adds_is_left_alone(world):
    class Model(models.Changing):
        def between(self, update, optimizer):
            if self.global_rank == 0 and update == 1:
                self.judge = nn.BatchNorm1d(3)

    fit(model := Model(), ZeroRedundancyStrategy(), loader(5))
    assert_same_weights(model.net, plain_loop(loader(10)), 1e-5)


@on_ranks(2)
def test_ddp_sharded_where_one_rank_differentiates_in_another_order(world):
    class Model(Net):
        def forward(self, batch):
            bias = self.net[3].bias.clone() if self.global_rank else self.net[3].bias
            return self.net[:3](batch[0]) @ self.net[3].weight.T + bias

    fit(model := Model(), "ddp_sharded", loader())
    assert_same_weights(model.net, plain_loop(loader(8)), 1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_parameters_under_dp(device):
    devices = ["cpu"] * 2 if device == "cpu" else [f"cuda:{index % torch.cuda.device_count()}" for index in range(2)]
    sparse = [models.Sparse] if device == "cpu" else []  # The simulated GPU has no sparse tensors.
    changing = (models.ThawsInItsLastStep, models.NewHead, models.Caching, models.OwnMethods)
    for cls in (models.Routed, models.Unused, models.Tied, *sparse, *changing):
        strategy = pl.strategies.DataParallelStrategy(devices)
        trainer(accelerator=device, strategy=strategy, max_epochs=2).fit(model := cls(), loader(2, 6))
        assert_same_weights(model, models.by_hand(cls(), 2, 6), 1e-5)


def test_what_dp_refuses_by_name():
    class Growing(models.Changing):
        def within(self, update):
            self.net.append(nn.Tanh())

    for cls, message in ((models.Lazy, r"lazy.*net\.0\.weight"), (Growing, r"added or replaced net\.4")):
        with pytest.raises(pl.ConfigurationError, match=message):
            check_against_loop(cls, "dp")


# Buffers


class Remembering(Net):
    """Its step sets a buffer that was None, grows another, registers a third, and grows a cache on demand."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codebook", None)
        self.register_buffer("queue", torch.zeros(0, 4))
        self.register_buffer("cache", torch.zeros(1), persistent=False)
        self.steps, self.cached, self.found = 0, 1, []

    def on_train_batch_start(self, batch, batch_idx):
        self.found.append({name: buffer.tolist() for name, buffer in self.named_buffers()})

    def training_step(self, batch, batch_idx):
        assert len(self.cache) >= self.cached
        self.steps += 1
        self.codebook = batch[0].mean(0)
        self.queue = torch.cat([self.queue, batch[0][: 1 + self.global_rank]])
        if self.global_step == 1:
            self.register_buffer("late", batch[1][0].clone())
            self.cache, self.cached = torch.arange(2.0 + self.global_rank), 2 + self.global_rank
        return self.loss(batch)


@on_ranks(2, each=["ddp", "ddp_sharded", "fsdp"])
def test_buffers_that_a_step_assigns_are_rank_zeros_on_all(world, strategy):
    fit(model := Remembering(), strategy, batches := loader(4, 20), max_epochs=2)
    first, second = of_all_ranks(model.found)
    assert first == second and len(model.cache) == 3
    own = list(batches)[::2]
    assert torch.equal(model.queue, torch.stack([inputs[0] for inputs, _ in own * 2]))
    assert torch.equal(model.codebook, own[-1][0].mean(0)) and torch.equal(model.late, own[1][1][0])


def test_under_dp_what_the_first_replica_assigns_lasts():
    class Averaging(Remembering):
        def training_step(self, batch, batch_idx):
            self.teacher.data += 1
            return super().training_step(batch, batch_idx)

    (model := Averaging()).teacher = nn.Parameter(torch.zeros(()), requires_grad=False)
    fit(model, "dp", batches := loader(4, 12))
    assert torch.equal(model.queue, torch.stack([inputs[0] for inputs, _ in batches]))
    assert (model.steps, model.teacher.item()) == (3, 3) and {"codebook", "late"} <= model.state_dict().keys()
