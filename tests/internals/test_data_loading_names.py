"""The private names in torchere/internals/data_loading.py still mean what it takes them to."""

import multiprocessing
import sys

import pytest
import torch
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils import collate, pin_memory
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

from torchere.internals import data_loading


@pytest.mark.parametrize("name", ["_get_iterator", "_index_sampler", "_auto_collation"])
def test_a_dataloader_iterates_through(name):
    assert name in vars(DataLoader), f"DataLoader.{name} is gone"

    def refuse(self):
        raise LookupError(name)

    loader = DataLoader([0])
    loader.__class__ = type("Changed", (DataLoader,), {name: property(refuse)})
    with pytest.raises(LookupError, match=name):
        iter(loader)
    assert not data_loading.iterates_as_a_dataloader(loader)
    assert data_loading.iterates_as_a_dataloader(type("Unchanged", (DataLoader,), {})([0]))


@pytest.mark.parametrize("kind", [torch.Tensor, tuple])
def test_default_collate_follows_its_table(kind, monkeypatch):
    assert data_loading.stacks_tuples_of_tensors()
    monkeypatch.setitem(collate.default_collate_fn_map, kind, lambda samples, collate_fn_map: "mine")
    assert default_collate([(torch.ones(1),)]) in ("mine", ["mine"])
    assert not data_loading.stacks_tuples_of_tensors()


@pytest.mark.parametrize("pins", [False, True])
def test_an_iterator_without_workers_fetches_its_samplers_indices_and_pins(pins, monkeypatch):
    iterator = iter(DataLoader([5, 6, 7], 2, collate_fn=sum))
    assert type(iterator) is _SingleProcessDataLoaderIter
    assert {"_dataset_fetcher", "_sampler_iter", "_pin_memory"} <= vars(iterator).keys()
    iterator._pin_memory = pins
    monkeypatch.setattr(pin_memory, "pin_memory", lambda batch, device: (*batch, "pinned"))
    batches = data_loading.with_fetch(iterator, lambda load, indices: (indices, load(indices)))
    assert list(batches) == [batch + ("pinned",) * pins for batch in [([0, 1], 11), ([2], 7)]]


def test_persistent_workers_are_kept_in_iterator():
    loader = DataLoader([0], num_workers=1, persistent_workers=True)
    assert data_loading.persistent_iterator(loader) is None
    first = iter(loader)
    assert data_loading.persistent_iterator(loader) is first, "DataLoader._iterator is gone"
    attributes = data_loading.attributes_without_iterator(loader)
    assert "dataset" in attributes and not any(value is first for value in attributes.values())
    data_loading.forget_persistent_iterator(loader)
    assert iter(loader) is not first, "DataLoader no longer starts new workers when _iterator is None"


def test_torchdatas_loader_notes_an_iterator_made_for_its_state():
    loader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader([7])
    loader.state_dict()
    assert vars(loader).get("_initial_iter_for_state_dict"), "_initial_iter_for_state_dict is gone"
    data_loading.forget_persistent_iterator(loader)
    data_loading.forget_iterator_for_state_dict(loader)
    assert [int(batch) for batch in loader] == [7]


def test_shutdown_workers_ends_them():
    others = set(multiprocessing.active_children())
    batches = iter(DataLoader(range(9), num_workers=1))
    (worker,) = set(multiprocessing.active_children()) - others
    data_loading.shut_down_workers(batches)
    assert not worker.is_alive(), "the _shutdown_workers of a DataLoader's iterator is gone"


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_each_start_method_has_popen_and_start_method(method):
    names = vars(multiprocessing.get_context(method).Process)
    assert "_Popen" in names, "Process._Popen is gone"
    assert names.get("_start_method") == method, "Process._start_method is gone"


def test_a_process_starts_through_popen():
    launched = []

    class Noted(data_loading.LaunchedProcess):
        def launch(self):
            launched.append(self.start_method)
            return super().launch()

    (process := Noted("fork", target=sys.exit, args=(7,))).start()
    process.join(30)
    assert launched == ["fork"], "Process.start no longer calls _Popen"
    assert process.exitcode == 7
