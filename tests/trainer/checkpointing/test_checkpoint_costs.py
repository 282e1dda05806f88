"""A checkpoint holds each thing once, and saving or loading one copies no more than it must."""

import copy
import os
import warnings
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torchere as pl
from torchere.batches.nesting import local_part, tensors_in
from torchere.plugins import TorchCheckpointIO
from torchere.strategies import FSDPStrategy, SingleDeviceStrategy
from torchere.trainer.checkpointing.finite_weights import non_finite_weights

from gpu_probes import HostWaits
from jobs import on_ranks
from reference import Net, adam, assert_same_weights, loader, trainer

MB = 2**20
reads_proc = pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux's /proc")


class Allocations(TorchDispatchMode):
    """Notes the size of each storage that an operation makes."""

    def __init__(self):
        super().__init__()
        self.sizes = [0]

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        given = {t.untyped_storage() for t in tensors_in([args, kwargs]) if _is_dense(t)}
        result = operation(*args, **kwargs or {})
        for tensor in filter(_is_dense, tensors_in(result)):
            if not operation.is_view and tensor.untyped_storage() not in given and not is_in_a_file(tensor):
                self.sizes.append(tensor.untyped_storage().nbytes())
        return result


def _is_dense(tensor):
    return type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided and tensor.is_cpu


def mapped_ranges():
    """The addresses at which the system has mapped checkpoints of this folder."""
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if f"{Path.cwd()}/" in line]
    return [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines if ".ckpt" in line]


def is_in_a_file(tensor):
    return tensor.untyped_storage().nbytes() > 1000 and any(tensor.data_ptr() in span for span in mapped_ranges())


class Large(Net):
    """Has a table of 1 MB, which is trained. Its rows do not divide evenly among two ranks."""

    def __init__(self, fill=0.0):
        super().__init__(optimizer=adam)
        self.table = nn.Embedding.from_pretrained(torch.arange(1025.0).repeat(256, 1).T.contiguous() + fill, False)

    def loss(self, batch):
        return super().loss(batch) + self.table(torch.tensor([0, 1024])).square().mean()


def saved(model, path="model.ckpt", **arguments):
    (run := trainer(**arguments)).fit(model, loader())
    run.save_checkpoint(path)
    run.strategy.barrier()
    return path


# Tied weights


class Tied(Large):
    def __init__(self, fill=0.0):
        super().__init__(fill)
        self.output = nn.Linear(256, 1025, bias=False)
        self.output.weight = self.table.weight


@on_ranks(2, each=["full", "sharded"])
def test_fsdp_stores_tied_weights_once(world_size, kind):
    def fsdp(**arguments):
        return trainer(devices=world_size, strategy=FSDPStrategy(state_dict_type=kind), **arguments)

    (run := fsdp()).fit(model := Tied(), loader())
    run.save_checkpoint(f"{kind}/tied.ckpt")
    size = sum(path.stat().st_size for path in Path(kind).rglob("*") if path.is_file())
    assert 3 * MB < size < 3.5 * MB  # The table, and Adam's two moments of it.
    assert_same_weights(Tied.load_from_checkpoint(f"{kind}/tied.ckpt", fill=5.0), model)
    fsdp(max_epochs=2).fit(resumed := Tied(5.0), loader(), ckpt_path=f"{kind}/tied.ckpt")
    fsdp(max_epochs=2).fit(unbroken := Tied(), loader())
    assert_same_weights(resumed, unbroken)


# Hyperparameters


class Trial(Net):
    def __init__(self, features, rate=0.1):
        super().__init__()
        self.save_hyperparameters()


class Data(pl.DataModule):
    def __init__(self, rows, batch_size=4):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return loader()


def test_large_hyperparameters_are_named_in_one_warning_and_stored_once():
    with pytest.warns(UserWarning, match="MB of hyperparameters") as caught:
        (run := trainer()).fit(Trial(np.ones(2**16)), datamodule=Data(np.arange(2**17)))
    (message,) = [str(warning.message) for warning in caught if "hyperparameters" in str(warning.message)]
    assert "save_hyperparameters(ignore=['features']) in Trial" in message and "(ignore=['rows']) in Data" in message
    run.save_checkpoint("model.ckpt")
    assert 1.5 * MB < os.path.getsize("model.ckpt") < 1.7 * MB


def test_small_hyperparameters_bring_no_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*hyperparameters")
        trainer().fit(Trial(torch.ones(30000)), loader())


class Forgetful(Trial):
    def on_train_start(self):
        self.hparams.features = None


