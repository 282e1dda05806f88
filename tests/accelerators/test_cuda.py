"""One process on a GPU, real or simulated. One card is enough."""

import re
from functools import partial

import pytest
import torch
from torch import nn
from torchmetrics import MeanAbsoluteError, MetricCollection

import torchere as pl
from torchere.testing import check_plugin

import simulated_gpu
from gpu_probes import keep_busy, memory_held, memory_held_at_rest, two_gpus
from jobs import PYTHON, TESTS, run
from precisions import PRECISIONS, check_precision
from reference import Adversaries, Net, Scalar, adam, assert_same_weights, loader, numbers, plain_loop, sgd, trainer

pytestmark = pytest.mark.cuda


def on_gpu(strategy="single_device", **arguments):
    return trainer(accelerator="cuda", strategy=strategy, devices=two_gpus() if strategy == "dp" else 1, **arguments)


@pytest.mark.processes
def test_the_digits_example_with_dp_in_float16():
    pytest.importorskip("sklearn")
    devices = "2" if torch.cuda.device_count() > 1 else "0,0"
    options = ("--accelerator=cuda", "--strategy=dp", f"--devices={devices}", "--precision=16")
    output = run(PYTHON, TESTS.parent / "examples" / "digits.py", *options, timeout=400).output
    assert "accelerator=cuda, strategy=dp, devices=2, precision=16-mixed" in output
    assert float(re.search(r"Held-out accuracy: ([\d.]+)", output)[1]) >= 95


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("strategy", ["single_device", "dp"])
def test_every_precision(strategy, precision):
    devices = two_gpus() if strategy == "dp" else 1
    check_precision(precision, exact=devices == 1, device="cuda", strategy=strategy, devices=devices)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
@pytest.mark.parametrize(("strategy", "count"), [("single_device", 1), ("dp", 1), ("dp", 2)])
def test_the_conformance_kit(strategy, count, precision):
    check_plugin(strategy, accelerator="cuda", devices=two_gpus()[:count], precision=precision)


def test_float32_ends_on_the_plain_loops_bits():
    expected = plain_loop(loader(shuffle=True), epochs=3, dropout=0.5, device="cuda")
    torch.manual_seed(0)
    trainer(accelerator="auto", devices=1, max_epochs=3).fit(model := Net(dropout=0.5), loader(shuffle=True))
    assert_same_weights(model.net, expected)


# Where things are


@pytest.mark.parametrize("depth", [None, 0, 2])
@pytest.mark.parametrize("strategy", ["single_device", "dp"])
def test_hooks_get_batches_outputs_and_logged_values_on_the_modules_device(strategy, depth):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            self.log("loss", loss := self.loss(batch), on_epoch=True)
            return loss

        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            return self(batch)

        def note(self, *values):
            logged = [self.trainer.callback_metrics, self.trainer.logged_metrics]
            pl.data.map_tensors([values, logged], lambda tensor: devices.add(tensor.device))
            return values[0] if values else None

        on_after_batch_transfer = on_train_batch_start = on_train_batch_end = on_before_backward = note
        on_validation_batch_start = on_validation_batch_end = on_validation_end = on_train_epoch_end = note

    devices = set()
    (fitted := on_gpu(strategy, prefetch_batches=depth)).fit(Model(), loader(), loader())
    assert devices == {torch.device("cuda", 0)}
    assert {value.device.type for value in fitted.callback_metrics.values()} == {"cpu"}


def test_under_dp_a_metric_answers_on_the_replicas_device():
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.error, self.more = MeanAbsoluteError(), MetricCollection({"again": MeanAbsoluteError()})

        def validation_step(self, batch, batch_idx):
            keep_busy()
            outputs = self(batch)
            values = [self.error(outputs, batch[1]), self.more(outputs, batch[1])["again"], self.error.total]
            values += [self.error.compute(), self.more["again"].compute(), self.error]
            assert {value.device for value in values} == {outputs.device}
            self.log("error", self.error)

    expected = trainer().validate(Model(), loader(), verbose=False)
    with torch.cuda.stream(torch.cuda.Stream()):  # Which the replicas' threads must all follow.
        assert on_gpu("dp").validate(Model(), loader(), verbose=False) == [pytest.approx(expected[0])]


@pytest.mark.parametrize("threaded", [None, False])
def test_under_dp_each_replica_draws_numbers_of_its_own_on_its_device(threaded):
    class Model(Net):
        def predict_step(self, batch, batch_idx):
            return torch.rand(2, device="cuda") + batch

    def draw():
        torch.manual_seed(1)
        strategy = pl.strategies.DataParallelStrategy(threaded=threaded)
        (drawn,) = trainer(accelerator="cuda", strategy=strategy, devices=two_gpus()).predict(Model(), [torch.zeros(4)])
        return drawn.tolist()

    assert len(set(draw())) == 4 and draw() == draw()


def test_under_dp_an_output_on_the_host_stays_there():
    class Model(Net):
        def validation_step(self, batch, batch_idx):
            return batch[0].cpu()

        def on_validation_batch_end(self, outputs, batch, batch_idx):
            self.rows = outputs.numpy()

    on_gpu("dp").validate(model := Model(), loader(23), verbose=False)
    assert model.rows.shape == (23, 4)


@pytest.mark.parametrize("first", range(4))
@pytest.mark.parametrize("strategy", ["single_device", "dp"])
def test_a_name_may_be_logged_from_anywhere(strategy, first):
    class Model(Scalar):
        def test_step(self, batch, batch_idx):
            for reduction in ("mean", "sum", "min", "max"):
                value = getattr(batch, reduction)()
                forms = [value.cpu(), value, value.item(), value.to(two_gpus()[1])]
                self.log(reduction, forms[(first + batch_idx + batch.device.index) % 4], reduce_fx=reduction)

    (results,) = on_gpu(strategy).test(Model(), numbers([3, 4, 9, 5, 2, 1, 6, 7, 8, 5], 2), verbose=False)
    assert results == {"mean": 5, "sum": 50, "min": 1, "max": 9}


