"""Plain torch programs with known faults. Each detector must fire on the fault, and not on its mended twin."""

import sys
from textwrap import dedent

import pytest
import torch

import simulated_gpu
from jobs import PYTHON, run

pytestmark = [pytest.mark.cuda, pytest.mark.simulator]


@pytest.fixture(autouse=True)
def _idle_devices():
    for index in range(torch.accelerator.device_count()):
        torch.accelerator.synchronize(index)
    simulated_gpu.reset()


def ones(size=8, device="cuda"):
    return torch.ones(size, device=device)


def take_race_kinds():
    """Forgets the races too, since one that is left over fails the test."""
    kinds = {race.kind for race in simulated_gpu.races()}
    simulated_gpu.reset()
    return kinds


def output_of(program):
    return run(PYTHON, "-W", "error::UserWarning", "-c", dedent(program)).output.splitlines()


# Wrong devices


@pytest.mark.parametrize(
    ("shape", "wrong_device", "operation"),
    [
        pytest.param([2], "cuda:1", torch.add, id="two-gpus"),
        pytest.param([], "cuda:1", torch.add, id="scalar-on-another-gpu"),
        pytest.param([2], "cpu", torch.add, id="gpu-and-host"),
        pytest.param([], "cpu", lambda x, other: torch.stack([x[0], other]), id="host-scalar-in-stack"),
        pytest.param([], "cpu", lambda x, other: x.clamp(min=other), id="host-scalar-in-strict-operator"),
        pytest.param([], "cpu", lambda x, other: other.add_(x[0]), id="host-scalar-written"),
    ],
)
def test_devices_do_not_mix(shape, wrong_device, operation):
    with pytest.raises(RuntimeError, match="same device"):
        operation(ones(2), ones(shape, wrong_device))
    assert operation(ones(2), ones(shape)).device == torch.device("cuda:0")


def test_a_host_scalar_and_host_indices_are_accepted():
    assert (ones(2) + torch.tensor(1))[torch.tensor([0])].tolist() == [2]


def test_a_device_must_exist():
    last = torch.accelerator.device_count() - 1
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        ones(device=f"cuda:{last + 1}")
    assert ones(device=f"cuda:{last}").device.index == last


def test_a_generator_must_be_on_the_tensors_kind_of_device():
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator"):
        torch.rand(2, device="cuda", generator=torch.Generator())
    assert torch.rand(2, device="cuda", generator=torch.Generator("cuda")).is_cuda


# Races

WAYS_TO_WAIT = {
    "wait_stream": lambda side: torch.accelerator.current_stream().wait_stream(side),
    "wait_event": lambda side: torch.accelerator.current_stream().wait_event(side.record_event()),
    "Event.synchronize": lambda side: side.record_event().synchronize(),
    "Stream.synchronize": lambda side: side.synchronize(),
}


def read_what_a_side_stream_wrote(wait=None):
    with torch.Stream("cuda") as side:
        x = ones()
    if wait:
        wait(side)
    x.record_stream(torch.accelerator.current_stream())
    x.sum()


@pytest.mark.parametrize(("wait", "kinds"), [(None, {"order"}), *((name, set()) for name in WAYS_TO_WAIT)])
def test_a_read_must_wait_for_the_writer(wait, kinds):
    read_what_a_side_stream_wrote(WAYS_TO_WAIT.get(wait))
    assert take_race_kinds() == kinds


@pytest.mark.parametrize(("start", "kinds"), [(3, {"order"}), (4, set())])
def test_two_streams_may_write_only_different_parts_of_a_buffer(start, kinds):
    x, side = ones(), torch.Stream("cuda")
    side.wait_stream(torch.accelerator.current_stream())
    x[:4].add_(1)
    with side:
        x[start:].add_(1)
    x.record_stream(side)
    assert take_race_kinds() == kinds


@pytest.mark.parametrize(("use", "kinds"), [(torch.Tensor.neg_, {"order"}), (torch.Tensor.neg, set())])
def test_two_streams_may_only_read_the_same_bytes(use, kinds):
    x, side = ones(), torch.Stream("cuda")
    side.wait_stream(torch.accelerator.current_stream())
    x.sum()
    with side:
        use(x)
    x.record_stream(side)
    assert take_race_kinds() == kinds


@pytest.mark.parametrize(("records", "kinds"), [(False, {"reuse"}), (True, set())])
def test_memory_that_another_stream_uses_needs_record_stream(records, kinds):
    main = torch.accelerator.current_stream()
    with torch.Stream("cuda") as side:
        x = ones()
    main.wait_stream(side)
    x.sum()
    if records:
        x.record_stream(main)
    del x
    with side:
        ones()
    assert take_race_kinds() == kinds


