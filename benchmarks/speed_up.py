"""Small models against a hand-written eager loop: batches fetched at once, and the update as one graph.

Compiling takes seconds, so each rival trains in one go. Before each of its epochs the hand-written loop trains one.
"""

import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from io import StringIO
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import tiny
from benchmarks.measure import QUIET, Row, run_module

EPOCHS, WARM_UP = 21, 2


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(100, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 2))


def transformer() -> nn.Module:
    layers = (nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True) for _ in range(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(12 * 32, 2))


@dataclass
class Work:
    build: Callable[[], nn.Module]
    batch_shape: tuple[int, ...]
    steps: int
    """In an epoch."""

    def network(self) -> nn.Module:
        torch.manual_seed(0)
        return self.build()

    def loader(self) -> DataLoader[Any]:
        torch.manual_seed(1)
        size, *sample = self.batch_shape
        samples = size * self.steps
        return DataLoader(TensorDataset(torch.randn(samples, *sample), torch.randint(2, (samples,))), size)


WORKS = {
    "MLP, batch 32": Work(mlp, (32, 100), 400),
    "MLP, batch 256": Work(mlp, (256, 100), 200),
    "Small transformer": Work(transformer, (16, 12, 32), 60),
}


class Loop:
    """Hand-written. With ``gathers`` it fetches each batch with one indexing call, as torchere does."""

    def __init__(self, work: Work, fused: bool = False, compiles: Any = None, gathers: bool = False) -> None:
        self.net, self._loader, self._gathers = work.network(), work.loader(), gathers
        self._forward = self.net if compiles is None else torch.compile(self.net, **compiles)
        self._optimizer = torch.optim.Adam(self.net.parameters(), fused=fused or None)

    def epoch(self) -> float:
        began = perf_counter()
        for inputs, targets in map(self._gather, self._loader.batch_sampler) if self._gathers else self._loader:
            self._optimizer.zero_grad()
            cross_entropy(self._forward(inputs), targets).backward()
            self._optimizer.step()
        return perf_counter() - began

    def _gather(self, indices: list[int]) -> list[Tensor]:
        index = torch.tensor(indices)
        return [tensor.index_select(0, index) for tensor in self._loader.dataset.tensors]


