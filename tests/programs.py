"""Users' programs, for tests that start real jobs: ``python programs.py NAME ARGUMENTS_AS_JSON``.

Each rank leaves its process id, and what the test needs to know, in files in the working folder.
"""

import quick_start  # noqa: F401

import ctypes
import json
import os
import signal
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.utils import prune
from torch.utils.data import DataLoader

import torchere as pl
from torchere.callbacks import ModelCheckpoint
from torchere.strategies import DDPStrategy

from reference import Net, Noisy, Thorough, assert_same_weights, loader, network, plain_loop, trainer


def command(name, **arguments):
    return sys.executable, __file__, name, json.dumps(arguments)


def leave_pid(name):
    Path(f".{name}").write_text(str(os.getpid()))
    os.replace(f".{name}", f"{name}.pid")


def pids():
    return {path.stem: int(path.read_text()) for path in Path().glob("*.pid")}


def reports(folder="."):
    """What the ranks of ``train`` reported, in rank order."""
    return [json.loads(path.read_text()) for path in sorted(Path(folder).glob("rank_*.json"))]


class Data(pl.DataModule):
    def __init__(self, per_node=True, seconds=0):
        super().__init__()
        self.prepare_data_per_node, self.seconds = per_node, seconds

    def prepare_data(self):
        time.sleep(self.seconds)
        with Path("prepared").open("a") as file:
            print(self.trainer.global_rank, file=file)

    def setup(self, stage):
        self.prepared_by = sorted(map(int, Path("prepared").read_text().split()))

    def train_dataloader(self):
        return loader(3, shuffle=True)

    def predict_dataloader(self):
        return loader()


class Reporting(Net):
    def on_train_end(self):
        run, environment = self.trainer, self.trainer.strategy.cluster_environment
        report = {
            "place": [run.global_rank, run.local_rank, run.node_rank, run.world_size],
            "environment": type(environment).__name__,
            "port": environment.main_port,
            "threads": torch.get_num_threads(),
            "prepared_by": run.datamodule.prepared_by,
            "pid": os.getpid(),
        }
        Path(f"rank_{run.global_rank}.json").write_text(json.dumps(report))


def train(per_node=True, seconds=0, timeout=None, **arguments):
    """Fails unless this process ends with the weights and predictions of a plain loop at the global batch."""
    if timeout:
        arguments["strategy"] = DDPStrategy(timeout=timedelta(seconds=timeout), launcher="fork")
    torch.manual_seed(0)
    model, data, run = Reporting(), Data(per_node, seconds), trainer(max_epochs=2, **arguments)
    run.fit(model, data)
    predictions = run.predict(model, loader())  # Before the plain loop, whose backward pass would start CUDA here.
    torch.manual_seed(0)
    assert_same_weights(model.net, plain_loop(loader(3 * run.world_size, shuffle=True), epochs=2), 1e-5)
    if run.is_global_zero:
        torch.testing.assert_close(torch.cat(predictions), model(loader().dataset.tensors))


def train_in_own_group():
    def work(rank):
        torch.set_num_threads(1)
        dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
        train()
        dist.all_reduce(ranks := torch.ones(()))
        assert ranks == 2

    torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")


def reshape_in_ranks():
    class Resized(Net):
        def __init__(self):
            super().__init__()
            self.net[3] = torch.nn.Linear(8, 1)
            self.register_buffer("bank", torch.empty(0))
            self.register_buffer("codebook", None)

        def setup(self, stage):
            self.net = network()

        def on_train_end(self):
            self.bank, self.codebook = torch.ones(5), torch.ones(2)
            self.register_buffer("late", torch.ones(3))

    class Pruned(Net):
        def on_train_end(self):
            prune.l1_unstructured(self.net[0], "weight", 0.5)

    trainer(strategy="ddp_fork", devices=2).fit(model := Resized(), loader(3))
    try:
        trainer(strategy="ddp_fork", devices=2).fit(Pruned(), loader())
    except pl.RankError as error:
        print(error)
    assert_same_weights(model.net, plain_loop(loader(6)), 1e-5)
    assert [model.bank.tolist(), model.codebook.tolist(), model.late.tolist()] == [[1] * 5, [1] * 2, [1] * 3]


class Failing(Net):
    """One rank misbehaves in one place. With ``"never"``, training goes on until someone ends it."""

    def __init__(self, place, culprit):
        super().__init__()
        self.place, self.culprit = place, culprit

    def reach(self, place):
        if place == self.place and self.global_rank == self.culprit:
            Path("failed_at").write_text(str(time.time()))
            raise ValueError("a bug in " + place)

    def prepare_data(self):
        self.reach("prepare_data")

    def configure_callbacks(self):
        return Witness()

    def training_step(self, batch, batch_idx):
        if self.place == "skip" and self.global_rank == self.culprit:
            return None
        if self.place == "save" and batch_idx == 1 and self.global_rank == self.culprit:
            Path("failed_at").touch()
            self.trainer.save_checkpoint("alone.ckpt")
        if self.place == "drop a layer" and self.global_rank == self.culprit:
            Path("failed_at").touch()
            return self.net[0](batch[0]).mean()
        if self.place == "gather":
            self.all_gather(batch[0])
        if self.place == "training while the other sleeps" and self.global_rank != self.culprit:
            time.sleep(300)
        self.reach("training while the other sleeps")
        self.reach("a step, with a hook that saves")
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.reach("validation")


