"""``compile="update"`` gives the eager result, whatever changes between steps.

Most tests stop short of Inductor: they trace as it does, and run the traced operations eagerly.
"""

import random
import warnings
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn.functional import mse_loss
from torch.optim import lr_scheduler

import torchere as pl
from torchere.internals import dynamo
from torchere.optimization.compiled import graphs, optimizer

from reference import Adversaries, Net, Thorough, adam, assert_same_weights, fp16, loader, plain_loop, sgd, trainer

PARTS = {graphs.differentiate: "backward", optimizer.step_optimizer: "step"}


class Backend:
    """Notes what each graph holds beside the user's step, and how often each kind has run."""

    def __init__(self):
        self.graphs, self.runs = [], []

    def __call__(self, graph, inputs):
        kind = "+".join(PARTS[node.target] for node in graph.graph.nodes if node.target in PARTS) or "forward"
        self.graphs.append(kind)
        compiled = dynamo.backend_named("aot_eager", None)(graph, inputs)
        return lambda *args: self.runs.append(kind) or compiled(*args)


@pytest.fixture(autouse=True)
def _quiet_compiler():
    warnings.filterwarnings("ignore", "Dynamo does not know how to trace")
    warnings.filterwarnings("ignore", "The .grad attribute")  # torch hides it, unless warnings are errors.


def fit(model, data=None, **arguments):
    backend = Backend()
    run = trainer(compile={"mode": "update", "backend": backend}, **{"max_epochs": 2} | arguments)
    run.fit(model, loader() if data is None else data)
    return run, backend


def both(build, data=None, arguments=dict, tolerance=2e-6):
    """Trains eagerly and compiled, and compares. Returns the two modules and the backend."""
    pl.seed_everything(3, verbose=False)
    (eager := trainer(**{"max_epochs": 2} | arguments())).fit(expected := build(), loader() if data is None else data)
    pl.seed_everything(3, verbose=False)
    run, backend = fit(model := build(), data, **arguments())
    assert_same_weights(model, expected, tolerance)
    states = [dict(each.optimizers[0].state_dict()["state"]) for each in (run, eager)]
    torch.testing.assert_close(*states, rtol=1e-3, atol=tolerance)
    torch.testing.assert_close(run.callback_metrics, eager.callback_metrics, rtol=1e-4, atol=tolerance)
    return model, expected, backend


@contextmanager
def says_once(text):
    with pytest.warns(UserWarning, match='compile="update"') as caught:
        yield
    (message,) = [str(each.message) for each in caught if 'compile="update"' in str(each.message)]
    assert text in message


def calling(hook, action, at=8):
    """A callback that changes something once, in the second epoch."""

    def method(self, trainer, module, *args):
        if trainer.global_step == at:
            action(trainer, module)

    return type("Changing", (pl.Callback,), {hook: method})()


# One graph

OPTIMIZERS = {
    "SGD": partial(optim.SGD, lr=0.1),
    "SGD, momentum": partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.2, weight_decay=0.1),
    "SGD, Nesterov": partial(optim.SGD, lr=0.01, momentum=0.9, nesterov=True, maximize=True),
    "Adam": partial(optim.Adam, lr=0.01, betas=(0.0, 0.9), weight_decay=0.1, amsgrad=True),
    "Adam, tensors": lambda parameters: optim.Adam(parameters, torch.tensor(0.01), foreach=False),
    "AdamW, fused": partial(optim.AdamW, lr=0.01, weight_decay=0.5, fused=True),
    "Adamax": partial(optim.Adamax, weight_decay=0.1),
    "Adagrad": partial(optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.1),
    "Adadelta": partial(optim.Adadelta, weight_decay=0.1),
    "RMSprop": partial(optim.RMSprop, lr=0.001, momentum=0.5, centered=True),
}


@pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_one_graph_makes_the_updates_of_a_hand_written_loop(build):
    _, backend = fit(model := Net(optimizer=build), gradient_clip_val=0.5)
    assert_same_weights(model.net, plain_loop(loader(), epochs=2, optimizer=build, clip=0.5), 2e-6)
    assert backend.graphs == ["backward+step"]
    assert len(backend.runs) == 9  # All but the first update, and each epoch's short batch.