@pytest.mark.parametrize(("waits", "kinds"), [(False, {"pinned"}), (True, set())])
def test_pinned_memory_must_not_change_during_its_copy(waits, kinds):
    buffer = torch.zeros(8, pin_memory=True)
    buffer.to("cuda", non_blocking=True)
    if waits:
        torch.accelerator.current_stream().record_event().synchronize()
    buffer.numpy()[3] = 1
    assert take_race_kinds() == kinds


def test_a_race_is_printed_once_with_its_line(capfd):
    side = torch.Stream("cuda")
    for _ in range(2):
        with side:
            x = ones()
        x.record_stream(torch.accelerator.current_stream())
        _, line = x.sum(), sys._getframe().f_lineno
    (race,) = simulated_gpu.races()
    simulated_gpu.reset()
    assert race.place == f"test_detectors.py:{line}"
    assert capfd.readouterr().err == f"{simulated_gpu.RACE_PREFIX}{race.place}: {race.text}\n"


def test_a_copy_to_the_host_is_stale_until_the_host_waits():
    target = torch.zeros(2, pin_memory=True)
    target.copy_(ones(2), non_blocking=True)
    assert target.tolist() == [0, 0]
    torch.accelerator.synchronize()
    assert target.tolist() == [1, 1]


# The host's waits and copies


def pageable(size):
    return torch.ones(size, dtype=torch.uint8)


def pinned(size):
    return torch.ones(size, dtype=torch.uint8, pin_memory=True)


def main_stream():
    return torch.accelerator.current_stream()


# Each cause, with a function of a device tensor that waits, and one like it that does not.
WAITS = [
    ("item", lambda x: x[0].item(), lambda x: x[0] * torch.tensor(2)),
    ("nonzero", torch.nonzero, lambda x: torch.nonzero_static(x, size=8)),
    ("masked_select", lambda x: x.masked_select(x > 0), lambda x: x.where(x > 0, 0)),
    ("equal", lambda x: x.equal(x + 1), lambda x: (x == x + 1).all()),
    ("_unique2", torch.unique, torch.sort),
    ("bincount", lambda x: x.long().bincount(), lambda x: x.scatter_add(0, x.long(), x)),
    (
        "repeat_interleave",
        lambda x: x.repeat_interleave(x.long()),
        lambda x: x.repeat_interleave(x.long(), output_size=8),
    ),
    ("indexing with a mask", lambda x: x[x > 0], lambda x: x[x.long()]),
    (
        "indexing with a mask",
        lambda x: x.index_put_([x > 0], x + 1),
        lambda x: x.index_put_([x > 0], torch.tensor(0.0)),
    ),
    (
        "indexing with a host tensor",
        lambda x: torch.ops.aten.index(x, [torch.tensor([0])]),
        lambda x: torch.ops.aten.index(x, [x.long()]),
    ),
    ("blocking copy to the host", lambda x: x.cpu(), lambda x: x.to("cpu", non_blocking=True)),
    ("blocking copy to the device", lambda x: pinned(8).cuda(), lambda x: pinned(8).cuda(non_blocking=True)),
    ("blocking copy to the device", lambda x: x.new_tensor(1), lambda x: x.new_full((), 1)),
    (
        "copy with pageable memory",
        lambda x: pageable(2**16 + 1).cuda(non_blocking=True),
        lambda x: pageable(2**16).cuda(non_blocking=True),
    ),
    (
        "copy with pageable memory",
        lambda x: pageable(8).copy_(x, non_blocking=True),
        lambda x: pinned(8).copy_(x, non_blocking=True),
    ),
    ("synchronize", lambda x: torch.accelerator.synchronize(), lambda x: main_stream().query()),
    ("Stream.synchronize", lambda x: main_stream().synchronize(), lambda x: main_stream().wait_stream(torch.Stream())),
    (
        "Event.synchronize",
        lambda x: main_stream().record_event().synchronize(),
        lambda x: main_stream().record_event().query(),
    ),
]


@pytest.mark.parametrize(("cause", "waiting", "mended"), WAITS, ids=[cause for cause, *_ in WAITS])
def test_each_wait_of_the_host_is_recorded(cause, waiting, mended):
    mended(ones())
    assert simulated_gpu.host_waits(only_draining=False) == []
    waiting(ones())
    assert [wait.cause for wait in simulated_gpu.host_waits()] == [cause]