class Witness(pl.Callback):
    def setup(self, trainer, module, stage):
        leave_pid(f"rank_{trainer.global_rank}")

    def on_train_epoch_end(self, trainer, module):
        Path(f"training_{trainer.global_rank}").touch()

    def on_exception(self, trainer, module, exception):
        if module.place == "a step, with a hook that saves":
            trainer.save_checkpoint("failed.ckpt")


def leave_workers_pid(worker):
    leave_pid(f"worker_{os.getppid()}")


def fail(place="never", culprit=1, workers=0, **arguments):
    leave_pid(f"process_{os.getpid()}")
    batches = loader(5, num_workers=workers, persistent_workers=bool(workers), worker_init_fn=leave_workers_pid)
    run = trainer(**{"strategy": "ddp", "devices": 2, "max_epochs": -1, "num_sanity_val_steps": 0} | arguments)
    run.fit(Failing(place, culprit), batches, loader())


def sweep():
    """The first trial fails on rank 0 alone, and the program goes on to the next."""
    for trial, place in enumerate(("validation", "never", "never")):
        with suppress(Exception):
            trainer(devices=2).fit(Failing(place, 0), loader(), loader())
            Path(f"finished_{trial}").touch()


class Ending(Net):
    """Ends a run as ``how`` says. After ``"well"``, nothing has failed."""

    def __init__(self, how):
        super().__init__()
        self.how = how

    def teardown(self, stage):
        leave_pid(f"rank_{self.global_rank}")
        self.trainer.strategy.barrier()
        Path("failed_at").touch()
        if self.how == "rank 1 is killed" and self.global_rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if self.how in ("all raise", f"rank {self.global_rank} raises"):
            raise ValueError("a bug at the end")


def leave_slowly(runs, seconds=3600, then=None, **arguments):
    """A stand-in for NCCL: ``destroy_process_group`` blocks, with the GIL held. The program catches its errors."""
    destroy = dist.destroy_process_group

    def blocked():
        ctypes.PyDLL(None).sleep(seconds)
        destroy()
        Path(f"left_{os.getpid()}").touch()

    dist.destroy_process_group = blocked
    for how in runs:
        with suppress(ValueError):
            trainer(**arguments).fit(Ending(how), loader())
    if then == "raise":
        raise ValueError("a bug after the run")


def die_once():
    """On torchrun's first attempt, rank 1 is killed while rank 0 is busy, so that only one agent sees a failure."""

    class Dying(Net):
        def on_train_start(self):
            if not is_restarted:
                Path("died").touch()
                signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Or the agent would wait 30 s for a checkpoint.
                if self.global_rank == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
                time.sleep(60)

    is_restarted = Path("died").exists()
    trainer(strategy=DDPStrategy(timeout=timedelta(seconds=30))).fit(Dying(), loader())
    Path(f"restarts_{os.environ['RANK']}").write_text(os.environ["TORCHELASTIC_RESTART_COUNT"])


def save_on_rank_zero():
    (run := trainer(devices=2)).fit(Net(), loader(3))
    if run.is_global_zero:
        run.save_checkpoint("alone.ckpt")


class Interruption(pl.Callback):
    """On the first attempt, at one step: the last rank dies, or all wait until the test has sent its signal."""

    def __init__(self, how):
        self.how = None if Path("interrupted").exists() else how

    def on_train_start(self, trainer, module):
        leave_pid(f"rank_{trainer.global_rank}")
        with Path(f"began_{trainer.global_rank}").open("a") as file:
            print(trainer.global_step, file=file)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if self.how and trainer.global_step == 4:
            trainer.strategy.barrier()
            Path("interrupted").touch()
            if self.how == "die" and trainer.global_rank == trainer.world_size - 1:
                os.kill(os.getpid(), signal.SIGKILL)
            while self.how == "wait" and not Path("signalled").exists():
                time.sleep(0.02)


def resumable(how=None, workers=0, every=None, **arguments):
    """One command that both starts and resumes."""
    pl.seed_everything(0)
    torch.set_num_threads(1)
    callbacks = [Interruption(how), ModelCheckpoint(every_n_train_steps=every)]
    run = trainer(max_epochs=3, logger=True, enable_checkpointing=True, callbacks=callbacks, **arguments)
    model = Thorough()
    run.fit(model, DataLoader(Noisy(), 4, shuffle=True, num_workers=workers), loader(), ckpt_path="last")
    if run.is_global_zero:
        torch.save(model.state_dict(), "final.pt")


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