@pytest.mark.parametrize(
    "schedule",
    [
        partial(lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=12),  # It changes the momentum too.
        partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: max(0, step - 2) / 10),  # A rate of 0 at first.
    ],
)
@pytest.mark.parametrize("build", [sgd, adam])
def test_a_scheduler_causes_no_recompilation(schedule, build):
    class Scheduled(Net):
        def configure_optimizers(self):
            own = build(
                [{"params": self.net[0].parameters(), "weight_decay": 0.1}, {"params": self.net[3].parameters()}]
            )
            return [own], [{"scheduler": schedule(own), "interval": "step"}]

    assert both(Scheduled)[2].graphs == ["backward+step"]


class Busy(Net):
    """Dropout, batch norm, the batch's index, logging, and outputs that it keeps."""

    def __init__(self):
        super().__init__(dropout=0.3, optimizer=sgd)
        self.norm, self.temperature = nn.BatchNorm1d(2), nn.Parameter(torch.ones(()))
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.latest = outputs = self.norm(self(batch)) * self.temperature
        loss = mse_loss(outputs, batch[1]) / (1 + batch_idx)
        self.log_dict({"loss": loss, "temperature": self.temperature}, on_epoch=True)
        return {"loss": loss, "outputs": outputs}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen.append([outputs["loss"], outputs["outputs"], self.latest, self.temperature.grad, self.norm.bias.grad])


def test_what_the_step_logs_returns_and_keeps_and_the_gradients_after_it():
    model, expected, backend = both(Busy, arguments=lambda: {"gradient_clip_val": 0.3}, tolerance=1e-5)
    torch.testing.assert_close(model.seen, expected.seen)
    assert set(backend.runs) == {"backward+step"} and len(backend.graphs) <= 2  # The index is constant at first.


def test_unused_frozen_tied_and_equally_used_parameters():
    class Unusual(Net):
        def __init__(self):
            super().__init__(optimizer=partial(optim.AdamW, lr=0.01))
            self.unused, self.first, self.second, self.late = (nn.Parameter(torch.ones(2)) for _ in range(4))
            self.tied = self.first
            self.net[0].bias.requires_grad_(False)

        def loss(self, batch):
            shift = self.first + self.second  # Backward gives both the same tensor.
            late = self.late.sum() if self.current_epoch else 0
            return mse_loss(self(batch) + shift + late * self.tied, batch[1])

        def on_train_batch_end(self, *args):
            assert self.unused.grad is self.net[0].bias.grad is None
            assert self.first.grad.data_ptr() != self.second.grad.data_ptr()

    model, _, backend = both(Unusual, arguments=lambda: {"gradient_clip_val": 0.01})
    assert model.unused.tolist() == [1, 1] != model.late.tolist()
    assert backend.runs[-1] == "backward+step"


def replace_optimizer(trainer, module):
    trainer.optimizers = [optim.AdamW(module.parameters(), 0.05)]


def reload_optimizer(trainer, module):
    state = trainer.optimizers[0].state_dict()
    state["state"] = {key: {"momentum_buffer": -own["momentum_buffer"]} for key, own in state["state"].items()}
    trainer.optimizers[0].load_state_dict(state)


def add_layer(trainer, module):
    module.net.append(nn.Linear(2, 2))
    trainer.optimizers[0].add_param_group({"params": module.net[-1].parameters(), "lr": 0.3})