@pytest.mark.parametrize(
    "optimizer",
    [sgd, adam, partial(torch.optim.Adam, fused=True), torch.optim.Adagrad, torch.optim.NAdam, torch.optim.LBFGS],
    ids=["sgd", "adam", "fused", "adagrad", "nadam", "lbfgs"],
)
def test_an_optimizer_that_was_built_on_the_host_serves_two_fits(optimizer):
    def fit_twice(make_trainer):
        kept = optimizer((model := Net()).parameters())
        model.configure_optimizers = lambda: kept
        for _ in range(2):
            make_trainer().fit(model, loader(23))
        return model

    assert_same_weights(fit_twice(on_gpu), fit_twice(trainer), 1e-2 if optimizer is torch.optim.LBFGS else 1e-5)


def test_each_part_of_an_optimizers_state_returns_to_where_it_was():
    class Model(Net):
        def on_train_batch_start(self, batch, batch_idx):
            places.append({name: value.device.type for name, value in kept.state[self.net[0].bias].items()})

    places, kept = [], torch.optim.NAdam((model := Model()).parameters())
    model.configure_optimizers = lambda: kept
    for _ in range(2):
        on_gpu().fit(model, loader(12))
    assert places[1] == places[2] == {"step": "cpu", "mu_product": "cpu", "exp_avg": "cuda", "exp_avg_sq": "cuda"}


# After a run


class Keeping(Net):
    """Gives the Trainer all that it could hold on to."""

    def __init__(self):
        super().__init__(optimizer=partial(torch.optim.Adam, lr=0.01, fused=True))
        self.error = MeanAbsoluteError()

    def training_step(self, batch, batch_idx):
        self.error(self(batch), batch[1])  # Its value for the step has a graph.
        self.log_dict({"loss": self.loss(batch), "error": self.error}, prog_bar=True, on_epoch=True)
        return self.loss(batch)


def assert_leaves_nothing(fit):
    before = memory_held_at_rest()
    kept = fit()
    after = memory_held()
    assert kept and after[0] <= before[0] and after[1] <= before[1], (before, after)


@pytest.mark.parametrize("stop", [{}, {"max_steps": 2}], ids=["whole epoch", "cut short"])
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@pytest.mark.parametrize("strategy", ["single_device", "dp"])
def test_nothing_is_left_on_the_gpu(strategy, precision, stop):
    def fit():
        defaults = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"))
        fitted = on_gpu(strategy, precision=precision, callbacks=pl.callbacks.EMAWeightAveraging(), **defaults | stop)
        fitted.fit(Keeping(), loader(), loader())
        return fitted

    assert_leaves_nothing(fit)


def test_nor_after_an_exception():
    class Failing(pl.Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            raise ZeroDivisionError

    def fit():
        fitted = on_gpu(callbacks=[pl.callbacks.WeightAveraging(), Failing()])
        with pytest.raises(ZeroDivisionError):
            fitted.fit(Net(), loader())
        return fitted

    assert_leaves_nothing(fit)


def test_nor_after_manual_optimisation_a_test_or_a_prediction():
    def work():
        manual, tester, predictor = on_gpu(precision=16), on_gpu(), on_gpu(prefetch_batches=2)
        manual.fit(Adversaries(), loader())
        tester.test(Net(), iter(loader()), verbose=False)
        return manual, tester, predictor, predictor.predict(Net(), loader())

    assert_leaves_nothing(work)


# An accelerator of the user's


class Mine(pl.Accelerator):
    """Says only which devices it has."""

    device_type = "cuda"

    @classmethod
    def auto_device_count(cls):
        return torch.accelerator.device_count()


def test_a_users_accelerator_keeps_every_promise_with_the_devices_random_state():
    check_plugin(Mine, devices=[two_gpus()[1]])
    assert torch.accelerator.current_device_index() == two_gpus()[1]
    torch.accelerator.set_device_index(0)


@pytest.mark.simulator
def test_a_users_accelerator_gets_pinned_copies_and_a_profiler_that_waits():
    trainer(accelerator=Mine(), devices=1, profiler="simple").fit(Net(), loader(512, 1024))
    assert {copy.how for copy in simulated_gpu.copies() if copy.bytes >= 2048} == {"asynchronous"}
    assert sum(wait.place.startswith("simple.py") for wait in simulated_gpu.host_waits()) > 10


def test_a_model_summary_and_a_checkpoint_of_a_recurrent_model():
    class Model(Net):
        example_input_array = ([torch.ones(2, 4)],)

        def __init__(self):
            super().__init__()
            self.recurrent = nn.GRU(4, 4)

        def forward(self, batch):
            return self.net(self.recurrent(batch[0])[0])

    fitted = on_gpu(enable_model_summary=True, enable_checkpointing=True, plugins=pl.plugins.AsyncCheckpointIO())
    fitted.fit(model := Model(), loader())
    assert_same_weights(Model.load_from_checkpoint(fitted.checkpoint_callback.best_model_path), model)


def test_a_second_trainer_leaves_the_running_module_on_the_gpu():
    class Testing(Net):
        def on_train_epoch_end(self):
            on_gpu().test(self, loader(), verbose=False)
            with pytest.raises(pl.ConfigurationError, match="move it to cpu"):
                trainer().test(self, loader())

    on_gpu(max_epochs=2).fit(model := Testing(), loader())
    assert_same_weights(model.net, plain_loop(loader(), epochs=2, device="cuda"))
