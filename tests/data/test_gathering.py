"""A batch that is gathered at once is the one that a plain DataLoader gives, and all else is loaded the plain way."""

import random
import warnings
from itertools import chain

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset, default_collate, random_split
from torch.utils.data._utils.collate import default_collate_fn_map
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from torchere.data import CombinedLoader, gathering

from gpu_probes import HostWaits
from jobs import on_ranks
from reference import Net, Scalar, assert_same_weights, dataset, plain_loop, trainer

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool, torch.complex64]
CONTAINERS = [
    *(list, tuple, np.array, torch.tensor),
    lambda indices: np.array(indices, dtype=np.int32),
    lambda indices: torch.tensor(indices, dtype=torch.int32),
    lambda indices: list(np.array(indices)),
    lambda indices: list(torch.tensor(indices)),
]


def assert_same(ours, plain):
    assert type(ours) is type(plain)
    if isinstance(plain, Tensor):
        traits = [
            (t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.is_conj(), t.untyped_storage().nbytes())
            for t in (ours, plain)
        ]
        assert traits[0] == traits[1] and torch.equal(ours, plain)
    else:
        for one, other in zip(ours, plain, strict=True):
            assert_same(one, other)


def outcome_of(batches):
    try:
        return list(batches)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def assert_as_plain(loader):
    """The same batches or the same error, and the same random state afterwards."""
    torch.manual_seed(0)
    plain, state = outcome_of(loader), torch.get_rng_state()
    torch.manual_seed(0)
    ours = outcome_of(gathering.iterate(loader))
    assert torch.equal(torch.get_rng_state(), state)
    if isinstance(plain, str):
        assert ours == plain
    else:
        assert_same(ours, plain)


@pytest.fixture
def plain_loads(monkeypatch):
    """The indices of each batch that torch has loaded sample by sample."""
    loads, fetch = [], _MapDatasetFetcher.fetch
    monkeypatch.setattr(_MapDatasetFetcher, "fetch", lambda self, index: loads.append(index) or fetch(self, index))
    return loads


class Seeing(Scalar):
    """Keeps the batches of any stage, and calls ``after_step(batch_idx)``."""

    def __init__(self, after_step=lambda index: None):
        super().__init__()
        self.seen, self.after_step = [], after_step

    def training_step(self, batch, batch_idx):
        self.seen.append(batch)
        self.after_step(batch_idx)
        return self.weight * 1

    validation_step = test_step = predict_step = training_step


def seen_in(stage, loader, module=None, **arguments):
    module = module or Seeing()
    getattr(trainer(**arguments), stage)(module, loader)
    return module.seen


# The same batches


def random_tensor(draw, rows):
    """Of any rank and dtype. It may be permuted, strided, expanded or conjugated."""
    shape = [rows, *(draw.choice([1, 1, 2, 3, 3, 0][: draw.choice([5, 5, 6])]) for _ in range(draw.randrange(6)))]
    order = draw.sample(range(len(shape)), len(shape)) if draw.random() < 0.5 else list(range(len(shape)))
    tensor = (torch.rand([2 * shape[dim] for dim in order]) * 9).to(draw.choice(DTYPES))
    tensor = tensor[tuple(slice(None, None, 2) for _ in shape)]
    tensor = (tensor.contiguous() if draw.random() < 0.7 else tensor).permute(*np.argsort(order))
    return draw.choice([tensor, tensor, tensor, tensor.conj(), tensor[..., :1].expand(shape)])


def random_indices(draw, size, count):
    lowest = -size if draw.random() < 0.1 else 0
    indices = draw.choice(CONTAINERS)([draw.randrange(lowest, size) for _ in range(count)])
    return range(size - 1, -1, -2) if draw.random() < 0.1 else indices


def random_loader(draw):
    rows = draw.randint(1, 12)
    tensors = [random_tensor(draw, rows) for _ in range(draw.randint(1, 2))]
    data = tensors[0] if draw.random() < 0.3 else TensorDataset(*tensors)
    for _ in range(draw.randrange(3)):
        data = Subset(data, random_indices(draw, len(data), draw.randint(1, 12)))
    if draw.random() < 0.3:
        return DataLoader(data, batch_sampler=[random_indices(draw, len(data), draw.randint(1, 5)) for _ in range(3)])
    sampler = SubsetRandomSampler(random_indices(draw, len(data), 7))
    order = draw.choice([{}, {"shuffle": True}, {"sampler": sampler}])
    return DataLoader(data, draw.randint(1, 5), drop_last=draw.random() < 0.3, **order)


@pytest.mark.parametrize("seed", range(4))
def test_random_loaders_give_the_plain_batches(seed):
    draw = random.Random(seed)
    for _ in range(150):
        assert_as_plain(random_loader(draw))


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_kind_of_indices_is_gathered(container, plain_loads):
    data = Subset(Subset(dataset(), container([5, 3, 3, 9])), container([3, 0, 1]))
    loader = DataLoader(data, batch_sampler=[container([2, 0]), container([1])])
    assert len(list(gathering.iterate(loader))) == 2 and not plain_loads
    assert_as_plain(loader)


