"""Fabric in one process, and whole programs. tests/large_models has its loops on several ranks."""

import copy
import csv
from pathlib import Path

import pytest
import torch
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import torchere as pl
from torchere.alias import names
from torchere.loggers import CSVLogger

from jobs import PYTHON, run
from reference import Net, Noisy, Stream, assert_same_weights, dataset, fp16, loader, network, plain_loop, sgd


def on_cpu(**arguments):
    return pl.Fabric(accelerator="cpu", quiet=True, **arguments)


def trained(fabric, batches):
    model = network()
    model, optimizer = fabric.setup(model, sgd(model.parameters()))
    for inputs, targets in fabric.setup_dataloaders(batches):
        optimizer.zero_grad()
        with fabric.autocast():
            outputs = model(inputs)
            loss = mse_loss(outputs, targets.to(outputs.dtype))
        fabric.backward(loss)
        fabric.clip_gradients(model, optimizer, max_norm=0.5)
        optimizer.step()
    return model


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_one_device_gives_the_bits_of_a_plain_loop(precision):
    fabric = on_cpu(precision=fp16() if precision == "16-mixed" else precision)
    assert_same_weights(trained(fabric, loader()), plain_loop(loader(), clip=0.5, precision=precision))


@pytest.mark.parametrize(
    ("arguments", "tolerance"),
    [({"strategy": "dp", "devices": 3}, 1e-6), ({"precision": "64-true"}, 1e-6), ({"precision": "bf16-true"}, 0.03)],
    ids=str,
)
def test_other_set_ups(arguments, tolerance):
    assert_same_weights(trained(on_cpu(**arguments), loader()).float(), plain_loop(loader(), clip=0.5), tolerance)


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Noisy(10), 3, shuffle=True),
        lambda: DataLoader(Noisy(10), 3, shuffle=True, generator=torch.Generator().manual_seed(1), drop_last=True),
        lambda: DataLoader(Stream(dataset(10)), 3),
        lambda: StatefulDataLoader(Noisy(10), 3, shuffle=True),
        lambda: list(loader(3, 10)),
    ],
    ids=["shuffled", "own generator", "stream", "stateful", "list"],
)
def test_a_loader_resumes_from_every_batch_and_every_end(make):
    def drawn(path=None):
        pl.seed_everything(5 if path else 0, verbose=False)
        fabric, seen = on_cpu(), []
        state = {"data": fabric.setup_dataloaders(make()), "epoch": 0}
        if path:
            fabric.load(path, state)
        while state["epoch"] < 3:
            for batch in state["data"]:
                seen.append(batch[0].sum().item() + torch.rand(()).item())
                path or fabric.save(f"{len(seen)}.batch", state)
            state["epoch"] += 1
            path or fabric.save(f"{len(seen)}.end", state)
        return seen

    unbroken = drawn()
    for path in Path().iterdir():
        assert drawn(path) == unbroken[int(path.stem) :], path


def test_a_pass_within_a_pass_and_a_save_after_break():
    batches = (fabric := on_cpu()).setup_dataloaders(DataLoader(range(6), 2))
    seen = []
    for batch in batches:
        seen.append((batch.tolist(), sum(map(len, batches))))
        if len(seen) == 2:
            break
    assert seen == [([0, 1], 6), ([2, 3], 6)] and batches.batch_size == 2
    fabric.save("saved", {"data": batches})
    fabric.load("saved", {"data": batches})
    assert [batch.tolist() for batch in batches] == [[4, 5]]


def test_save_and_load_plain_values_filters_and_mistakes():
    model = trained(fabric := on_cpu(), loader())
    fabric.save("saved", {"model": model, "step": 3, "note": "a"}, filter={"model": lambda name, _: "bias" in name})
    assert list(torch.load("saved")["model"]) == ["0.bias", "3.bias"]
    state = {"model": network(), "step": 0, "absent": 1}
    with pytest.raises(KeyError, match="has no 'absent'"):
        fabric.load("saved", state)
    assert fabric.load("saved", state, strict=False) == {"note": "a"} and (state["step"], state["absent"]) == (3, 1)
    assert torch.equal(state["model"][0].bias, model.module[0].bias)
    with pytest.raises(pl.ConfigurationError, match="setup_dataloaders first"):
        fabric.save("saved", {"data": loader()})
    with pytest.raises(pl.ConfigurationError, match="has been set up already"):
        fabric.setup(model)


