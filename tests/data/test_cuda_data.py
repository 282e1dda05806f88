"""Batches on their way to a GPU: copies overlap the steps, and no loader or hook can tell."""

import threading

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

import torchere as pl
from benchmarks.simulated import speed_up_from_side_stream
from torchere.data import DataFetcher

import simulated_gpu
from gpu_probes import keep_busy, two_gpus
from reference import Net, Noisy, Scalar, assert_same_weights, dataset, network, plain_loop, sgd, trainer

pytestmark = pytest.mark.cuda

DEPTHS = [None, 0, 2]
STEPS = 8


def on_gpu(**arguments):
    return trainer(**{"accelerator": "cuda", "devices": 1} | arguments)


class Generated(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return self.batches()


class Indexed(Dataset):
    def __init__(self, batch_at):
        self.batch_at = batch_at

    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        return self.batch_at(index)


LOADERS = {
    "generator": lambda batch_at: map(batch_at, range(STEPS)),
    "stream": lambda batch_at: DataLoader(Generated(lambda: map(batch_at, range(STEPS))), None),
    "dataset": lambda batch_at: DataLoader(Indexed(batch_at), None),
    "pinning dataset": lambda batch_at: DataLoader(Indexed(batch_at), None, pin_memory=True),
    "collate": lambda batch_at: DataLoader(range(STEPS), collate_fn=lambda indices: batch_at(indices[0])),
}
"""The ways in which a user's function can come to make each batch."""


class Recorder(Scalar):
    """Keeps each batch's mean without waiting for the GPU, which lags behind."""

    def __init__(self):
        super().__init__()
        self.means = []

    def training_step(self, batch, batch_idx):
        keep_busy()
        self.means.append(batch.mean())
        return self.weight * batch.mean()

    def on_before_optimizer_step(self, optimizer):
        pass

    def seen(self):
        return [mean.item() for mean in self.means]


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("memory", ["pageable", "pinned", "device"])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_may_fill_one_buffer_again_and_again(kind, memory, depth):
    if (kind, memory) == ("pinning dataset", "device"):
        pytest.skip("torch cannot pin a tensor that is on the device")
    buffer = torch.empty(64, device="cuda" if memory == "device" else "cpu", pin_memory=memory == "pinned")
    on_gpu(prefetch_batches=depth).fit(model := Recorder(), LOADERS[kind](buffer.fill_))
    assert model.seen() == [*range(STEPS)]


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("mover", ["hook", "object", "strategy", "dp"])
def test_whoever_copies_from_a_reused_pinned_buffer_ends_before_it_is_filled(mover, depth):
    class Batch:
        def __init__(self, values):
            self.values = values

        def to(self, device):
            return self.values.to(device, non_blocking=True)

    class Strategy(pl.strategies.SingleDeviceStrategy):
        def batch_to_device(self, batch, device=None, dataloader_idx=0):
            assert batch.is_cpu
            return batch.to(self.root_device, non_blocking=True)

    if mover == "object" and depth:
        pytest.skip("a loading thread cannot copy what is inside an object of the user's")
    model, buffer = Recorder(), torch.empty(64, pin_memory=True)
    if mover == "hook":
        model.transfer_batch_to_device = lambda batch, device, index: batch.to(device, non_blocking=True)
    if mover == "dp":
        model.on_train_batch_start = lambda batch, index: model.means.append(batch.mean())
    arguments = {"strategy": {"strategy": Strategy()}, "dp": {"strategy": "dp", "devices": two_gpus()}}.get(mover, {})
    batches = ((Batch if mover == "object" else torch.as_tensor)(buffer.fill_(index)) for index in range(STEPS))
    on_gpu(prefetch_batches=depth, **arguments).fit(model, batches)
    assert model.seen()[:: 3 if mover == "dp" else 1] == [*range(STEPS)]


def test_training_and_validation_may_share_a_pinned_buffer():
    class Model(Recorder):
        def validation_step(self, batch, batch_idx):
            self.training_step(batch, batch_idx)

    buffer = torch.empty(64, pin_memory=True)
    negative = DataLoader(Indexed(lambda index: buffer.fill_(-1)), None)
    run = on_gpu(val_check_interval=1, limit_val_batches=1, num_sanity_val_steps=0)
    run.fit(model := Model(), LOADERS["dataset"](buffer.fill_), negative)
    assert model.seen() == [value for index in range(STEPS) for value in (index, -1)]


def test_a_hook_may_overwrite_a_pinned_batch_of_a_list():
    class Model(Recorder):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            buffer.add_(1)

    buffer = torch.zeros(64, pin_memory=True)
    on_gpu().fit(model := Model(), DataLoader([buffer] * STEPS, None))
    assert model.seen() == [*range(STEPS)]


@pytest.mark.parametrize("depth", DEPTHS)
def test_a_batch_may_still_be_on_its_way_from_the_device(depth):
    def batch_at(index):
        keep_busy()
        return torch.full((64,), float(index), device="cuda").to("cpu", non_blocking=True)

    on_gpu(prefetch_batches=depth).fit(model := Recorder(), LOADERS["stream"](batch_at))
    assert model.seen() == [*range(STEPS)]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", ["generator", "stream", "dataset", "collate"])
def test_a_loader_may_draw_on_the_device_and_call_the_model_in_training(kind, device):
    def batches_from(net):
        @torch.no_grad()
        def batch_at(index):
            inputs = torch.randn(4, 4, device="cuda") + torch.randn(4, 4).cuda()
            return inputs.to(device), (net(inputs).tanh() + 1).to(device)

        return LOADERS[kind](batch_at)

    expected = network(0.5).cuda()
    optimizer = sgd(expected.parameters())
    for inputs, targets in batches_from(expected):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(expected(inputs.cuda()), targets.cuda()).backward()
        optimizer.step()
    torch.manual_seed(0)
    on_gpu().fit(model := Net(0.5), batches_from(model.net))
    assert_same_weights(model.net, expected)


def test_a_step_may_write_into_the_dataset():
    class Model(Recorder):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            values.add_(1)

    values = torch.zeros(STEPS)
    on_gpu().fit(model := Model(), DataLoader(values))
    assert model.seen() == [*range(STEPS)]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_is_asked_when_a_plain_loop_would_ask_it(workers):
    class Sampler:
        def __iter__(self):
            return (min(len(model.means), STEPS - 1) for _ in range(STEPS))

    batches = DataLoader(torch.arange(float(STEPS)), sampler=Sampler(), num_workers=workers)
    model = Recorder()
    for batch in batches:
        model.means.append(batch.mean())
    expected = model.seen()
    on_gpu().fit(model := Recorder(), batches)
    assert model.seen() == expected


@pytest.mark.parametrize("workers", [0, 2])
def test_augmentation_and_dropout_draw_as_in_a_plain_loop(workers):
    def batches():
        pl.seed_everything(1, verbose=False)
        return DataLoader(Noisy(), 4, True, collate_fn=lambda rows: default_collate(rows)[:2], num_workers=workers)

    expected = plain_loop(batches(), epochs=2, dropout=0.5, device="cuda")
    on_gpu(max_epochs=2).fit(model := Net(0.5), batches())
    assert_same_weights(model.net, expected)


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("hook", ["on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"])
def test_a_transfer_hook_sees_all_that_the_step_before_wrote(hook, workers, depth):
    class Model(Recorder):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.count += 1
            return loss

    (model := Model()).register_buffer("count", torch.zeros(()))
    setattr(model, hook, lambda batch, *_: batch.to("cuda", non_blocking=True) + model.count)
    on_gpu(prefetch_batches=depth).fit(model, DataLoader(torch.zeros(STEPS), num_workers=workers))
    assert model.seen() == [*range(STEPS)]


def test_a_loading_thread_keeps_to_the_callers_stream():
    def batch_at(index):
        threads.add(threading.current_thread().name)
        return torch.full((64,), float(index), device="cuda")

    threads = set()
    with torch.cuda.stream(torch.cuda.Stream()):
        on_gpu(prefetch_batches=2).fit(model := Recorder(), LOADERS["generator"](batch_at))
        assert model.seen() == [*range(STEPS)] and "torchere-loader" in threads


@pytest.mark.parametrize("depth", [None, 1, 4])
def test_memory_is_never_reused_while_a_step_still_reads_it(depth):
    source = ({"values": [torch.full((2**12,), float(index))]} for index in range(200))
    extremes = []
    for batch in DataFetcher(source, "cuda", depth):
        keep_busy()
        extremes.append(torch.stack(batch["values"][0].aminmax()))
        del batch
    assert torch.stack(extremes).tolist() == [[index, index] for index in range(200)]


@pytest.mark.parametrize("priority", [0, -1, -3])
def test_a_batch_never_gets_memory_that_another_librarys_stream_has_freed(priority):
    """The optimizer may still be reading such a gradient of FSDP's. torch has only 32 streams of each priority."""
    on_gpu().fit(Recorder(), LOADERS["dataset"](lambda index: torch.ones(64)))
    torch.cuda.empty_cache()
    addresses = set()
    for _ in range(32):
        with torch.Stream("cuda", priority=priority):
            addresses.add(torch.empty(64, device="cuda").data_ptr())

    class Watcher(Recorder):
        def on_train_batch_start(self, batch, batch_idx):
            assert batch.data_ptr() not in addresses

    on_gpu().fit(model := Watcher(), LOADERS["dataset"](lambda index: torch.ones(64)))
    assert model.seen() == [1] * STEPS


def test_memory_stays_flat_over_many_passes():
    reserved = []
    for _ in range(30):
        assert sum(batch.sum().item() for batch in DataFetcher([torch.ones(2**20)] * 5, "cuda")) == 5 * 2**20
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[5]


def test_a_loader_may_pin_memory_itself():
    batches = DataLoader(torch.arange(6.0), num_workers=2, pin_memory=True, persistent_workers=True)
    on_gpu(max_epochs=2, prefetch_batches=2).fit(model := Scalar(), batches)
    assert model.gradients == [*range(6)] * 2


def test_an_exception_in_a_worker_arrives_in_its_turn():
    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(DataFetcher(DataLoader(Indexed(lambda index: 6 // (3 - index)), None, num_workers=1), "cuda"))
    assert seen == [2, 3, 6]


def test_a_users_precision_plugin_converts_the_batch_on_the_host():
    class Doubling(pl.PrecisionPlugin):
        def convert_input(self, batch):
            return torch.from_numpy(batch.numpy() * 2)

    on_gpu(precision=Doubling()).fit(model := Recorder(), DataLoader(torch.arange(3.0)))
    assert model.seen() == [0, 2, 4]


@pytest.mark.simulator
@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-true", "16-true", "16-mixed"])
@pytest.mark.parametrize("strategy", ["single_device", "dp"])
def test_batches_go_from_pinned_memory(strategy, precision, pin_memory):
    run = on_gpu(strategy=strategy, devices=2 if strategy == "dp" else 1, precision=precision)
    run.fit(Net(), DataLoader(dataset(2048), 512, pin_memory=pin_memory))
    large = [copy for copy in simulated_gpu.copies() if copy.direction == "to device" and copy.bytes >= 2048]
    assert [copy.how for copy in large] == ["asynchronous"] * 8


@pytest.mark.simulator
def test_a_packed_sequence_is_copied_without_a_wait():
    packed = pack_sequence([torch.ones(2), torch.ones(3)], enforce_sorted=False)
    (moved,) = DataFetcher([packed], "cuda")
    assert moved.data.is_cuda and moved.sorted_indices.is_cuda and moved.batch_sizes.is_cpu
    assert not simulated_gpu.host_waits()


ORDINARY = {
    "tensors": lambda rows: DataLoader(TensorDataset(rows), 2, shuffle=True),
    "dataset": lambda rows: DataLoader(Indexed(lambda index: rows[:2]), None, sampler=[0] * (len(rows) // 2)),
    "pinning": lambda rows: DataLoader(rows, 2, collate_fn=torch.stack, pin_memory=True),
    "pinned list": lambda rows: DataLoader([rows[:2].contiguous().pin_memory()] * (len(rows) // 2), None),
    "workers": lambda rows: DataLoader(rows, 2, shuffle=True, num_workers=1),
}


@pytest.mark.simulator
@pytest.mark.parametrize("kind", ORDINARY)
def test_in_virtual_time_the_copies_of_an_ordinary_loader_are_hidden(kind):
    assert speed_up_from_side_stream(ORDINARY[kind]) >= 1.8


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("kind", "arguments"), [("workers", {}), ("tensors", {"prefetch_batches": 1})], ids=["workers", "thread"]
)
def test_reading_ahead_hides_them_even_if_each_step_waits_for_the_device(kind, arguments):
    assert speed_up_from_side_stream(ORDINARY[kind], step_waits=True, **arguments) >= 1.8


@pytest.mark.simulator
def test_without_the_side_stream_nothing_is_hidden():
    assert speed_up_from_side_stream(ORDINARY["pinning"], prefetch_batches=0) == pytest.approx(1, abs=0.05)
