"""What a Trainer adds to a hand-written loop on the CPU."""

import compileall
import json
import socket
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

import torchere as pl
from benchmarks import tiny
from benchmarks.measure import QUIET, Row, added_to, interleaved, listing, run_module
from benchmarks.memory import resident

DEFAULTS = dict.fromkeys(QUIET)
TRAINERS = ("torchere", "Lightning")
AS_ON_GPUS = "torchere as on GPUs"


def against_lightning(
    title: str, by_hand: Callable[[], float], rivals: dict[str, Any], rounds: int, target: float
) -> Row:
    base, added = added_to(by_hand, rivals, rounds)
    details = f"by hand {base * 1e6:,.0f} µs; added: {listing(added, 'µs')}"
    return Row(
        f"{title}: added time / Lightning's",
        added["torchere"] / added["Lightning"],
        details,
        at_most=target,
        bars=added,
    )


def tiny_step(quick: bool) -> Iterator[Row]:
    data, rounds = tiny.batches(5 if quick else 200), 0 if quick else 31
    by_hand = partial(tiny.by_hand, data)
    bare = {name: partial(tiny.with_trainer, name, data) for name in TRAINERS}
    others = {"Fabric": tiny.with_fabric, "Accelerate": tiny.with_accelerate, "Ignite": tiny.with_ignite}
    bare |= {name: partial(function, data) for name, function in others.items()}
    yield against_lightning("A tiny step, with no logger, bar or checkpoints", by_hand, bare, rounds, 0.08)

    logging = {name: partial(tiny.with_trainer, name, data, logs=1) for name in TRAINERS}
    yield against_lightning("The same with one log", by_hand, logging, rounds, 0.08)

    data = tiny.batches(5 if quick else 500)
    full = {name: partial(tiny.with_trainer, name, data, logs=3, **DEFAULTS) for name in TRAINERS}
    title = "A tiny step, with all defaults and three logs"
    yield against_lightning(title, partial(tiny.by_hand, data), full, rounds // 3, 0.04)


def own_loop(quick: bool) -> Iterator[Row]:
    data, rounds = tiny.batches(5 if quick else 200), 0 if quick else 31
    packages = {"torchere": "torchere", "Lightning": "lightning"}
    fabrics = {title: partial(tiny.with_fabric, data, name) for title, name in packages.items()}
    yield against_lightning("A tiny step under Fabric", partial(tiny.by_hand, data), fabrics, rounds, 1)
    fabrics = {title: partial(tiny.with_fabric_and_loader, name, data) for title, name in packages.items()}
    by_hand = partial(tiny.by_hand, tiny.loader_of(data))
    yield against_lightning("The same from a DataLoader that Fabric has set up", by_hand, fabrics, rounds, 1)


def validation_step(quick: bool) -> Iterator[Row]:
    data = tiny.batches(5 if quick else 500)
    rivals = {name: partial(tiny.with_trainer, name, data, call="validate") for name in TRAINERS}
    by_hand = partial(tiny.validation_by_hand, data)
    yield against_lightning("A validation step with one log", by_hand, rivals, 0 if quick else 11, 1 / 5)


def short_epochs(quick: bool) -> Iterator[Row]:
    epochs = 2 if quick else 5000
    fit = partial(tiny.with_trainer, data=tiny.batches(1), epochs=epochs, enable_checkpointing=None)
    rivals = {name: partial(fit, name) for name in TRAINERS}
    by_hand = partial(tiny.by_hand, tiny.batches(epochs))
    yield against_lightning(
        "Each of 5,000 one-batch epochs, with the default checkpoint", by_hand, rivals, 0 if quick else 1, 1 / 5
    )


def two_ranks(quick: bool) -> Iterator[Row]:
    with socket.create_server(("127.0.0.1", 0)) as server:
        meeting = ("--master-addr=127.0.0.1", f"--master-port={server.getsockname()[1]}")
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=2", *meeting)
    seconds = run_module(__name__, *((5, 0) if quick else (500, 11)), launcher=torchrun)
    for name, path in (("torchere", ""), (AS_ON_GPUS, ", with an all-reduce for the control values as on GPUs")):
        ratio = seconds[name] / seconds["by hand"]
        title = f"A tiny step on two gloo ranks{path} / hand-written DDP"
        yield Row(title, ratio, listing(seconds, "µs"), at_most=1.05)


class SeparateVotes(pl.strategies.DDPStrategy):
    """Takes a GPU job's path on the CPU: the loss weight and the stop requests do not travel with the gradients."""

    def _build_wrapper(self, trained: Any) -> None:
        super()._build_wrapper(trained)
        self._sends_votes_with_gradients = False


def measure_on_each_rank(steps: int, rounds: int) -> None:
    torch.set_num_threads(1)
    samples = torch.utils.data.TensorDataset(*torch.randn(2, 2 * steps, 32, 32))
    whole = torch.utils.data.DataLoader(samples, batch_size=None)
    own = torch.utils.data.DataLoader(torch.utils.data.Subset(samples, range(steps)), batch_size=None)

    def with_trainer(name: str, strategy: Callable[[], Any] = lambda: "ddp") -> float:
        framework = tiny.package(name)
        trainer = framework.Trainer(accelerator="cpu", strategy=strategy(), devices=2, max_epochs=1, **QUIET)
        trainer.fit(model := tiny.module_for(framework, logs=0), whole)
        return float(model.seconds / steps)

    def by_hand() -> float:
        return tiny.by_hand(own, torch.nn.parallel.DistributedDataParallel(tiny.network()))

    rivals = {name: partial(with_trainer, name) for name in TRAINERS}
    seconds = interleaved(
        rivals | {AS_ON_GPUS: partial(with_trainer, "torchere", SeparateVotes), "by hand": by_hand}, rounds
    )
    if torch.distributed.get_rank() == 0:
        print(json.dumps(seconds))


def import_time(quick: bool) -> Iterator[Row]:
    def after_torch(name: str) -> float:
        imports = f"a = now(); import torch; b = now(); import {name}"
        program = f"from time import perf_counter as now; {imports}; print((now() - b) / (b - a))"
        return float(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout)

    compileall.compile_dir(Path(pl.__file__).parent, quiet=1)  # As installing does.
    modules = {"torchere": "torchere", "with what the first run loads": "torchere.trainer.run"}
    modules |= {} if quick else {"Lightning": "lightning"}
    ratios = interleaved({name: partial(after_torch, module) for name, module in modules.items()}, 0 if quick else 7)
    details = ", ".join(f"{name} {ratio:.1%}" for name, ratio in ratios.items())
    yield Row("Import time added / torch's", ratios["torchere"], details, at_most=0.05)


def long_run(quick: bool) -> Iterator[Row]:
    """Every step is logged. The machine's speed drifts, so each stretch is timed against a hand-written loop."""
    stretch = 5 if quick else 500
    marks: list[tuple[float, int]] = []

    class Watch(pl.Callback):
        began = perf_counter()

        def on_train_round_end(self, trainer: pl.Trainer, pl_module: pl.Module) -> None:
            if trainer.global_step % stretch == 0:
                seconds = (perf_counter() - self.began) / stretch
                marks.append((seconds / tiny.by_hand(tiny.batches(stretch // 5)), resident("VmRSS")))
                self.began = perf_counter()

    options = DEFAULTS | {"log_every_n_steps": 1, "callbacks": Watch()}
    interleaved({"run": partial(tiny.with_trainer, "torchere", tiny.batches(200 * stretch), logs=3, **options)}, 0)
    early, late = (statistics.median(ratio for ratio, _ in part) for part in (marks[:20], marks[-20:]))
    yield Row(
        "Time per logged step, last 10,000 of 100,000 / first",
        late / early,
        f"{early:.2f} and {late:.2f} hand-written steps",
        at_most=1.1,
    )
    early, late = marks[19][1], marks[-1][1]
    yield Row(
        "Memory after 100,000 logged steps / after 10,000",
        late / early,
        f"{early / 2**20:.0f} and {late / 2**20:.0f} MiB",
        at_most=1.01,
    )


if __name__ == "__main__":
    measure_on_each_rank(*map(int, sys.argv[1:]))
