"""Stop at any update, resume, and the run ends on the same bits."""

import random
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info
from torchmetrics import MeanMetric

import torchere as pl
from torchere.callbacks import EarlyStopping, ModelCheckpoint

from jobs import on_ranks
from reference import Net, Noisy, Scalar, Thorough, assert_same_weights, fp16, loader, numbers, trainer, whole


def StatefulDataLoader(*arguments, **options):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(*arguments, **options)


class Traced(Thorough):
    """Keeps a trace of all that happened, in its checkpoints too, so that a resumed run's trace is a whole one."""

    def __init__(self, signal_at=None):
        super().__init__()
        self.mean, self.trace, self.signal_at = MeanMetric(), [], signal_at

    def training_step(self, batch, batch_idx):
        rate = self.optimizers().param_groups[0]["lr"]
        self.trace.append(("train", self.current_epoch, self.global_step, batch_idx, batch[2].tolist(), rate))
        self.mean.update(batch[0].mean())
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        if self.global_step + 1 == self.signal_at and self.trainer.is_global_zero:
            signal.raise_signal(signal.SIGTERM)
        return super().training_step(batch, batch_idx)

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.trace.append(("validated", self.global_step, self.trainer.callback_metrics["val_loss"].item()))

    def on_train_epoch_end(self):
        super().on_train_epoch_end()
        if self.trainer.progress.epoch_is_complete:  # The trace is in no state_dict, so nothing would undo this.
            self.trace.append(("epoch", self.trainer.callback_metrics["mean"].item()))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["traces"] = self.trainer.strategy.gather_objects(self.trace)

    def on_load_checkpoint(self, checkpoint):
        self.trace = checkpoint["traces"][self.global_rank]


class NoisyStream(IterableDataset):
    def __init__(self, samples, noise, world):
        self.data, self.rank, self.world = Noisy(samples, noise), dist.get_rank() if world > 1 else 0, world

    def __iter__(self):
        worker = get_worker_info()
        own = range(self.rank, len(self.data), self.world)[worker and worker.id :: worker and worker.num_workers]
        return (self.data[index] for index in own)