@pytest.mark.parametrize("make", [torch.clone, torch.Tensor.bfloat16, torch.Tensor.numpy, torch.Tensor.tolist])
@pytest.mark.parametrize("written", ["now", "changed in training", "in full", "format 1"])
def test_last_tells_trials_apart_by_a_large_hyperparameter(make, written):
    def features(middle):
        return make(torch.ones(2**15).index_fill(0, torch.tensor(2**14), middle))

    cls = Forgetful if written == "changed in training" else Trial
    checkpoint = torch.load(path := saved(cls(features(2)), "checkpoints/trial.ckpt"))
    if written == "in full":
        checkpoint["loops"]["identity"] = {"": checkpoint["hyper_parameters"]}
    if written == "format 1":
        del checkpoint["loops"]["identity"]
    torch.save(checkpoint, path)
    (run := trainer(max_epochs=2)).fit(cls(features(2)), loader(), ckpt_path="last")
    assert run.ckpt_path.endswith(path)
    with pytest.raises(pl.CheckpointError, match=r"another model's: features was '<data with checksum \w+>' and is"):
        trainer(max_epochs=2).fit(cls(features(3)), loader(), ckpt_path="last")


# The check for non-finite weights

KINDS = {
    "float32": lambda values: values,
    "transposed bfloat16": lambda values: values.bfloat16().T,
    "complex": lambda values: values.to(torch.complex64),
    "float8_e4m3fn": lambda values: values.to(torch.float8_e4m3fn),
    "transposed float8_e5m2": lambda values: values.to(torch.float8_e5m2).T,
    "uncoalesced": lambda values: torch.sparse_coo_tensor(torch.zeros(1, len(values)), values),
    "csr": lambda values: values.to_sparse_csr(),
}


def holding(**buffers):
    module = nn.Module()
    for name, tensor in buffers.items():
        module.register_buffer(name, tensor)
    return module


@reads_proc
@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("kind", KINDS)
def test_the_finite_check_finds_one_bad_value_and_copies_no_weight(kind):
    values = torch.ones(2048, 2048)
    good = KINDS[kind](values.clone())
    values[-1, -2] = torch.nan
    module = holding(good=good, bad=KINDS[kind](values), empty=torch.ones(0, 3))
    with Allocations() as seen:
        assert non_finite_weights(module) == ["bad"]
    assert max(seen.sizes) <= (4 * MB if "float8" in kind else 100)  # A quarter of it, converted to float32.


def test_the_finite_check_tells_infinite_from_merely_large():
    large = torch.full((9,), 60000.0).half()
    assert non_finite_weights(holding(large=large, up=large * 2, down=torch.tensor([1, -torch.inf]))) == ["up", "down"]


@pytest.mark.cuda
def test_the_finite_check_waits_for_the_gpu_once():
    on_gpu = {name: torch.tensor([1.0, value]).cuda() for name, value in {"a": 1, "b": torch.nan, "c": 2}.items()}
    module = holding(on_host=torch.ones(2), **on_gpu, small=torch.ones(2).to(torch.float8_e4m3fn).cuda())
    (waits := HostWaits()).start()
    assert non_finite_weights(module) == ["b"]
    assert len(waits.stop()) == 1


# Loading


class Normed(Large):
    """Has what is common in a model and still must not cause a copy of it: a hook, extra state and a BatchNorm."""

    def __init__(self, fill=0.0):
        super().__init__(fill)
        self.norm = nn.BatchNorm1d(2)
        nn.init.constant_(self.norm.weight, fill)

    def get_extra_state(self):
        return "fine"

    def set_extra_state(self, state):
        if state != "fine":
            raise RuntimeError("not fine")

    def on_load_checkpoint(self, checkpoint):
        self.saved_at = checkpoint["global_step"]


@reads_proc
def test_validating_a_checkpoint_copies_neither_it_nor_the_model():
    path, model = saved(trained := Normed()), Normed(5.0)
    with Allocations() as seen:
        trainer(inference_mode=False).validate(model, loader(), ckpt_path=path, verbose=False)
    assert max(seen.sizes) < MB / 10
    assert all(map(torch.equal, model.parameters(), trained.parameters()))


@reads_proc
@pytest.mark.parametrize("fault", [{"net.3.bias": torch.ones(9)}, {"surplus": torch.ones(1)}, {"_extra_state": "bad"}])
def test_weights_that_do_not_fit_change_nothing_and_need_no_backup(fault):
    checkpoint, model = torch.load(path := saved(Normed())), Normed(5.0)
    checkpoint["state_dict"].update(fault)
    torch.save(checkpoint, path)
    with Allocations() as seen, pytest.raises(pl.CheckpointError, match="do not fit"):
        trainer().validate(model, loader(), ckpt_path=path)
    assert max(seen.sizes) < MB / 10
    assert all(map(torch.equal, model.parameters(), Normed(5.0).parameters()))


def test_a_load_hook_sees_the_saved_weights():
    path, model, seen = saved(trained := Large()), Large(5.0), []
    model.net.register_load_state_dict_post_hook(lambda net, keys: seen.append(net[0].weight.clone()))
    trainer().validate(model, loader(), ckpt_path=path, verbose=False)
    assert len(seen) == 1 and seen[0].equal(trained.net[0].weight)


class Rebuilding(Large):
    def get_extra_state(self):
        return self.table.num_embeddings

    def set_extra_state(self, rows):
        self.table = nn.Embedding(rows, 256)


def test_a_layer_that_set_extra_state_builds_gets_the_saved_weights():
    path = saved(trained := Rebuilding())
    assert Rebuilding.load_from_checkpoint(path, fill=5.0).table.weight.equal(trained.table.weight)