def test_a_wait_for_an_older_event_does_not_drain_the_stream():
    simulated_gpu.device_work(1)
    event = main_stream().record_event()
    simulated_gpu.device_work(1)
    event.synchronize()
    assert simulated_gpu.host_waits() == []
    (wait,) = simulated_gpu.host_waits(only_draining=False)
    assert (wait.cause, wait.drains) == ("Event.synchronize", False)


def test_torchs_sync_debug_mode_refuses_a_wait():
    torch.cuda.set_sync_debug_mode("error")
    try:
        total = ones().sum()
        with pytest.raises(RuntimeError, match="synchronizing"):
            total.item()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert total.item() == 8


@pytest.mark.parametrize("direction", ["to device", "to host"])
@pytest.mark.parametrize(
    ("make_host_tensor", "non_blocking", "how"),
    [
        pytest.param(pinned, True, "asynchronous", id="pinned"),
        pytest.param(pinned, False, "blocking", id="pinned-blocking"),
        pytest.param(pageable, True, "pageable", id="pageable"),
        pytest.param(pageable, False, "blocking", id="pageable-blocking"),
        pytest.param(lambda size: pinned(2 * size)[::2], True, "pageable", id="pinned-with-gaps"),
    ],
)
def test_only_a_non_blocking_copy_with_pinned_memory_is_asynchronous(make_host_tensor, non_blocking, how, direction):
    on_host, on_device = make_host_tensor(8), ones().byte()
    target, source = (on_device, on_host) if direction == "to device" else (on_host, on_device)
    target.copy_(source, non_blocking=non_blocking)
    assert [(copy.direction, copy.how, copy.bytes) for copy in simulated_gpu.copies()] == [(direction, how, 8)]


# Virtual time


@pytest.mark.parametrize(("make_stream", "milliseconds"), [(main_stream, 24), (torch.Stream, 13)])
def test_copies_overlap_compute_only_on_a_side_stream(make_stream, milliseconds):
    batch, copier, start = pinned(10**7), make_stream(), simulated_gpu.now()  # The batch takes 1 ms on the bus.
    for _ in range(12):
        with copier:
            batch.cuda(non_blocking=True)
        main_stream().wait_stream(copier)
        simulated_gpu.device_work(1)
    assert round(simulated_gpu.now() - start) == milliseconds


@pytest.mark.parametrize(("waits", "milliseconds"), [(True, 20), (False, 11)])
def test_the_host_overlaps_the_device_only_if_it_does_not_wait(waits, milliseconds):
    start = simulated_gpu.now()
    for _ in range(10):
        simulated_gpu.host_work(1)
        simulated_gpu.device_work(1)
        if waits:
            main_stream().synchronize()
    assert round(simulated_gpu.now() - start) == milliseconds


# What CUDA and NCCL refuse


@pytest.mark.parametrize("use", [torch.Tensor.sum, torch.Tensor.neg_, torch.Tensor.cpu])
def test_a_freed_storage_cannot_be_used(use):
    x = ones()
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage was freed"):
        use(x)
    x.untyped_storage().resize_(x.nbytes)
    use(x)


@pytest.mark.processes
def test_a_forked_child_can_use_cuda_only_if_its_parent_has_not(monkeypatch):
    # Importing torchere sets this, so that torch.cuda.is_available() does not start CUDA.
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)
    program = """
        import os, torch

        def in_a_fork(action):
            if os.fork() == 0:
                try:
                    action()
                    print("works")
                except RuntimeError as error:
                    print("refused" if "forked subprocess" in str(error) else error)
                os._exit(0)
            os.wait()

        torch.cuda.device_count()
        in_a_fork(lambda: torch.ones(1, device="cuda"))
        torch.cuda.is_available()
        in_a_fork(lambda: torch.ones(1, device="cuda"))
        x = torch.ones(1, device="cuda")
        in_a_fork(x.neg_)
        in_a_fork(x.cpu)
        in_a_fork(torch.ones(1).pin_memory)
        in_a_fork(torch.ones(1).neg_)
    """
    assert output_of(program) == ["works", "refused", "refused", "refused", "refused", "works"]


@pytest.mark.processes
def test_nccl_refuses_host_tensors():
    program = """
        import torch, torch.distributed as dist

        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        for group in (None, dist.new_group(backend="cpu:gloo,cuda:nccl")):
            for device in ("cuda", "cpu"):
                try:
                    dist.all_reduce(torch.ones(1, device=device), group=group)
                    print(dist.get_backend(group), "takes", device)
                except RuntimeError as error:
                    print(error)
        dist.destroy_process_group()
    """
    assert output_of(program) == [
        "nccl takes cuda",
        "No backend type associated with device type cpu",
        "cpu:gloo,cuda:nccl takes cuda",
        "cpu:gloo,cuda:nccl takes cpu",
    ]
