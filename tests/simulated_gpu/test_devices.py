"""Correct programs do on the simulated devices what they would do on a GPU."""

import copy
import io

import pytest
import torch
from torch import nn

import simulated_gpu
from jobs import PYTHON, run

pytestmark = [pytest.mark.cuda, pytest.mark.simulator]


def test_the_current_device_and_stream_follow_torch_accelerator():
    assert torch.accelerator.current_accelerator() == torch.device("cuda")
    with torch.accelerator.device_index(1):
        assert torch.ones(1, device="cuda").device == torch.device("cuda:1")
    with torch.Stream("cuda:1") as side:
        assert torch.accelerator.current_device_index() == 1
        assert torch.accelerator.current_stream() == torch.cuda.current_stream() == side
    assert torch.accelerator.current_stream() == torch.cuda.default_stream(0)


@pytest.mark.parametrize("module", [torch, torch.cuda], ids=["torch", "torch.cuda"])
def test_events_measure_virtual_time(module):
    start, end = module.Event(enable_timing=True), module.Event(enable_timing=True)
    start.record()
    torch.cuda._sleep(5_000_000)
    end.record()
    assert not end.query()
    end.synchronize()
    assert end.query() and start.elapsed_time(end) == pytest.approx(5, abs=0.01)


@pytest.mark.parametrize("module", [torch, torch.cuda], ids=["torch", "torch.cuda"])
def test_an_event_orders_two_streams(module):
    first, second = module.Stream(), module.Stream()
    with first:
        x = torch.ones(8, device="cuda")
    second.wait_event(first.record_event(module.Event()))
    with second:
        x.neg_()
    first.wait_stream(second)
    with first:
        assert x.sum() == -8
    assert simulated_gpu.races() == []


def test_memory_is_counted_for_each_device():
    def allocated():
        return torch.tensor([torch.accelerator.memory_allocated(index) for index in (0, 1)])

    before = allocated()
    torch.accelerator.reset_peak_memory_stats(1)
    x = torch.empty(1024, device="cuda:1")
    assert (allocated() - before).tolist() == [0, 4096]
    x.untyped_storage().resize_(0)
    assert (allocated() - before).tolist() == [0, 0]
    assert torch.cuda.max_memory_allocated(1) == before[1] + 4096


def test_freed_memory_is_cached_and_new_memory_holds_nan():
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.ones(1024, device="cuda")
    assert torch.empty(1024, device="cuda").cpu().eq(1).all()
    assert torch.cuda.memory_reserved() == before + 4096
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == before
    assert torch.empty(1024, device="cuda").cpu().isnan().all()


def test_a_device_runs_out_of_memory():
    too_much = torch.cuda.get_device_properties(0).total_memory + 1
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(too_much, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        torch.UntypedStorage(device="cuda").resize_(too_much)


def test_an_out_argument_is_resized():
    x = torch.arange(4, device="cuda")
    assert torch.add(x, x, out=x.new_empty(0)).tolist() == [0, 2, 4, 6]


def test_each_device_has_its_own_generator():
    def draw(device):
        return nn.functional.dropout(torch.randn(64, device=device)).tolist()

    torch.manual_seed(1)
    host_state, device_state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = draw("cuda:0")
    assert draw("cuda:1") == first
    assert draw("cuda:0") != first
    torch.cuda.set_rng_state(device_state)
    assert draw("cuda:0") == first
    assert torch.equal(torch.get_rng_state(), host_state)
    assert draw("cpu") != first


def test_tensors_are_saved_loaded_and_copied():
    x = torch.arange(4.0, device="cuda:1")
    torch.save(x, file := io.BytesIO())
    for twin in (torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(x)):
        assert twin.device == x.device and torch.equal(twin, x)


LAYERS = {
    "convolution": lambda: nn.Sequential(
        nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.MaxPool1d(2), nn.GroupNorm(2, 4), nn.GELU()
    ),
    "lstm": lambda: nn.LSTM(8, 5, 2),
    "gru": lambda: nn.GRU(8, 5),
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_give_the_cpus_gradients(name):
    def gradients(layer, x):
        output = layer(x)
        (output[0] if isinstance(output, tuple) else output).sin().sum().backward()
        return [parameter.grad.cpu() for parameter in layer.parameters()]

    layer, x = LAYERS[name](), torch.randn(3, 4, 8)
    on_device = gradients(copy.deepcopy(layer).cuda(), x.cuda())
    torch.testing.assert_close(on_device, gradients(layer, x), atol=1e-4, rtol=1e-4)


SYNC_BATCHNORM_PROGRAM = """
import copy, torch, torch.distributed as dist
from torch import nn

def compare(rank, store):
    torch.accelerator.set_device_index(rank)
    dist.init_process_group("nccl", init_method=store, rank=rank, world_size=2)
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4))
    nn.init.normal_(alone[1].weight)
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone)).cuda()
    batch, wrapped = torch.randn(5, 4, 3), nn.parallel.DistributedDataParallel(synced)
    (alone(batch).sin().sum() / 2).backward()
    wrapped(batch.split(3)[rank].cuda()).sin().sum().backward()
    found, expected = ([*net.buffers(), *(weight.grad for weight in net.parameters())] for net in (synced, alone))
    torch.testing.assert_close(found, expected, check_device=False, atol=1e-4, rtol=1e-4)

    row = torch.empty(1, 2, device="cuda")  # NCCL gathers into any shape with the right number of elements.
    dist.all_gather_single(row, row.new_full([1], rank))
    assert row.tolist() == [[0, 1]]
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(compare, ("file://" + __file__ + ".store",), nprocs=2)
"""


@pytest.mark.processes
def test_ddp_with_sync_batchnorm_equals_one_cpu_process(tmp_path):
    (tmp_path / "program.py").write_text(SYNC_BATCHNORM_PROGRAM)
    run(PYTHON, tmp_path / "program.py")


def test_autocast_and_the_scaler_train_under_data_parallel():
    model, scaler = nn.DataParallel(nn.Linear(4, 3).cuda()), torch.amp.GradScaler("cuda")
    optimizer, x, losses = torch.optim.Adam(model.parameters(), 0.1, fused=True), torch.randn(8, 4), []
    for _ in range(20):
        with torch.autocast("cuda", torch.float16):
            logits = model(x)
            loss = -logits.log_softmax(1)[:, 0].mean()
        assert (logits.dtype, loss.dtype) == (torch.float16, torch.float32)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.detach())
    assert losses[-1] < losses[0] / 4
    assert simulated_gpu.races() == []


def test_the_scaler_skips_a_step_that_overflows():
    weight, scaler = torch.ones(2, device="cuda", requires_grad=True), torch.amp.GradScaler("cuda", init_scale=2.0**20)
    scaler.scale(weight.half().sum().float()).backward()
    scaler.step(torch.optim.SGD([weight], lr=1))
    scaler.update()
    assert (weight.tolist(), scaler.get_scale()) == ([1, 1], 2**19)
