"""What only a GPU can show. One card is enough."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import torchere as pl
from torchere.data import DataFetcher
from torchere.strategies import DDPStrategy

from jobs import on_ranks, run
from precisions import PRECISIONS, check_precision
from programs import command
from reference import Net, Scalar, adam, assert_same_weights, loader, numbers, plain_loop, trainer

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("strategy", "devices"), [("single_device", 1), ("dp", [0, 0])])
def test_every_precision(strategy, devices, precision):
    check_precision(precision, exact=devices == 1, device="cuda", strategy=strategy, devices=devices)


def test_float32_ends_on_the_plain_loops_bits():
    expected = plain_loop(loader(shuffle=True), epochs=3, dropout=0.5, device="cuda")
    torch.manual_seed(0)
    trainer(accelerator="auto", devices=1, max_epochs=3).fit(model := Net(dropout=0.5), loader(shuffle=True))
    assert_same_weights(model.net, expected)


@pytest.mark.parametrize("depth", [None, 1, 4])
@pytest.mark.parametrize("busy", ["compute", "copy"])
def test_the_side_stream_never_corrupts_a_batch(depth, busy):
    """Either stream lags far behind the host, while the allocator is eager to reuse each batch's memory."""

    def move(batch):
        torch.cuda._sleep(2_000_000 * (busy == "copy"))
        return pl.data.move_to_device(batch, torch.device("cuda"))

    source = ({"values": [torch.full((2**18,), float(index))]} for index in range(300))
    extremes = []
    for batch in DataFetcher(source, "cuda", depth, move):
        torch.cuda._sleep(2_000_000 * (busy == "compute"))
        extremes.append(torch.stack(batch["values"][0].aminmax()))
        del batch
    assert torch.stack(extremes).tolist() == [[index, index] for index in range(300)]


def test_batches_are_pinned_and_copied_on_a_side_stream_and_memory_stays_flat():
    def move(batch):
        assert batch.is_pinned() and torch.cuda.current_stream() != torch.cuda.default_stream()
        return batch.cuda(non_blocking=True)

    reserved = []
    for _ in range(30):
        assert (
            sum(batch.sum().item() for batch in DataFetcher([torch.ones(2**22)] * 5, "cuda", None, move)) == 5 * 2**22
        )
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[5]


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_step_that_writes_no_log_never_waits_for_the_gpu():
    class Model(Net):
        def training_step(self, batch, batch_idx):
            torch.cuda.set_sync_debug_mode("error" if 2 <= batch_idx < 20 else "default")
            self.log("loss", loss := self.loss(batch), prog_bar=True, on_epoch=True)
            return loss

    arguments = {"precision": "bf16-mixed", "gradient_clip_val": 1, "accumulate_grad_batches": 2, "logger": True}
    try:
        (fitted := trainer(accelerator="cuda", devices=1, enable_progress_bar=True, **arguments)).fit(
            Model(), loader(1)
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert fitted.global_step == 12


def test_teardown_leaves_nothing_on_the_gpu():
    class Large(Scalar):
        def __init__(self):
            super().__init__()
            self.large = nn.Parameter(torch.zeros(2**24))

        def training_step(self, batch, batch_idx):
            return self.large.mean() + self.weight

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    trainer(accelerator="cuda", strategy="dp", devices=[0, 0]).fit(model := Large(), numbers([1, 2], 2))
    assert model.device.type == "cpu" and torch.cuda.memory_reserved() - before < 2**24


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork"])
def test_one_rank_on_nccl(strategy):
    run(*command("train", accelerator="cuda", strategy=strategy, devices=1))


def on_one_card(**arguments):
    strategy = DDPStrategy(["cuda:0"] * dist.get_world_size(), process_group_backend="gloo")
    return {"strategy": strategy} | arguments


@on_ranks(2)
def test_two_ranks_share_the_card_over_gloo(world):
    for precision in PRECISIONS:
        check_precision(precision, exact=False, world_size=world, device="cuda", **on_one_card())
    trainer(accelerator="cuda", accumulate_grad_batches=2, **on_one_card()).fit(model := Net(), loader(5))
    assert_same_weights(model.net, plain_loop(loader(20)), 1e-5)


class Normalised(Net):
    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.BatchNorm1d(8))


@on_ranks(2)
def test_sync_batchnorm_equals_one_process(world):
    trainer(devices=1).fit(expected := Normalised(), loader(8, drop_last=True))
    fitted = trainer(accelerator="cuda", sync_batchnorm=True, **on_one_card())
    fitted.fit(model := Normalised(), loader(4, drop_last=True))
    assert_same_weights(model, expected, 1e-5)


def test_a_loader_may_pin_memory_itself():
    batches = DataLoader(torch.arange(6.0), num_workers=2, pin_memory=True, persistent_workers=True)
    trainer(accelerator="cuda", devices=1, max_epochs=2, prefetch_batches=2).fit(model := Scalar(), batches)
    assert model.gradients == [*range(6)] * 2


@on_ranks(1)
def test_sharded_training_types_on_nccl(world):
    for strategy in ("ddp_zero1", "ddp_sharded", "fsdp", "fsdp_cpu_offload"):
        for precision in ("32-true", "16-mixed", "bf16-mixed"):
            check_precision(precision, exact=False, device="cuda", strategy=strategy, devices=1)
        for epochs, path in ((1, None), (2, "first.ckpt")):
            fitted = trainer(accelerator="cuda", strategy=strategy, devices=1, max_epochs=epochs)
            fitted.fit(model := Net(optimizer=adam), loader(), ckpt_path=path)
            fitted.save_checkpoint("first.ckpt")
        assert_same_weights(model.net, plain_loop(loader(), 2, optimizer=adam), 1e-5)


def test_a_name_may_be_logged_from_the_host_and_from_the_gpu():
    class Model(Scalar):
        def test_step(self, batch, batch_idx):
            self.log("value", [batch.cpu(), batch, batch.item()][batch_idx % 3])

    assert trainer(accelerator="cuda", devices=1).test(Model(), numbers(range(7))) == [{"value": 3}]