class Box:
    def __init__(self, tensor):
        self.tensor = tensor


class Keeper(pl.Callback):
    def __init__(self):
        self.state = {"dense": torch.ones(3), "sparse": torch.ones(3).to_sparse(), "object": Box(torch.ones(3))}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class KeepingModule(Large):
    def load_state_dict(self, state, strict=True):
        self.kept = state["table.weight"][0]
        return super().load_state_dict(state, strict)


class KeepingAdam(torch.optim.Adam):
    def load_state_dict(self, state):
        self.kept = state["state"][0]["exp_avg"].detach()
        super().load_state_dict(state)


class KeepingStrategy(SingleDeviceStrategy):
    def load_module_state(self, state, strict=True):
        self.weight = state["table.weight"].detach()
        super().load_module_state(state, strict)

    def load_optimizer_state(self, optimizer, state):
        self.moment = state["state"][0]["exp_avg"].detach()
        super().load_optimizer_state(optimizer, state)


@reads_proc
@pytest.mark.parametrize("keeper", ["callback", "module", "optimizer", "strategy"])
def test_a_resumed_run_holds_nothing_of_the_file(keeper):
    def fit(epochs, path=None):
        model = KeepingModule() if keeper == "module" else Large()
        model.make_optimizer = partial(KeepingAdam, lr=0.01) if keeper == "optimizer" else adam
        model.on_train_start = lambda: held.extend(mapped_ranges())
        strategy = KeepingStrategy() if keeper == "strategy" else "auto"
        run = trainer(max_epochs=epochs, callbacks=[Keeper()], strategy=strategy)
        run.fit(model, loader(), ckpt_path=path, weights_only=False)
        return run

    held = []
    fit(1).save_checkpoint("model.ckpt")
    resumed = fit(2, "model.ckpt")
    assert not held
    assert_same_weights(resumed.model, fit(2).model)


WAYS_TO_KEEP = {
    "whole": lambda checkpoint: checkpoint,
    "view": lambda checkpoint: checkpoint["state_dict"]["table.weight"].numpy(),
    "get": lambda checkpoint: checkpoint.get("optimizer_states"),
    "pop": lambda checkpoint: checkpoint.pop("optimizer_states"),
    "items": lambda checkpoint: list(checkpoint.items()),
    "unpacked": lambda checkpoint: list({**checkpoint}.values()),
    "copy": lambda checkpoint: checkpoint.copy(),
    "copy.copy": copy.copy,
}


@reads_proc
@pytest.mark.parametrize("way", WAYS_TO_KEEP)
def test_what_a_hook_keeps_is_not_backed_by_the_file(way):
    path, model, kept = saved(Large()), Large(), []
    model.on_load_checkpoint = lambda checkpoint: kept.append(WAYS_TO_KEEP[way](checkpoint))
    trainer().validate(model, loader(), ckpt_path=path, verbose=False)
    assert kept and not mapped_ranges()


@reads_proc
def test_a_direct_call_of_load_checkpoint_maps_nothing():
    checkpoint = TorchCheckpointIO().load_checkpoint(saved(Large()))
    assert not is_in_a_file(checkpoint["state_dict"]["table.weight"])


@on_ranks(2, each=["fsdp", "ddp_zero1"])
def test_a_rank_keeps_only_its_share_of_the_optimizer_and_none_of_the_file(world_size, strategy):
    if not os.path.exists("/proc/self/maps"):
        pytest.skip("needs Linux's /proc")
    path = saved(Large(), f"{strategy}.ckpt", devices=world_size, strategy=strategy)
    model, run, seen = Large(), trainer(devices=world_size, strategy=strategy, max_epochs=2), {}
    load = run.strategy.load_checkpoint

    def load_and_watch(*arguments):
        checkpoint = load(*arguments)
        seen["saved"] = list(tensors_in(checkpoint["optimizer_states"]))
        return checkpoint

    def look():
        seen["read whole"] = sum(t.nbytes for t in seen.pop("saved") if not is_in_a_file(t))
        state = tensors_in(list(run.optimizers[0].state.values()))
        seen["held"] = sum(local_part(t).untyped_storage().nbytes() for t in state)
        seen["mappings"] = mapped_ranges()

    run.strategy.load_checkpoint, model.on_train_start = load_and_watch, look
    run.fit(model, loader(), ckpt_path=path)
    assert not seen["mappings"]
    for amount in ("read whole", "held"):
        assert sum(run.strategy.gather_objects(seen[amount])) < 2.1 * MB  # Adam's two moments, once among all ranks.


@pytest.mark.parametrize("kind", ["legacy", "compressed", "remote"])
def test_files_that_cannot_be_mapped_still_load(kind):
    source = saved(trained := Large())
    path = saved(Large(), "memory://costs/model.ckpt") if kind == "remote" else "other.ckpt"
    if kind == "legacy":
        torch.save(torch.load(source), path, _use_new_zipfile_serialization=False)
    if kind == "compressed":
        with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))
    assert_same_weights(Large.load_from_checkpoint(path, fill=5.0), trained)