@pytest.mark.parametrize("shape", [(6,), (6, 1), (6, 3)])
def test_a_step_may_change_its_batch_in_place(shape):
    for batch in gathering.iterate(DataLoader(data := torch.ones(shape), 6)):
        batch.zero_()
    assert data.all()


@pytest.mark.parametrize("index", [23, -24, 2**70])
@pytest.mark.parametrize("container", [None, list, np.array, torch.tensor])
def test_an_index_out_of_range_raises_as_ever(index, container):
    data = Subset(dataset(), container(range(23))) if container else dataset()
    loader = DataLoader(data, batch_sampler=[[0, index]])
    assert_as_plain(loader)
    if index < 2**63:
        with pytest.raises(IndexError):
            trainer().fit(Net(), loader)


def test_a_loaders_own_generator_ends_as_a_plain_loaders_does():
    ours, plain = (DataLoader(dataset(), 4, True, generator=torch.Generator().manual_seed(3)) for _ in range(2))
    assert_same(seen_in("fit", ours, max_epochs=2), [*plain, *plain])
    assert torch.equal(ours.generator.get_state(), plain.generator.get_state())


# The plain way


class Doubling(TensorDataset):
    def __getitem__(self, index):
        return [2 * tensor for tensor in super().__getitem__(index)]


class Reversing(Subset):
    def __getitems__(self, indices):
        return super().__getitems__(indices[::-1])


class Marked(Tensor):
    pass


def with_own_getitems():
    data = dataset()
    data.__getitems__ = lambda indices: [data[0] for _ in indices]
    return data


def quietly(make):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return make()


PLAIN = {
    "a subclass": lambda: DataLoader(Doubling(*dataset().tensors), 4),
    "a subset of one": lambda: DataLoader(Subset(Doubling(*dataset().tensors), [1, 2]), 4),
    "a subclass of Subset": lambda: DataLoader(Reversing(dataset(), [1, 2]), 4),
    "an assigned __getitems__": lambda: DataLoader(Subset(with_own_getitems(), [1, 2]), 4),
    "a collate function": lambda: DataLoader(dataset(), 4, collate_fn=lambda samples: default_collate(samples)[0]),
    "no batch size": lambda: DataLoader(dataset(), None, sampler=[[0, 1], [2]]),
    "a subclass of Tensor": lambda: DataLoader(torch.rand(5, 2).as_subclass(Marked), 4),
    "a parameter": lambda: DataLoader(TensorDataset(nn.Parameter(torch.rand(5, 2))), 4),
    "requires_grad": lambda: DataLoader(torch.rand(5, 2, requires_grad=True), 4),
    "sparse": lambda: DataLoader(TensorDataset(torch.eye(5).to_sparse()), 4),
    "nested": lambda: DataLoader(TensorDataset(torch.nested.nested_tensor([torch.rand(1, 2), torch.rand(2, 2)])), 2),
    "quantized": lambda: DataLoader(torch.quantize_per_tensor(torch.rand(5, 2), 0.1, 0, torch.qint8), 4),
    "bools": lambda: DataLoader(dataset(), batch_sampler=[[True, True]]),
    "masks": lambda: DataLoader(Subset(dataset(), torch.tensor([True, True])), 2),
    "floats": lambda: DataLoader(dataset(), batch_sampler=[[1.0]]),
    "rows of indices": lambda: DataLoader(dataset(), batch_sampler=[torch.tensor([[1], [2]])]),
    "indices of one element": lambda: DataLoader(dataset(), batch_sampler=[[torch.tensor([1])]]),
    "a set": lambda: DataLoader(dataset(), batch_sampler=[{1, 2}]),
    "no indices": lambda: DataLoader(dataset(), batch_sampler=[[]]),
}


@pytest.mark.parametrize("case", PLAIN)
def test_all_else_is_loaded_the_plain_way(case, plain_loads):
    loader = quietly(PLAIN[case])
    outcome_of(gathering.iterate(loader))
    assert plain_loads
    assert_as_plain(loader)


def test_a_patched_dataset_class_is_followed(monkeypatch):
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda self, index: -self.tensors[0][index])
    assert_as_plain(DataLoader(dataset(), 4))


@pytest.mark.parametrize("kind", [Tensor, tuple])
def test_a_registered_collate_function_is_followed(kind, monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, kind, lambda samples, collate_fn_map: torch.tensor(len(samples)))
    assert_as_plain(DataLoader(dataset(), 4))


def test_a_loader_with_its_own_iter_is_left_alone(plain_loads):
    class Own(DataLoader):
        def __iter__(self):
            return super().__iter__()

    assert len(seen_in("fit", Own(dataset(), 4))) == len(plain_loads) == 6


def zero_the_dataset(worker):
    torch.utils.data.get_worker_info().dataset.tensors = (torch.zeros(23),)


