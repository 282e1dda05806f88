"""Steps under torch.compile."""

import pytest
import torch

import torchere as pl

from reference import Adversaries, Net, assert_same_weights, loader, plain_loop, trainer


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Logging(Net):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, prog_bar=True, on_epoch=True)
        self.log_dict({"twice": 2 * loss, "one": 1.0}, batch_size=len(batch[0]))
        return loss


@pytest.mark.parametrize("how", ["argument", "module"])
def test_logging_causes_no_graph_break_and_no_recompilation(how):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    graphs, model, options = [], Logging(), {"backend": backend, "fullgraph": True}
    arguments = {"max_epochs": 3, "accumulate_grad_batches": 2, "logger": True, "log_every_n_steps": 2}
    run = trainer(compile=options if how == "argument" else False, **arguments)
    run.fit(torch.compile(model, **options) if how == "module" else model, loader(samples=24), loader(samples=8))
    (eager := trainer(**arguments)).fit(Logging(), loader(samples=24), loader(samples=8))
    assert len(graphs) == 2  # One for training and one for validation.
    assert_same_weights(model, eager.model)
    assert run.callback_metrics == eager.callback_metrics and len(run.callback_metrics) == 6


def test_manual_optimisation():
    trainer().fit(expected := Adversaries(), loader())
    (run := trainer(compile={"backend": "aot_eager"})).fit(model := Adversaries(), loader())
    assert_same_weights(model, expected, 1e-6)
    assert run.callback_metrics["samples"] == 23


@pytest.mark.processes
@pytest.mark.compiles
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("device", "mode"),
    [("cpu", True), pytest.param("cuda", "reduce-overhead", marks=[pytest.mark.cuda, pytest.mark.real_gpu])],
)
def test_the_real_compiler(device, mode):
    run = trainer(accelerator=device, devices=1, compile=mode, accumulate_grad_batches=2, max_epochs=3)
    run.fit(model := Logging(), loader(samples=24), loader(samples=8))
    assert_same_weights(model.net, plain_loop(loader(8, 24), epochs=3), 1e-5)
    torch.testing.assert_close(
        torch.cat(run.predict(model, loader(samples=24))), model(loader(samples=24).dataset.tensors)
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"compile": "fast"}, "'reduce-overhead'"), ({"compile": True, "strategy": "dp"}, "'dp' cannot run steps under")],
)
def test_what_cannot_work_is_refused(arguments, message):
    with pytest.raises(pl.ConfigurationError, match=message):
        trainer(**arguments)
