"""CombinedLoader, and collections of loaders."""

import pickle
import warnings
from collections import namedtuple

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import torchere as pl
from torchere.alias import combined_loader as aliased
from torchere.batches.nesting import map_tensors
from torchere.callbacks import ModelCheckpoint
from torchere.data import CombinedLoader

from jobs import on_ranks
from reference import Net, Stream, numbers, trainer

Pair = namedtuple("Pair", "left right")
JOINT = ["min_size", "max_size_cycle", "max_size"]


def plain(batch):
    return map_tensors(batch, torch.Tensor.tolist)


def indexed():
    return {"a": numbers(range(7), shuffle=True), "b": Pair([numbers(range(10, 15), 2, shuffle=True)], numbers([8, 9]))}


def mixed():
    return {"a": indexed()["a"], "b": Pair([DataLoader(Stream(range(10, 15)), 2)], range(2)), "c": [3, 4, 5, 6]}


class Seeing(Net):
    def __init__(self):
        super().__init__()
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen.append(plain(batch))
        return self.net(torch.ones(4)).sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.seen.append((plain(batch), batch_idx, dataloader_idx))


def seen_in(method, data, **settings):
    torch.manual_seed(0)
    getattr(trainer(**settings), method)(model := Seeing(), data)
    return model.seen


def by_hand(combined):
    torch.manual_seed(0)
    return [plain(item) for item in combined]


@pytest.mark.parametrize("mode", [*JOINT, "sequential"])
@pytest.mark.parametrize("collection", [indexed, mixed])
def test_loops_and_steps_get_what_lightnings_gives(collection, mode):
    theirs = by_hand(pytest.importorskip("lightning.pytorch.utilities").CombinedLoader(collection(), mode))
    batches = [batch for batch, _, _ in theirs]
    assert by_hand(aliased.CombinedLoader(collection(), mode)) == theirs
    assert by_hand(CombinedLoader(collection(), mode)) == batches
    assert seen_in("validate", aliased.CombinedLoader(collection(), mode)) == theirs
    if mode in JOINT:
        assert seen_in("fit", aliased.CombinedLoader(collection(), mode)) == batches
    if mode in ("max_size_cycle", "sequential"):
        assert seen_in("fit" if mode in JOINT else "validate", collection()) == (batches if mode in JOINT else theirs)


def test_a_list_of_batches_is_one_loader():
    batches = [(torch.ones(1), {"ids": [1, 2]}), (torch.zeros(1), {"ids": [3, 4]})]
    assert seen_in("fit", batches) == plain(batches)
    assert seen_in("fit", {"a": batches, "b": range(2)}) == [{"a": plain(batches[i]), "b": i} for i in range(2)]
    assert seen_in("fit", [iter("ab"), range(2)]) == [["a", 0], ["b", 1]]


def test_its_attributes():
    first, second = numbers(range(5)), numbers(range(4), 2)
    combined = CombinedLoader({"a": first, "b": [second, range(3)]}, "sequential")
    assert combined.sampler == {"a": first.sampler, "b": [second.sampler, None]}
    assert combined.batch_sampler["a"] is first.batch_sampler
    assert len(combined) == 10
    combined.flattened, combined.limits = [range(4), "xy", Stream([7, 8])], [1, float("inf"), 1]
    assert combined.iterables["a"] == range(4)
    assert (len(combined), list(combined)) == (4, [0, "x", "y", 7])
    combined.limits = None
    with pytest.raises(TypeError, match="no length"):
        len(combined)
    for name in ("flattened", "limits"):
        with pytest.raises(pl.ConfigurationError, match=r"given 1 items.*3 loaders"):
            setattr(combined, name, [1])


def test_reset_ends_the_workers_and_a_pass_does_not_hinder_pickling():
    workers = DataLoader(range(4), num_workers=1, persistent_workers=True)
    combined = iter(aliased.CombinedLoader([workers]))
    assert plain(next(combined)) == ([[0]], 0, 0)
    (process,) = workers._iterator._workers
    combined.reset()
    assert not process.is_alive()
    assert next(pickle.loads(pickle.dumps(iter(aliased.CombinedLoader([range(2)]))))) == ([0], 0, 0)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: CombinedLoader([range(2)], "longest"), "choose from"),
        (lambda: CombinedLoader([range(2)], "sequential"), "cannot be trained on"),
        (lambda: [numbers(range(3)), iter(range(2))], "Loader 1.*cannot start it again"),
        (lambda: {"a": numbers(range(3)), "b": None}, "is a NoneType"),
    ],
)
def test_mistakes_are_named(data, message):
    with pytest.raises(pl.ConfigurationError, match=message):
        seen_in("fit", data())


def test_overfitting_repeats_the_batches_of_a_collection_and_of_validation():
    run, shuffled = trainer(max_epochs=2, overfit_batches=1, num_sanity_val_steps=0), numbers(range(99), shuffle=True)
    run.fit(model := Seeing(), [shuffled, shuffled], shuffled)
    assert model.seen == [[[0], [0]], ([0], 0, 0)] * 2


def with_distributed_sampler():
    return [DataLoader(range(7), sampler=DistributedSampler(range(7), 1, 0)), DataLoader(Stream(range(3)))]


@pytest.mark.parametrize(
    ("collection", "mode"), [(indexed, "max_size"), (mixed, "max_size_cycle"), (with_distributed_sampler, "max_size")]
)
def test_a_resume_is_exact(collection, mode, capsys):
    saving = ModelCheckpoint(".", "{step}", every_n_train_steps=9, save_top_k=-1)
    whole = seen_in(
        "fit", CombinedLoader(collection(), mode), max_epochs=3, callbacks=saving, enable_checkpointing=True
    )
    assert whole[:7] != whole[7:14]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*callbacks that this Trainer lacks")
        trainer(max_epochs=3).fit(model := Seeing(), CombinedLoader(collection(), mode), ckpt_path="step=9.ckpt")
    assert model.seen == whole[9:]
    assert "lacks what had changed" not in capsys.readouterr().err


@on_ranks(2, each=JOINT)
def test_plain_loaders_are_shared_out_without_padding(world_size, mode):
    whole = seen_in("fit", CombinedLoader(indexed(), mode))
    own = seen_in("fit", CombinedLoader(indexed(), mode), strategy="ddp", devices=2)
    assert own == whole[torch.distributed.get_rank() :: 2]


@on_ranks(2, each=["shared out", "whole loader", "whole stream"])
def test_no_part_of_a_combination_with_streams_is_repeated_silently(world_size, case):
    rank = torch.distributed.get_rank()
    parts = {
        "shared out": DataLoader(range(6), sampler=DistributedSampler(range(6), shuffle=False)),
        "whole loader": DataLoader(range(6)),
        "whole stream": DataLoader(Stream(range(6))),
    }
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        seen = seen_in("fit", [DataLoader(Stream(range(rank, 7, 2))), parts[case]], strategy="ddp", devices=2)
    assert ["loader 1" in str(each.message) for each in caught] == [True] * (case != "shared out" and rank == 0)
    if case == "shared out":
        assert seen == [[[number], [number % 6]] for number in range(rank, 7, 2)]
