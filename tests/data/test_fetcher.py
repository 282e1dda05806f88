"""Batches on their way to the step: their containers, reading ahead, and leaving nothing behind."""

import itertools
import multiprocessing
import queue
import threading
import time
import traceback
import warnings
import weakref
from collections import defaultdict, namedtuple
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.utils.data import DataLoader, IterableDataset

import torchere as pl
from torchere.data import DataFetcher, move_to_device

from reference import Net, Scalar, assert_same_weights, loader, numbers, plain_loop, trainer

DEPTHS = [None, 0, 1, 3]
Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Example:
    pixels: torch.Tensor
    labels: torch.Tensor
    mask: torch.Tensor = field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "mask", self.pixels * 2)


class Graph:
    def __init__(self, nodes):
        self.nodes = nodes

    def to(self, device):
        return Graph(self.nodes.to(device))


def test_a_frozen_dataclass_is_moved_and_only_its_floats_are_cast():
    original = Example(torch.ones(2), torch.ones(2, dtype=torch.long))
    accelerator = trainer(precision=64).accelerator
    (moved,) = DataFetcher([accelerator.to_device(original)], "meta")
    assert type(moved) is Example and all(tensor.is_meta for tensor in vars(moved).values())
    assert [tensor.dtype for tensor in vars(moved).values()] == [torch.float64, torch.long, torch.float64]
    assert original.pixels.dtype == original.mask.dtype == torch.float32 and original.pixels.device.type == "cpu"


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_containers_keep_their_types_and_every_tensor_moves(device):
    one = torch.ones(2)
    Encoding = pytest.importorskip("transformers").BatchEncoding
    encoding = Encoding({"ids": one, "nested": {"deep": [one]}})
    batch = [Pair(one, None), defaultdict(list, key=(one, "text")), encoding, pack_sequence([one]), Graph(one), None]
    (moved,) = DataFetcher([batch], device)
    assert [type(part) for part in moved] == [Pair, defaultdict, Encoding, PackedSequence, Graph, type(None)]
    pair, table, new, packed, graph, _ = moved
    tensors = (pair.first, table["key"][0], new["ids"], new["nested"]["deep"][0], packed.data, graph.nodes)
    assert {tensor.device.type for tensor in tensors} == {device} and packed.batch_sizes.device.type == "cpu"
    assert pair.second is None and table["key"][1] == "text" and table["missing"] == []
    assert encoding["ids"] is encoding["nested"]["deep"][0] is one