def module_for(name: str, work: Work, fused: bool = False) -> Any:
    class Model(tiny.package(name).LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = work.network()

        def training_step(self, batch: Any, batch_idx: int) -> Tensor:
            loss = cross_entropy(self.net(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self) -> Any:
            return torch.optim.Adam(self.parameters(), fused=fused or None)

    return Model()


@dataclass
class Outcome:
    speed_up: float
    step_by_hand: float
    has_same_bits: bool


def outcome_of(work: Work, by_hand: Loop, net: nn.Module, pairs: list[tuple[float, float]]) -> Outcome:
    pairs = pairs[WARM_UP:] or pairs
    return Outcome(
        statistics.median(base / own for base, own in pairs),
        statistics.median(base for base, _ in pairs) / work.steps,
        all(map(torch.equal, net.parameters(), by_hand.net.parameters())),
    )


def with_loop(work: Work, epochs: int, **options: Any) -> Outcome:
    by_hand, rival = Loop(work), Loop(work, **options)
    return outcome_of(work, by_hand, rival.net, [(by_hand.epoch(), rival.epoch()) for _ in range(epochs)])


def with_trainer(
    name: str, work: Work, epochs: int, fused: bool = False, compiles: Any = None, **options: Any
) -> Outcome:
    """An epoch lasts until the next begins, so that its hooks, logs and checkpoint count."""
    pl, by_hand, model = tiny.package(name), Loop(work), module_for(name, work, fused)
    base, own = [], []

    class Clock(pl.Callback):
        def on_train_epoch_start(self, *_: Any) -> None:
            self.on_train_end()
            base.append(by_hand.epoch())
            own.append(-perf_counter())

        def on_train_end(self, *_: Any) -> None:
            own[-1:] = [began + perf_counter() for began in own[-1:]]

    if compiles is not None:
        model.net.compile(**compiles)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        trainer = pl.Trainer(
            accelerator="cpu", max_epochs=epochs, default_root_dir=folder, callbacks=Clock(), **options
        )
        trainer.fit(model, work.loader())
    return outcome_of(work, by_hand, model.net, list(zip(base, own, strict=True)))


def small_models(quick: bool) -> Iterator[Row]:
    compiles = {"backend": "aot_eager"} if quick else {}
    rivals = {
        "by hand, fused": partial(with_loop, fused=True),
        "by hand, fused and compiled": partial(with_loop, fused=True, compiles=compiles),
        "by hand, fused and gathering": partial(with_loop, fused=True, gathers=True),
        "Lightning": partial(with_trainer, "Lightning", **QUIET),
        "Lightning, fused": partial(with_trainer, "Lightning", fused=True, **QUIET),
        "Lightning, fused and compiled": partial(with_trainer, "Lightning", fused=True, compiles=compiles, **QUIET),
        "torchere": partial(with_trainer, "torchere", **QUIET),
        "torchere, fused": partial(with_trainer, "torchere", fused=True, **QUIET),
    }
    epochs = 1 if quick else EPOCHS
    for title, work in {"Quick": Work(mlp, (2, 100), 3)}.items() if quick else WORKS.items():
        torch.compiler.reset()  # Or the second model's batch would count as a change of shape.
        ours = with_trainer("torchere", work, epochs, compile={"mode": "update"} | compiles, **QUIET)
        others = ", ".join(f"{name} {rival(work, epochs).speed_up:.2f}x" for name, rival in rivals.items())
        details = f"by hand {ours.step_by_hand * 1e6:,.0f} µs; {others}"
        yield Row(f'{title}, compile="update": speed-up over a hand-written loop', ours.speed_up, details, at_least=2.5)


def no_options(quick: bool) -> Iterator[Row]:
    work, epochs = (Work(mlp, (2, 100), 3), 1) if quick else (WORKS["MLP, batch 256"], EPOCHS)
    ours, lightning = (with_trainer(name, work, epochs) for name in ("torchere", "Lightning"))
    if not ours.has_same_bits:
        raise RuntimeError("torchere did not end on the weights of the hand-written loop.")
    details = f"by hand {ours.step_by_hand * 1e6:,.0f} µs, with the same bits; Lightning {lightning.speed_up:.2f}x"
    yield Row("MLP, batch 256, no options: speed-up over a hand-written loop", ours.speed_up, details, at_least=1.8)


def compile_time(quick: bool) -> Iterator[Row]:
    """The same script twice, starting with an empty cache. It pays once it has made up for the wait."""
    for title in list(WORKS)[:1] if quick else WORKS:
        with tempfile.TemporaryDirectory() as cache:
            run = partial(
                run_module, __name__, title, "aot_eager" if quick else "inductor", TORCHINDUCTOR_CACHE_DIR=cache
            )
            cold, warm = [run()] * 2 if quick else (run(), run())
        saved = warm["step by hand"] - warm["step"]
        details = ", ".join(
            f"{name} {times['first']:.1f} s, which pays after {times['first'] / saved:,.0f} steps"
            for name, times in (("cold", cold), ("warm", warm))
        )
        yield Row(f"{title}: time to the first compiled step, warm / cold", warm["first"] / cold["first"], details)


def time_one_process(title: str, backend: str) -> None:
    """From the call of ``fit`` to the end of the second step, which is the first compiled one."""
    torch.set_num_threads(1)
    work, compile = WORKS[title], {"mode": "update", "backend": backend}
    trainer = tiny.package("torchere").Trainer(accelerator="cpu", max_steps=2, compile=compile, **QUIET)
    model, loader, began = module_for("torchere", work), work.loader(), perf_counter()
    trainer.fit(model, loader)
    first = perf_counter() - began
    later = with_trainer("torchere", work, 5 if backend == "inductor" else 1, compile=compile, **QUIET)
    print(json.dumps({"first": first, "step by hand": later.step_by_hand, "step": later.step_by_hand / later.speed_up}))


if __name__ == "__main__":
    time_one_process(*sys.argv[1:])