def test_a_lightning_module_logs_callbacks_are_called_and_a_copy_is_plain():
    class Model(Net):
        def training_step(self, batch, batch_idx):
            self.log("samples", len(batch[0]))
            self.manual_backward(self.loss(batch))
            self.optimizers().step(), self.optimizers().zero_grad()

        def on_stop(self, reason):
            self.reason = reason

    def loop(fabric, batches):
        model = Model()
        model, _ = fabric.setup(model, model.configure_optimizers())
        for index, batch in enumerate(fabric.setup_dataloaders(batches)):
            model.training_step(batch, index)
        fabric.call("on_stop", reason="done", other=1)
        return model

    model = (fabric := on_cpu(loggers=CSVLogger("."))).launch(loop, loader())
    assert_same_weights(model.net, plain_loop(loader()))
    assert model.reason == "done" and model.fabric is fabric and type(copy.deepcopy(model)) is Model
    with open(Path(fabric.logger.log_dir, "metrics.csv")) as table:
        assert [float(row["samples"]) for row in csv.DictReader(table)] == [4, 4, 4, 4, 4, 3]


def test_the_alias_has_fabrics_throughput_monitor_and_advice_on_workers(monkeypatch):
    offered = names.offered_by("lightning.fabric.utilities")
    monitor = offered["ThroughputMonitor"].find()(fabric := on_cpu(loggers=CSVLogger(".")), window_size=2)
    for second in (1, 2):
        monitor.update(time=second, batches=second, samples=8 * second)
        monitor.compute_and_log()
    fabric.logger.save()
    with open(Path(fabric.logger.log_dir, "metrics.csv")) as table:
        assert [(row["step"], row["device/samples_per_sec"]) for row in csv.DictReader(table)] == [
            ("0", ""),
            ("1", "8.0"),
        ]
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    assert [offered["suggested_max_num_workers"].find()(ranks) for ranks in (1, 4, 32)] == [15, 3, 1]


def test_a_subclass_with_a_run_method():
    class Program(pl.Fabric):
        def run(self, batches):
            return trained(self, batches)

    assert_same_weights(Program(accelerator="cpu").run(loader()), plain_loop(loader(), clip=0.5))


PROGRAM = """
import quick_start, sys, time, torch
import lightning as L
from lightning.fabric.loggers import CSVLogger
from reference import assert_same_weights, loader, plain_loop
from test_fabric import trained

def main(fabric):
    assert_same_weights(trained(fabric, loader(4, 17)), plain_loop(loader(8, 17), clip=0.5), 1e-6)
    fabric.log("answer", torch.tensor(42))
    return "returned"

if __name__ == "__main__":
    how = sys.argv[1]
    strategy = "ddp_fork" if how == "fork" else "ddp"
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy=strategy, loggers=CSVLogger(root_dir="."))
    print(fabric.launch(main) if how == "fork" else fabric.launch() or main(fabric))
    if how in ("raise", "alone"):
        fabric.save("latest.ckpt", {})  # This writes the logs too.
    if fabric.global_rank == 1 and how == "raise":
        raise ValueError("only here")
    if fabric.global_rank == 0 and how in ("raise", "alone"):
        trained(fabric, [*loader()]) if how == "raise" else fabric.barrier()
    time.sleep(3 * (fabric.global_rank == 1 and how == "script"))
    print("ended on", fabric.global_rank)
"""


@pytest.mark.processes
@pytest.mark.large_models
@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ("script", "ended on 1"),
        ("fork", "returned"),
        ("raise", "only here"),
        ("alone", "is at 'the end of the program'"),
    ],
)
def test_a_program_for_lightnings_fabric_runs_and_never_hangs(how, expected):
    Path("program.py").write_text(PROGRAM)
    job = run(PYTHON, "-m", "torchere", "run", "program.py", how, timeout=90, succeeds=how in ("script", "fork"))
    assert expected in job.output
    assert "42" in Path("lightning_logs/version_0/metrics.csv").read_text()