def test_containers_of_the_users_own():
    class Tagged(list):
        def __init__(self, tag, *items):
            super().__init__(items)
            self.tag = tag

    class Attributes(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    one = torch.ones(2)
    batch = [Tagged("name", one), Attributes(ids=one)]
    ((tagged, attributes),) = DataFetcher([batch], "meta")
    assert all(tensor.is_meta for tensor in (tagged[0], attributes.ids, attributes["ids"]))
    assert tagged.tag == "name" and batch[0][0] is batch[1].ids is one


@pytest.mark.cuda
def test_a_tensor_subclass_keeps_its_class_and_attributes():
    class Boxes(torch.Tensor):
        def to(self, *arguments, **options):
            moved = super().to(*arguments, **options)
            moved.canvas = self.canvas
            return moved

    boxes = torch.ones(4).as_subclass(Boxes)
    boxes.canvas = (8, 8)
    (moved,) = DataFetcher([boxes], "cuda")
    assert type(moved) is Boxes and moved.is_cuda and moved.canvas == (8, 8)


def test_no_thread_loads_while_a_step_changes_the_default_dtype():
    def collate(values):
        time.sleep(0.005)
        dtypes.add(torch.tensor([0.5]).dtype)
        return torch.stack(values)

    class Model(Scalar):
        def training_step(self, batch, batch_idx):
            time.sleep(0.02)
            return super().training_step(batch, batch_idx)

    dtypes = set()
    with pytest.warns(UserWarning, match="No thread loads ahead.*bf16-true.*workers"):
        trainer(precision="bf16-true", prefetch_batches=2).fit(Model(), numbers(range(4), collate_fn=collate))
    assert dtypes == {torch.float32}


@pytest.mark.parametrize("depth", DEPTHS)
def test_it_serves_a_plain_loop(depth):
    expected = plain_loop(loader(shuffle=True), epochs=2)
    torch.manual_seed(0)
    fetcher = DataFetcher(loader(shuffle=True), prefetch_batches=depth)
    assert_same_weights(plain_loop(fetcher, epochs=2), expected)
    assert len(fetcher) == 6 and list(DataFetcher([], prefetch_batches=depth)) == []
    assert list(DataFetcher([None, 1], prefetch_batches=depth, batch_to_device=str)) == ["None", "1"]


@pytest.mark.parametrize("depth", DEPTHS)
def test_it_reads_just_so_far_ahead_and_keeps_no_batch(depth):
    made = []

    def batches():
        for _ in range(12):
            batch = torch.zeros(1)
            made.append(weakref.ref(batch))
            yield batch
            del batch

    ahead = depth or 0
    for used, _ in zip(itertools.count(1), DataFetcher(batches(), prefetch_batches=depth)):
        deadline = time.monotonic() + 10
        while len(made) < min(12, used + ahead) and time.monotonic() < deadline:
            time.sleep(0.001)
        time.sleep(0.005)  # A chance to read too far.
        assert len(made) == min(12, used + ahead)
        assert sum(batch() is not None for batch in made) <= 2 + ahead  # zip keeps the previous one.


@pytest.mark.parametrize("depth", DEPTHS)
def test_a_loaders_exception_arrives_in_its_turn_with_its_traceback(depth):
    def corrupt_file():
        yield from range(3)
        raise OSError("bad sector")

    seen = []
    with pytest.raises(OSError, match="bad sector") as caught:
        seen.extend(DataFetcher(corrupt_file(), prefetch_batches=depth))
    assert seen == [0, 1, 2] and traceback.extract_tb(caught.tb)[-1].name == "corrupt_file"


@contextmanager
def nothing_left_behind():
    threads = set(threading.enumerate())
    yield
    assert not multiprocessing.active_children()
    assert not [thread.name for thread in set(threading.enumerate()) - threads if "torchere" in thread.name]


@pytest.mark.parametrize("depth", [None, 2])
def test_stopping_early_leaves_no_thread_or_worker(depth):
    class Failing(Scalar):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            raise ZeroDivisionError

    with nothing_left_behind():
        for _ in DataFetcher(numbers(range(50), num_workers=2), prefetch_batches=depth):
            assert len(multiprocessing.active_children()) == 2
            break
    for persistent in (False, True):
        batches = numbers(range(50), num_workers=2, persistent_workers=persistent)
        with nothing_left_behind():
            trainer(max_steps=2, prefetch_batches=depth).fit(Scalar(), batches)
        with nothing_left_behind(), pytest.raises(ZeroDivisionError):
            trainer(prefetch_batches=depth).fit(Failing(), batches)


def test_a_profiler_sees_each_wait():
    class Profiler:
        @contextmanager
        def profile(self, action):
            actions.append(action)
            yield

    actions = []
    assert list(DataFetcher(range(2), profiler=Profiler())) == [0, 1] and actions == ["wait for batch"] * 3


def test_an_absent_device_and_a_bad_depth_are_named():
    with pytest.raises(pl.ConfigurationError, match='device="cuda:99" is absent'):
        DataFetcher([], "cuda:99")
    with pytest.raises(pl.ConfigurationError, match="prefetch_batches=-1"):
        trainer(prefetch_batches=-1)


@pytest.mark.parametrize("depth", DEPTHS)
def test_each_item_of_a_queue_arrives_once_and_the_epochs_hook_comes_first(depth):
    class Queued(IterableDataset):
        def __iter__(self):
            events.append(f"iterated with {self.label}")
            while not items.empty():
                yield torch.tensor(items.get())

    class Model(Scalar):
        def on_train_epoch_start(self):
            data.label = self.current_epoch

    events, items, data = [], queue.SimpleQueue(), Queued()
    for item in range(10):
        items.put(float(item))
    trainer(max_epochs=2, limit_train_batches=5, prefetch_batches=depth).fit(model := Model(), DataLoader(data))
    assert model.gradients == list(range(10)) and events == ["iterated with 0", "iterated with 1"]


@pytest.mark.parametrize("depth", [None, 2])
def test_every_stage_honours_the_transfer_hooks_and_loads_where_it_is_told(depth):
    class Model(Net):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return [*move_to_device(batch, device), "moved"]

        def forward(self, batch):
            stages.add((self.trainer.state.stage, batch[-1]))
            return super().forward(batch)

    def collate(samples):
        threads.add(threading.current_thread().name)
        return torch.utils.data.default_collate(samples)

    stages, threads, model, run = set(), set(), Model(), trainer(prefetch_batches=depth, num_sanity_val_steps=0)
    for call in (run.fit, run.validate, run.test, run.predict):
        threads.clear()
        call(model, loader(collate_fn=collate))
        assert ("torchere-loader" in threads) == bool(depth)
    assert stages == {(stage, "moved") for stage in ("train", "validate", "test", "predict")}


def test_dataloader_prefetch_factor():
    class Loader(DataLoader):
        def __iter__(self):
            factors.append(self.prefetch_factor)
            return super().__iter__()

    factors, batches = [], Loader(torch.ones(3), num_workers=1)
    trainer(dataloader_prefetch_factor=5).fit(Scalar(), batches)
    assert factors == [5] and batches.prefetch_factor == 2
    with pytest.warns(UserWarning, match="train loader has none. Set num_workers"):
        trainer(dataloader_prefetch_factor=5).fit(Scalar(), numbers([1]))


def test_waiting_for_data_is_told_once_with_the_remedy():
    def slowly(samples):
        time.sleep(0.1)
        return torch.stack(samples)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer(max_epochs=3).fit(Scalar(), numbers(range(7), collate_fn=slowly))
    (message,) = (str(warning.message) for warning in caught)
    assert "of its time waiting for data" in message and "num_workers" in message and "prefetch_batches" in message