@dataclass
class Case:
    """A random way to train, and to be stopped."""

    seed: int
    world: int = 1
    device: str = "cpu"
    strategy: Any = lambda: "auto"

    def __post_init__(self):
        choose = (source := random.Random(self.seed)).choice
        self.samples, self.batch_size, self.accumulate = source.randint(9, 26), choose([2, 3, 4]), choose([1, 1, 2, 3])
        self.kind = choose(["shuffled", "shuffled", "own generator", "stream", "stateful", "distributed sampler"])
        self.workers, self.prefetch = choose([0, 0, 0, 1, 2]), choose([None, None, 0, 2])
        self.half, self.drop_last = choose([False, False, True]), choose([False, False, True]) and self.samples > 12
        self.interval, self.limit = choose([None, None, 1, 2]), choose([None, None, None, 3])
        self.stop, self.fraction = choose(["any step", "epoch end", "max_steps", "signal"]), source.random()
        self.noise = 0 if self.prefetch and not self.workers else 0.1  # Draws in a loading thread cannot be repeated.

    def __repr__(self):
        return f"Case({vars(self)})"

    def loader(self):
        data, options = Noisy(self.samples, self.noise), {"num_workers": self.workers, "drop_last": self.drop_last}
        if self.kind == "stream":
            return DataLoader(NoisyStream(self.samples, self.noise, self.world), self.batch_size, None, **options)
        if self.kind == "distributed sampler":
            sampler = DistributedSampler(data, self.world, dist.get_rank() if self.world > 1 else 0)
            return DataLoader(data, self.batch_size, sampler=sampler, **options)
        generator = torch.Generator().manual_seed(5) if self.kind == "own generator" else None
        make = StatefulDataLoader if self.kind == "stateful" else DataLoader
        return make(data, self.batch_size, shuffle=True, generator=generator, **options)

    def fit(self, seed, ckpt_path=None, signal_at=None, folder="unused", **arguments):
        pl.seed_everything(seed, verbose=False)
        every = {} if self.stop == "epoch end" else {"every_n_train_steps": 1}
        every["save_on_train_epoch_end"] = self.accumulate > 1 or None  # Validation may fall partway through an update.
        saver = ModelCheckpoint(folder, "{step}", save_top_k=-1 if folder == "all" else 0, **every)
        run = trainer(
            accelerator=self.device,
            devices=self.world,
            strategy=self.strategy(),
            max_epochs=3,
            precision=fp16(device=self.device, growth_interval=3) if self.half else 32,
            accumulate_grad_batches=self.accumulate,
            val_check_interval=self.interval,
            check_val_every_n_epoch=None if self.interval else 1,
            limit_train_batches=self.limit,
            prefetch_batches=self.prefetch,
            callbacks=[EarlyStopping("loss", patience=99, check_on_train_epoch_end=True), saver],
            enable_checkpointing=True,
            **arguments,
        )
        run.fit(
            Traced(signal_at), self.loader(), DataLoader(Noisy(6, 0 if self.prefetch else 0.1), 2), ckpt_path=ckpt_path
        )
        return run

    def stopped(self, unbroken):
        """The path of a checkpoint from part of the way."""
        step = 1 + int(self.fraction * (unbroken.global_step - 1))
        if self.stop == "max_steps":
            self.fit(0, max_steps=step).save_checkpoint("stopped.ckpt")
            return "stopped.ckpt"
        if self.stop == "signal":
            with pytest.raises(SystemExit, match="143"):
                self.fit(0, signal_at=step, folder="signal")
            return "signal/interrupted.ckpt"
        saved = sorted(Path("all").glob("*.ckpt"), key=lambda path: int(path.stem.removeprefix("step=")))
        return saved[int(self.fraction * (len(saved) - 1))]

    def check(self):
        Path(f"case {self.seed}").mkdir(exist_ok=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(f"case {self.seed}")
            unbroken = self.fit(0, folder="all")
            resumed = self.fit(1, self.stopped(unbroken))
        for (name, found), expected in zip(outcome(resumed).items(), outcome(unbroken).values(), strict=True):
            assert found == expected, f"{name} of {self}:\n{found}\n{expected}"


def outcome(run):
    state = {
        "trace": run.model.trace,
        "weights": run.model.state_dict(),
        "optimizer": getattr(run.optimizers[0], "optim", run.optimizers[0]).state_dict(),
        "schedulers": [config.scheduler.state_dict() for config in run.lr_scheduler_configs],
        "scaler": run.precision_plugin.state_dict(),
        "early stopping": run.early_stopping_callback.state_dict(),
        "counters": (run.current_epoch, run.global_step),
    }
    return pl.data.map_tensors(whole(state), torch.Tensor.tolist)


@pytest.mark.parametrize("seed", range(60))
def test_a_resumed_run_ends_on_the_unbroken_runs_bits(seed):
    Case(seed).check()


@pytest.mark.cuda
@pytest.mark.parametrize("seed", range(100, 130))
def test_the_same_on_a_gpu(seed):
    Case(seed, device="cuda").check()


@on_ranks(2)
def test_the_same_on_several_ranks(world):
    for seed in range(200, 220):
        Case(seed, world).check()


@on_ranks(2)
def test_ranks_still_draw_apart_after_a_signal_before_the_first_epoch(world):
    class Model(Net):
        def on_train_start(self):
            if self.is_ended:
                signal.raise_signal(signal.SIGTERM)

    def fit(is_ended=False, path=None):
        pl.seed_everything(int(bool(path)), verbose=False)
        (model := Model(dropout=0.5)).is_ended = is_ended
        trainer(devices=world).fit(model, loader(), ckpt_path=path)
        return model

    with pytest.raises(SystemExit, match="143"):
        fit(is_ended=True)
    assert_same_weights(fit(path="last"), fit())


class Seeing(Scalar):
    def __init__(self):
        super().__init__()
        self.seen = []

    def on_train_batch_start(self, batch, batch_idx):
        self.seen += [] if self.trainer.batch_is_borrowed else batch.int().tolist()


@on_ranks(3)
def test_another_world_size_carries_on_from_the_same_place(world):
    def seen(devices, seed, ckpt_path=None, **arguments):
        torch.manual_seed(seed)
        run = trainer(devices=devices, max_epochs=2, **arguments)
        run.fit(model := Seeing(), numbers(range(23), 2, shuffle=True), ckpt_path=ckpt_path)
        run.save_checkpoint(f"{devices}_{dist.get_rank() if devices == 1 else 'all'}.ckpt")
        return run.strategy.gather_objects(model.seen)

    (order,) = seen(1, 0)
    seen(1, 0, max_steps=4)
    rest = seen(3, 1, "1_0.ckpt", max_steps=7)
    assert sorted(value for own in rest for value in own) == sorted(order[8:23])
    assert rest[0][:2] == order[8:10] and rest[2][:2] == order[12:14]
    seen(3, 0, max_steps=2)
    assert seen(1, 1, "3_all.ckpt") == [order[12:]]


@pytest.mark.parametrize("depth", [0, 1, 2])
@pytest.mark.parametrize("make", [DataLoader, StatefulDataLoader])
def test_the_position_is_what_was_consumed(make, depth):
    first = trainer(max_steps=3, prefetch_batches=depth)
    first.fit(Seeing(), make(torch.arange(8.0)))
    first.save_checkpoint("third.ckpt")
    trainer(prefetch_batches=depth).fit(model := Seeing(), make(torch.arange(8.0)), ckpt_path="third.ckpt")
    assert model.seen == [3, 4, 5, 6, 7]


class Counted(torch.utils.data.Dataset):
    loaded = 0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.loaded += 1
        return torch.tensor(float(index))


class Bookmarked(IterableDataset):
    loaded = position = 0

    def __iter__(self):
        while self.position < 8:
            self.loaded, self.position = self.loaded + 1, self.position + 1
            yield torch.tensor(self.position - 1.0)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize(("make", "data"), [(DataLoader, Counted), (StatefulDataLoader, Bookmarked)])
def test_what_was_consumed_is_not_loaded_again(make, data):
    first = trainer(max_steps=5)
    first.fit(Seeing(), make(data()))
    first.save_checkpoint("fifth.ckpt")
    trainer().fit(model := Seeing(), make(again := data()), ckpt_path="fifth.ckpt")
    assert model.seen == [5, 6, 7] and again.loaded == 3


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("stop_at", [6, 8])
def test_a_later_epoch_keeps_its_own_shuffle(persistent, stop_at, capsys):
    class Model(Seeing):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches in (stop_at, 18)
            return super().configure_optimizers()

    def seen(seed, ckpt_path=None, **arguments):
        torch.manual_seed(seed)
        batches = numbers(range(12), 2, shuffle=True, num_workers=1, persistent_workers=persistent)
        (run := trainer(max_epochs=3, **arguments)).fit(model := Model(), batches, ckpt_path=ckpt_path)
        run.save_checkpoint("saved.ckpt")
        return model.seen

    order = seen(0)
    assert seen(0, max_steps=stop_at) + seen(1, "saved.ckpt") == order and order[:12] != order[12:24]
    assert ("random draws in persistent workers" in capsys.readouterr().err) == persistent


def test_resuming_again_and_again():
    case = Case(0)
    vars(case).update(kind="shuffled", samples=23, batch_size=4, accumulate=1, interval=2, limit=None)
    case.workers = case.prefetch = 0
    unbroken, path = case.fit(0), None
    for seed, step in enumerate([2, 3, 6, 7, 12]):  # Beside a validation run, in mid-epoch, and on the last batch.
        case.fit(seed, path, max_steps=step).save_checkpoint(path := f"{step}.ckpt")
    assert outcome(case.fit(9, path)) == outcome(unbroken)


def test_a_checkpoint_between_two_updates_does_their_batches_again(capsys):
    class Model(Seeing):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 3:
                self.trainer.save_checkpoint("between.ckpt")

    trainer(accumulate_grad_batches=3).fit(unbroken := Model(), numbers(range(8)))
    trainer(accumulate_grad_batches=3).fit(model := Seeing(), numbers(range(8)), ckpt_path="between.ckpt")
    assert model.seen == [3, 4, 5, 6, 7] and model.weight == unbroken.weight
    assert "saved partway through an update" in capsys.readouterr().err


def test_a_checkpoint_from_the_start_of_an_epoch():
    class Saver(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            trainer.save_checkpoint(f"{trainer.current_epoch}.ckpt")

    def weights(seed, **arguments):
        pl.seed_everything(seed)
        run = trainer(max_epochs=2, callbacks=None if arguments else Saver())
        run.fit(model := Thorough(), DataLoader(Noisy(), 4, shuffle=True), **arguments)
        return model.net[0].weight.tolist()

    assert weights(0) == weights(1, ckpt_path="0.ckpt") == weights(2, ckpt_path="1.ckpt")


class WithEpochHooks(Net):
    """Its epoch hooks change the rate and the weights, read collected outputs, and choose the data."""

    def __init__(self):
        super().__init__()
        self.losses = []
        self.register_buffer("history", torch.zeros(()))

    def on_train_epoch_start(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5
        self.net[0].bias.data += 0.1

    def training_step(self, batch, batch_idx):
        self.losses.append(loss := self.loss(batch))
        return loss

    def on_train_epoch_end(self):
        self.trainer.optimizers[0].param_groups[0]["momentum"] *= 0.9
        self.history += self.trainer.strategy.reduce(torch.stack(self.losses).mean())
        self.net[0].weight.data *= 0.9
        self.losses.clear()

    def train_dataloader(self):
        return loader(samples=12 - self.current_epoch, shuffle=True)


class EpochCounter(pl.Callback):
    def __init__(self):
        self.counts = {"begun": 0, "ended": torch.zeros(())}

    def on_train_epoch_start(self, trainer, module):
        self.counts["begun"] += 1

    def on_train_epoch_end(self, trainer, module):
        self.counts["ended"] += 1

    def state_dict(self):
        return self.counts

    def load_state_dict(self, state):
        self.counts = state


def check_epoch_hooks(step, averaging=False, **common):
    def fit(seed, ckpt_path=None, more=(), **arguments):
        torch.manual_seed(seed)
        callbacks = [EpochCounter(), *more, *[pl.callbacks.EMAWeightAveraging(decay=0.5)] * averaging]
        arguments |= common | {"callbacks": callbacks, "enable_checkpointing": bool(more)}
        run = trainer(max_epochs=4, reload_dataloaders_every_n_epochs=2, **arguments)
        run.fit(WithEpochHooks(), ckpt_path=ckpt_path)
        return run

    unbroken = fit(0, more=[ModelCheckpoint(".", "{step}", every_n_train_steps=step, save_top_k=-1)])
    stopped = fit(0, max_steps=step)
    stopped.save_checkpoint("cut short.ckpt")
    finished = fit(1, "cut short.ckpt", max_steps=step)
    finished.save_checkpoint("saved again.ckpt")
    assert_same_weights(finished.model, stopped.model)
    for path in (f"step={step}.ckpt", "cut short.ckpt", "saved again.ckpt"):
        resumed = fit(1, path)
        assert_same_weights(resumed.model, unbroken.model)
        assert resumed.callbacks[0].counts == {"begun": 4, "ended": 4}


@pytest.mark.parametrize("step", range(1, 12))
def test_epoch_hooks_act_once_and_see_the_whole_epoch(step):
    check_epoch_hooks(step, averaging=step % 2)


@on_ranks(2)
def test_epoch_hooks_act_once_on_several_ranks(world):
    for strategy in ("ddp", "fsdp"):
        Path(strategy).mkdir(exist_ok=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(strategy)
            check_epoch_hooks(3, strategy=strategy, devices=world)