def test_workers_still_load():
    loader = DataLoader(dataset(), 12, num_workers=1, worker_init_fn=zero_the_dataset)
    assert_same(seen_in("fit", loader), [[torch.zeros(12)], [torch.zeros(11)]])


# In a Trainer


@pytest.mark.parametrize("stage", ["fit", "validate", "test", "predict"])
@pytest.mark.parametrize("limit", [1.0, 2])
def test_every_stage_gathers(stage, limit, plain_loads):
    loader = DataLoader(random_split(dataset(), [18, 5])[0], 4, drop_last=True)
    seen = seen_in(stage, loader, **{f"limit_{name}_batches": limit for name in ("train", "val", "test", "predict")})
    assert not plain_loads
    assert_same(seen, list(loader)[: 2 if limit == 2 else None])


def test_a_fit_ends_on_the_bits_and_the_random_state_of_a_plain_loop():
    loader = DataLoader(random_split(dataset(), [18, 5])[0], 4, shuffle=True)
    torch.manual_seed(0)
    plain, state = plain_loop(loader, epochs=3, dropout=0.3), torch.get_rng_state()
    torch.manual_seed(0)
    trainer(max_epochs=3).fit(module := Net(dropout=0.3), loader)
    assert_same_weights(module.net, plain)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_resume_within_an_epoch_gathers_the_rest(plain_loads):
    loader = DataLoader(Subset(dataset(), range(20)), 4, shuffle=True)
    torch.manual_seed(0)
    whole = seen_in("fit", loader, max_epochs=2)
    torch.manual_seed(0)
    (first := trainer(max_epochs=2, max_steps=7)).fit(Seeing(), loader)
    first.save_checkpoint("stopped.ckpt")
    trainer(max_epochs=2).fit(resumed := Seeing(), loader, ckpt_path="stopped.ckpt")
    assert_same(resumed.seen, whole[7:])
    assert not plain_loads


def test_combined_loaders_gather(monkeypatch):
    parts = [DataLoader(dataset(8), 4), DataLoader(Subset(torch.rand(9), [8, 1, 2]), 2)]
    plain = [list(pair) for pair in zip(*parts, strict=True)]
    monkeypatch.setattr(torch, "stack", None)
    assert_same(list(CombinedLoader(parts)), plain)


CHANGES = {
    "new tensors": lambda subset: setattr(subset.dataset, "tensors", (torch.arange(23), *subset.dataset.tensors)),
    "tensors in place": lambda subset: subset.dataset.tensors[0].add_(1),
    "tensors that need a gradient": lambda subset: subset.dataset.tensors[0].requires_grad_(),
    "new indices": lambda subset: setattr(subset, "indices", np.arange(20)[::-1]),
    "indices in place": lambda subset: subset.indices.__setitem__(13, 0),
    "a new dataset": lambda subset: setattr(subset, "dataset", Doubling(*subset.dataset.tensors)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
def test_a_change_between_two_steps_takes_effect(change, container):
    ours, theirs = (Subset(dataset(), container(range(20))) for _ in range(2))
    batches = iter(DataLoader(theirs, 4))
    plain = [next(batches), next(batches)]
    CHANGES[change](theirs)
    module = Seeing(lambda index: index == 1 and CHANGES[change](ours))
    assert_same(seen_in("fit", DataLoader(ours, 4), module), list(chain(plain, batches)))


@on_ranks(2)
def test_each_rank_gathers_its_share(world_size):
    loader = DataLoader(Subset(dataset(), range(22, 0, -1)), 4)
    plain, ranks = list(loader), trainer(strategy="ddp", devices=world_size)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_MapDatasetFetcher, "fetch", None)
        ranks.fit(module := Seeing(), loader)
    assert_same(module.seen, plain[ranks.global_rank :: world_size])


def test_pin_memory_without_an_accelerator_still_warns(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="pin_memory"):
        assert len(list(gathering.iterate(DataLoader(dataset(), 4, pin_memory=True)))) == 6


# With a GPU


@pytest.mark.cuda
def test_gathered_batches_are_pinned(plain_loads):
    loader = DataLoader(dataset(), 4, shuffle=True, pin_memory=True)
    assert all(tensor.is_pinned() for batch in gathering.iterate(loader) for tensor in batch) and not plain_loads
    assert_as_plain(loader)


@pytest.mark.cuda
def test_a_dataset_on_the_gpu_is_gathered_without_a_wait(plain_loads):
    inputs, targets = dataset().tensors
    loader = DataLoader(TensorDataset(inputs.cuda(), targets), 4, shuffle=True)
    (waits := HostWaits()).start()
    list(gathering.iterate(loader))
    assert waits.stop() == [] and not plain_loads
    assert_as_plain(loader)


@pytest.mark.cuda
@pytest.mark.parametrize("index", [-1, 5, -6])
def test_the_gpu_gets_no_index_that_it_would_refuse(index, plain_loads):
    assert_as_plain(DataLoader(torch.rand(5, 2, device="cuda"), batch_sampler=[[0, index]]))
    assert len(plain_loads) == 2