CHANGES = {
    "settings": lambda trainer, _: trainer.optimizers[0].param_groups[0].update(lr=0.3, weight_decay=0, nesterov=True),
    "optimizer": replace_optimizer,
    "state": reload_optimizer,
    "no state": lambda trainer, _: trainer.optimizers[0].state.clear(),
    "layer": add_layer,
    "frozen": lambda _, module: module.net[0].requires_grad_(False),
    "mode": lambda _, module: module.eval(),
    "attribute": lambda _, module: setattr(module.net[2], "p", 0.6),
    "weights": lambda _, module: setattr(module.net[0].weight, "data", torch.ones(8, 4)),
    "forward hook": lambda _, module: module.net[0].register_forward_hook(lambda layer, inputs, output: 2 * output),
    "step": lambda _, module: setattr(module, "training_step", lambda batch: module(batch).abs().mean()),
    "clipping": lambda trainer, _: setattr(trainer, "gradient_clip_val", 0.01),
    "accumulation": lambda trainer, _: setattr(trainer, "accumulate_grad_batches", 2),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_steps_takes_effect(change):
    backend = both(partial(Net, 0.2), arguments=lambda: {"callbacks": calling("on_train_batch_start", change)})[2]
    assert "step" in backend.runs[-1]


def test_a_limit_for_clipping_that_keeps_changing():
    class Adaptive(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.trainer.gradient_clip_val = 0.3 / (1 + self.global_step)

    assert both(Adaptive, arguments=lambda: {"gradient_clip_algorithm": "value"})[2].graphs == ["backward+step"]


class Weighted(Net):
    """Some batches have no labelled sample, and so a loss of NaN."""

    def __init__(self, weigh=lambda labelled: labelled.sum()):
        super().__init__(optimizer=adam)
        self.weigh = weigh

    def training_step(self, batch, batch_idx):
        labelled = batch[1][:, 0] > 0.5
        loss = ((self(batch) - batch[1]).square().mean(1) * labelled).sum() / labelled.sum()
        return {"loss": loss, "loss_weight": self.weigh(labelled)}

    def configure_optimizers(self):
        own = super().configure_optimizers()
        return [own], [{"scheduler": lr_scheduler.ExponentialLR(own, 0.9), "interval": "step"}]


@pytest.mark.parametrize(("accumulate", "weighting"), [(1, "samples"), (4, "samples"), (4, "equal")])
def test_loss_weights_and_accumulation(accumulate, weighting):
    assert {bool((targets[:, 0] > 0.5).any()) for _, targets in list(loader(2))[1:-1]} == {False, True}
    arguments = {"accumulate_grad_batches": accumulate, "loss_weighting": weighting, "gradient_clip_val": 1.0}
    backend = both(Weighted, loader(2), lambda: arguments)[2]
    assert backend.graphs == (["backward+step"] if accumulate == 1 else ["backward", "step"])


def test_accumulation_against_a_hand_written_loop():
    fit(model := Net(), accumulate_grad_batches=3)
    assert_same_weights(model.net, plain_loop(loader(12), epochs=2), 1e-6)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_step_that_skips_batches(accumulate):
    class Skipping(Net):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 2 else {"loss": self.loss(batch), "loss_weight": int(batch_idx != 3)}

    both(Skipping, arguments=lambda: {"accumulate_grad_batches": accumulate})


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16-mixed", 1e-6), ("64-true", 1e-12), ("bf16-true", 0.02)])
def test_precisions(precision, tolerance):
    _, backend = fit(model := Net(), precision=precision)
    assert_same_weights(model.net, plain_loop(loader(), epochs=2, precision=precision), tolerance)
    assert backend.graphs == ["backward+step"]


class Overflowing(Weighted):
    def __init__(self):
        super().__init__()
        self.register_buffer("factor", torch.ones(()))
        self.history = []

    def on_train_batch_start(self, batch, batch_idx):
        self.factor.fill_(1e9 if self.global_step in (0, 3, 4) else 1)
        self.history.append((self.trainer.scaler.get_scale(), self.lr_schedulers().last_epoch))

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * self.factor


@pytest.mark.parametrize("accumulate", [1, 2])
def test_float16_skips_the_steps_that_overflow(accumulate):
    def arguments():
        return {"plugins": fp16(growth_interval=2), "gradient_clip_val": 0.5, "accumulate_grad_batches": accumulate}

    model, expected, backend = both(Overflowing, arguments=arguments, tolerance=1e-4)
    assert model.history == expected.history and min(model.history)[0] < 512
    assert backend.graphs == (["backward+step"] if accumulate == 1 else ["backward", "step"])


def test_batches_of_many_shapes_share_a_graph():
    batches = [(torch.randn(rows, 4), torch.randn(rows, 2)) for rows in range(2, 14)]
    assert both(Net, torch.utils.data.DataLoader(batches, batch_size=None))[2].graphs == ["backward+step"] * 2


def test_each_fit_has_its_own_graphs():
    """So a sweep never reaches the limit of recompilations."""
    for size in (2, 3):
        assert fit(Net(), loader(size), max_steps=3)[1].graphs == ["backward+step"]


# In parts


class BetweenBackwardAndStep(Net):
    def on_before_optimizer_step(self, optimizer):
        self.net[0].weight.grad.mul_(0.1)


class BeforeBackward(Net):
    def on_before_backward(self, loss):
        loss.register_hook(lambda gradient: gradient * 0.1)


class OwnClipping(Net):
    def configure_gradient_clipping(self, optimizer, *args):
        self.clip_gradients(optimizer, 0.01, "value")


class OwnBackward(Net):
    def backward(self, loss):
        (0.1 * loss).backward()


class Breaking(Net):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        return loss * 0.1 if loss > 1 else loss


class DrawingFromNumpy(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (np.random.rand() + random.random())


class WarmingUp(Net):
    def training_step(self, batch, batch_idx):
        if self.current_epoch:
            self.groups[0]["lr"] = 0.5 if batch_idx % 2 else 0.01
        return self.loss(batch)

    def configure_optimizers(self):
        self.groups = (own := super().configure_optimizers()).param_groups
        return own


class PartlyOptimized(Net):
    def configure_optimizers(self):
        return sgd(self.net[3].parameters())


class HookedParameter(Net):
    def on_train_epoch_start(self):
        if self.current_epoch:
            self.net[0].weight.register_hook(torch.zeros_like)


class HookedOptimizer(Net):
    def on_train_epoch_start(self):
        if self.current_epoch:
            self.trainer.optimizers[0].register_step_post_hook(lambda *_: self.net[0].weight.data.mul_(0.9))


class Sparse(Net):
    def __init__(self):
        super().__init__(optimizer=partial(optim.SGD, lr=0.1))
        self.table = nn.Embedding(2, 2, sparse=True)

    def loss(self, batch):
        return mse_loss(self(batch) + self.table((batch[0][:, 0] > 0).long()), batch[1])


class Halved(optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad.mul_(0.5)
        super().step()


IN_PARTS = {
    "BetweenBackwardAndStep.on_before_optimizer_step runs between": (BetweenBackwardAndStep, ["backward", "step"]),
    "its own configure_gradient_clipping": (OwnClipping, ["backward", "step"]),
    "training_step changes the optimizer": (WarmingUp, ["backward", "step"]),
    "BeforeBackward.on_before_backward runs before": (BeforeBackward, ["forward", "step"]),
    "its own backward": (OwnBackward, ["forward", "step"]),
    f"graph break at {__file__}": (Breaking, ["forward", "step"]),
    "graph break": (DrawingFromNumpy, ["forward", "step"]),
    "no parameter of the optimizer": (PartlyOptimized, ["forward", "step"]),
    "a parameter has a hook": (HookedParameter, ["forward", "step"]),
    "SGD has a hook around its step": (HookedOptimizer, ["backward"]),
    "the step of Halved cannot be traced": (partial(Net, optimizer=partial(Halved, lr=0.1)), ["backward"]),
    "the optimizer runs the step again": (
        partial(Net, optimizer=partial(optim.LBFGS, lr=0.1, max_iter=2)),
        ["forward"],
    ),
    "sharded, sparse or complex": (Sparse, ["forward"]),
    "makes its own updates": (Adversaries, ["forward"]),
}


@pytest.mark.parametrize("reason", IN_PARTS, ids=lambda reason: reason.split(" at /")[0])
def test_what_prevents_one_graph_is_said_once_and_the_rest_is_compiled(reason):
    build, parts = IN_PARTS[reason]
    with says_once(reason):
        backend = both(build, loader(samples=24), tolerance=1e-5)[2]
    assert backend.runs[-len(parts) :] == parts


def test_a_plugins_overrides_are_called():
    class Damped(pl.strategies.SingleDeviceStrategy):
        def optimizer_step(self, optimizer, closure=None):
            for gradient in self.named_gradients().values():
                gradient.mul_(0.1)
            return super().optimizer_step(optimizer, closure)

    with says_once("Damped has its own optimizer_step"):
        assert both(Net, arguments=lambda: {"strategy": Damped()})[2].graphs == ["forward", "step"]


def test_a_step_that_needs_a_new_graph_each_time():
    class Appending(Net):
        def on_train_start(self):
            self.losses = []

        def training_step(self, batch, batch_idx):
            self.losses.append(loss := self.loss(batch))
            return loss

    with says_once(".losses) == 4`"):
        model, expected, backend = both(Appending)
    torch.testing.assert_close(model.losses, expected.losses)
    assert backend.graphs == ["backward+step"] * 4 + ["step"]


def test_a_step_that_reads_the_counters():
    class Annealing(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.beta = 0.9**self.global_step

        def training_step(self, batch, batch_idx):
            return self.loss(batch) * self.beta / (1 + self.global_step + self.current_epoch)

    assert len(both(Annealing, arguments=lambda: {"max_epochs": 4})[2].graphs) <= 3


@pytest.mark.skipif(not hasattr(torch._dynamo.config, "trace_autograd_ops"), reason="this torch cannot trace it")
def test_a_step_that_differentiates_by_its_inputs():
    class Penalised(Net):
        def training_step(self, batch, batch_idx):
            outputs = self.net(inputs := batch[0].clone().requires_grad_())
            (slopes,) = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
            return mse_loss(outputs, batch[1]) + slopes.square().mean()

    assert both(Penalised)[2].graphs == ["backward+step"]


def test_a_backend_that_fails():
    def failing(graph, inputs):
        raise NotImplementedError("no kernel")

    with says_once("compiler has failed (no kernel)"):
        trainer(compile={"mode": "update", "backend": failing}).fit(model := Net(), loader())
    assert_same_weights(model.net, plain_loop(loader()))


def test_a_resume_says_that_dynamic_shapes_may_round_otherwise(capsys):
    batches = torch.utils.data.DataLoader([(torch.ones(rows, 4), torch.ones(rows, 2)) for rows in (2, 3, 4, 5)], None)
    for data, is_said in ((loader(), False), (batches, True)):
        fit(Net(), data, max_epochs=1)[0].save_checkpoint("saved.ckpt")
        trainer(max_epochs=2).fit(Net(), data, ckpt_path="saved.ckpt")
        assert ("gone over to other graphs" in "".join(capsys.readouterr())) == is_said


def test_an_error_in_the_step_is_the_users_own():
    class Failing(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) if batch_idx < 2 else self(batch)

    with pytest.raises(pl.ConfigurationError, match="Reduce it to one number"):
        fit(Failing())


def test_an_unknown_keyword_is_refused():
    with pytest.raises(pl.ConfigurationError, match="no keyword 'fullgraph'"):
        trainer(compile={"mode": "update", "fullgraph": True})


def test_without_a_cpp_compiler():
    with (
        torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler")}),
        pytest.raises(pl.ConfigurationError, match=r"needs a C\+\+ compiler.*CXX"),
    ):
        trainer(compile="update").fit(Net(), loader())


# With Inductor


class Resumable(Thorough):
    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.BatchNorm1d(8, affine=False))
        self.net[0].bias.requires_grad_(False)  # Batch norm leaves it only rounding errors, which Adam would magnify.

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), on_step=False, on_epoch=True)
        return loss * random.uniform(0.5, 1.5)  # Under plain torch.compile, Inductor misreads this number.


@pytest.mark.processes
@pytest.mark.compiles
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.real_gpu])])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_inductor_gives_the_eager_result_and_an_exact_resume(device, accumulate, tmp_path):
    def train(compile, ckpt_path=None, **arguments):
        pl.seed_everything(3, verbose=False)
        options = {"max_epochs": 3, "gradient_clip_val": 0.5, "accumulate_grad_batches": accumulate} | arguments
        run = trainer(accelerator=device, devices=1, compile=compile, **options)
        run.fit(model := Resumable(), loader(shuffle=True), ckpt_path=ckpt_path)
        return model

    saving = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1)
    unbroken = train("update", callbacks=saving, enable_checkpointing=True)
    assert_same_weights(unbroken, train(False), 1e-5)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*ModelCheckpoint")
        assert_same_weights(train("update", tmp_path / "step=8.ckpt"), unbroken)
        assert_same_weights(train(False, tmp_path / "step=8.ckpt"), unbroken, 1e-5)


@pytest.mark.processes
@pytest.mark.compiles
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.real_gpu])])
def test_inductor_skips_the_steps_that_overflow(device):
    def train(compile):
        plugin = fp16(device=device, growth_interval=2)
        run = trainer(accelerator=device, devices=1, compile=compile, plugins=plugin, max_epochs=2)
        run.fit(model := Overflowing(), loader())
        return model

    model, expected = train("update"), train(False)
    assert model.history == expected.history
    assert_same_weights(model, expected, 2e-3)
