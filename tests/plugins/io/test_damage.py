"""A damaged checkpoint is refused by name, and "last" goes back to the one before it."""

import io
import os
import shutil
import tracemalloc
import zipfile
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import torchere as pl
from torchere.callbacks import ModelCheckpoint
from torchere.plugins import TorchCheckpointIO
from torchere.plugins.io import mapped
from torchere.strategies import FSDPStrategy

from jobs import on_ranks
from reference import Net, adam, assert_same_weights, loader, plain_loop, trainer


def flipped(content, position, bit=0):
    return content[:position] + bytes([content[position] ^ 1 << bit]) + content[position + 1 :]


def with_a_flipped_bit(content, tensor):
    return flipped(content, content.index(tensor.detach().numpy().tobytes()) + 3)


def spoil(path, change):
    """The file keeps its time, as on a bad disk."""
    before = os.stat(path)
    Path(path).write_bytes(change(Path(path).read_bytes()))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def fit(epochs, ckpt_path="last", batch_size=6, **arguments):
    saver = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    run = trainer(max_epochs=epochs, callbacks=saver, enable_checkpointing=True, **arguments)
    run.fit(model := Net(optimizer=adam), loader(batch_size), ckpt_path=ckpt_path)
    assert_same_weights(model.net, plain_loop(loader(6), epochs, optimizer=adam), 1e-5 * (run.world_size > 1))
    return run


def test_no_flipped_bit_anywhere_changes_what_is_loaded():
    torch.save({"weights": (weights := torch.arange(1.0, 9.0)), "step": 5}, file := io.BytesIO())
    content, refused = file.getvalue(), 0
    directory = zipfile.ZipFile(file).start_dir
    for position in range(len(content)):
        for bit in (0, 4) if position >= directory else (position % 8,):
            try:
                loaded = TorchCheckpointIO().load_checkpoint(io.BytesIO(flipped(content, position, bit)))
            except pl.CheckpointError as error:
                assert "cut short, damaged" in str(error), (position, bit)
                refused += 1
            else:  # It was in padding, or in a field that nobody reads.
                assert loaded["weights"].equal(weights) and loaded["step"] == 5, (position, bit)
    assert refused > weights.nbytes


def test_every_way_of_loading_refuses_it_by_name():
    moment = fit(1).optimizers[0].state_dict()["state"][0]["exp_avg"]
    spoil(path := "saved/epoch=0.ckpt", lambda content: with_a_flipped_bit(content, moment))
    for load in (
        lambda: Net.load_from_checkpoint(path),
        lambda: pl.DataModule.load_from_checkpoint(path),
        lambda: trainer().validate(Net(), loader(), ckpt_path=path),
        lambda: fit(2, path),
        lambda: fit(2, "best"),
        lambda: fit(2, "last"),  # With nothing to go back to, it must not start afresh.
    ):
        with pytest.raises(pl.CheckpointError, match=r"epoch=0\.ckpt.*damaged"):
            load()


def test_last_goes_back_past_each_damaged_file_and_ends_on_the_same_bits():
    weight = fit(4).model.net[0].weight
    spoil("saved/epoch=3.ckpt", lambda content: with_a_flipped_bit(content, weight))
    spoil("saved/epoch=2.ckpt", lambda content: content[:-100])
    with pytest.warns(UserWarning, match=r"goes back to \S+epoch=1\.ckpt.*epoch=3\.ckpt.*epoch=2\.ckpt"):
        assert fit(5).ckpt_path.endswith("epoch=1.ckpt")
    assert fit(6).ckpt_path.endswith("epoch=4.ckpt")


def test_last_does_not_pass_over_a_sound_file_that_it_may_not_load():
    fit(2)
    torch.save(torch.load(path := "saved/epoch=1.ckpt") | {"object": io.StringIO()}, path)
    with pytest.raises(pl.CheckpointError, match="holds Python objects"):
        fit(3)


def test_a_file_without_checksums_loads():
    torch.serialization.set_crc32_options(False)
    try:
        fit(1)
    finally:
        torch.serialization.set_crc32_options(True)
    assert fit(2).ckpt_path


def test_the_check_holds_only_a_small_piece_of_the_file():
    (storage := TorchCheckpointIO()).save_checkpoint({"weights": (weights := torch.ones(2**23))}, "large.ckpt")
    tracemalloc.start()
    try:
        loaded = mapped.load_lazily(lambda: storage.load_checkpoint("large.ckpt"))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < weights.nbytes / 4 and mapped.is_mapped(mapped.borrow(loaded, "weights"))


def warns_on_rank_zero(match):
    return pytest.warns(UserWarning, match=match) if dist.get_rank() == 0 else nullcontext()


class OwnCopies(TorchCheckpointIO):
    """Stands in for a node with a disk of its own: rank 1 reads from the folder "copies"."""

    def load_checkpoint(self, path, weights_only=None):
        return super().load_checkpoint(Path("copies", Path(path).name) if dist.get_rank() else path, weights_only)


@on_ranks(2, each=["damaged", "missing"])
def test_all_ranks_go_back_if_one_has_a_bad_copy(world_size, fault):
    arguments = {"batch_size": 3, "devices": 2, "strategy": "ddp"}
    run = fit(2, **arguments)
    if run.global_rank == 1:
        shutil.copytree("saved", "copies")
        spoil(path := "copies/epoch=1.ckpt", lambda content: with_a_flipped_bit(content, run.model.net[0].weight))
        if fault == "missing":
            os.remove(path)
    with pytest.raises((pl.CheckpointError, FileNotFoundError), match=r"copies/epoch=1\.ckpt"):
        fit(3, "saved/epoch=1.ckpt", plugins=OwnCopies(), **arguments)
    with warns_on_rank_zero(r"goes back.*On rank 1: .*copies/epoch=1\.ckpt"):
        assert fit(3, plugins=OwnCopies(), **arguments).ckpt_path.endswith("epoch=0.ckpt")


@on_ranks(2, each=["flipped", "cut", "missing", "index"])
def test_all_ranks_go_back_from_a_bad_shard(world_size, fault):
    def sharded(epochs):
        return fit(epochs, batch_size=3, devices=2, strategy=FSDPStrategy(state_dict_type="sharded"))

    run = sharded(2)
    if run.global_rank == 1:  # Rank 0 reads nothing of this shard.
        (shard,) = Path("saved").glob("epoch=1.ckpt.*.shards/__1_0.distcp")
        share = run.model.net[0].weight.to_local()
        {
            "flipped": lambda: spoil(shard, lambda content: with_a_flipped_bit(content, share)),
            "cut": lambda: spoil(shard, lambda content: content[:-100]),
            "missing": shard.unlink,
            "index": lambda: spoil(shard.with_name(".metadata"), lambda c: c.replace(b"__1_0.", b"__0_0.")),
        }[fault]()
        with pytest.raises(pl.CheckpointError, match=r"epoch=1\.ckpt.*missing or damaged"):
            Net.load_from_checkpoint("saved/epoch=1.ckpt")
    with warns_on_rank_zero(r"goes back.*epoch=1\.ckpt.*missing or damaged"):
        assert sharded(3).ckpt_path.endswith("epoch=0.ckpt")
