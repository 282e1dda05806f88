"""A step makes the host wait for the GPU no more often than the same loop written by hand."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss

import torchere as pl

from gpu_probes import HostWaits, two_gpus
from jobs import on_ranks
from reference import Adversaries, Net, adam, assert_same_weights, fp16, loader, network, plain_loop, trainer

pytestmark = pytest.mark.cuda

FIRST, LAST, CLIP = 3, 9, 0.5
OPTIMIZERS = {
    "adam": partial(torch.optim.Adam, lr=0.01),
    "fused adam": partial(torch.optim.Adam, lr=0.01, fused=True),
    "fused sgd": partial(torch.optim.SGD, lr=0.1, momentum=0.9, fused=True),
}
DTYPES = {"32-true": None, "bf16-true": None, "16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


class Counter(pl.Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.at(batch_idx)

    def at(self, step):
        if step == FIRST:
            self.waits = HostWaits()
            self.waits.start()
        elif step == LAST:
            self.places = self.waits.stop()


def waits_of(model, precision="32-true", **arguments):
    precision = fp16(device="cuda") if precision == "16-mixed" else precision
    arguments = {"devices": 1, "limit_train_batches": LAST + 1} | arguments
    trainer(accelerator="cuda", precision=precision, callbacks=(counter := Counter()), **arguments).fit(
        model, loader(2, 48)
    )
    return counter.places


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_compiled_update_never_waits(optimizer, precision):
    """Traced, but with no Inductor and no CUDA graph, which the simulated GPU lacks."""

    class Scheduled(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9

    model, expected = (Scheduled(optimizer=OPTIMIZERS[optimizer]) for _ in range(2))
    compile = {"mode": "update", "backend": "aot_eager"}
    assert not waits_of(model, precision, gradient_clip_val=CLIP, compile=compile)
    waits_of(expected, precision, gradient_clip_val=CLIP)
    assert_same_weights(model, expected, 1e-3 if precision == "16-mixed" else 1e-5)


def wrapped_by_hand(strategy, net, make_optimizer, dtype):
    """The model, optimizer and scaler of a hand-written loop."""
    scaler = torch.amp.GradScaler("cuda", 1024, enabled=dtype is torch.float16)
    if strategy == "ddp_sharded":
        from fairscale.nn import ShardedDataParallel
        from fairscale.optim import OSS

        optimizer = OSS(net.parameters(), make_optimizer.func, **make_optimizer.keywords)
        return ShardedDataParallel(net, optimizer, reduce_buffer_size=0), optimizer, scaler
    if strategy == "ddp_zero1":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(net.parameters(), make_optimizer.func, **make_optimizer.keywords)
        return nn.parallel.DistributedDataParallel(net), optimizer, scaler
    if strategy.startswith("fsdp"):
        from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

        options = {"offload_policy": CPUOffloadPolicy()} if "offload" in strategy else {}
        mesh = dist.DeviceMesh.from_group(dist.new_group(backend="cpu:gloo,cuda:nccl"), "cuda")
        for layer in (net[0], net[3], net):
            fully_shard(layer, mesh=mesh, **options)
        scaler.scale(torch.zeros((), device="cpu" if options else "cuda"))  # The scale goes beside the gradients.
        return net, make_optimizer(net.parameters()), scaler
    wrappers = {"ddp": nn.parallel.DistributedDataParallel, "dp": partial(nn.DataParallel, device_ids=two_gpus())}
    return wrappers.get(strategy, lambda net: net)(net), make_optimizer(net.parameters()), scaler


def waits_by_hand(strategy, precision, make_optimizer):
    stored, dtype = torch.bfloat16 if precision == "bf16-true" else torch.float32, DTYPES[precision]
    model, optimizer, scaler = wrapped_by_hand(strategy, network().to("cuda", stored), make_optimizer, dtype)
    counter = Counter()
    for step, batch in enumerate(loader(2, 2 * (LAST + 1), pin_memory=True)):
        counter.at(step)
        inputs, targets = (part.cuda(non_blocking=True).to(stored) for part in batch)
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            loss = mse_loss(model(inputs), targets)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        scaler.step(optimizer)
        scaler.update()
    return counter.places


class Logging(Net):
    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), prog_bar=True, on_epoch=True)
        self.log("largest", loss if batch_idx % 2 else 0.5, on_step=False, on_epoch=True, reduce_fx="max")
        return loss


def compare(strategy, devices, precision, optimizer):
    model = Logging(optimizer=OPTIMIZERS[optimizer])
    ours = waits_of(model, precision, strategy=strategy, devices=devices, gradient_clip_val=CLIP)
    by_hand = waits_by_hand(strategy, precision, OPTIMIZERS[optimizer])
    assert len(ours) <= len(by_hand), (precision, optimizer, ours, by_hand)
    return ours


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("strategy", ["single_device", "dp"])
def test_one_process(strategy, precision, optimizer):
    waits = compare(strategy, two_gpus() if strategy == "dp" else 1, precision, optimizer)
    # Only the scaler waits, to learn whether an optimizer that is not fused may step.
    assert len(waits) == (LAST - FIRST) * ((precision, optimizer) == ("16-mixed", "adam"))


@on_ranks(1, 2, accelerator="cuda", each=["ddp", "fsdp", "fsdp_cpu_offload", "ddp_zero1", "ddp_sharded"])
def test_ranks(world, strategy):
    if strategy == "ddp_sharded":
        pytest.importorskip("fairscale")
    for precision in DTYPES:
        for optimizer in ("adam", "fused adam"):
            compare(strategy, world, precision, optimizer)


def test_accumulation_a_bar_and_a_logger_add_no_wait():
    arguments = {"accumulate_grad_batches": 2, "logger": True, "enable_progress_bar": True, "gradient_clip_val": 1}
    assert waits_of(Logging(), "bf16-mixed", **arguments) == []


def test_manual_optimisation_with_fused_optimizers_that_take_turns():
    class Model(Adversaries):
        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()[batch_idx % 2]
            self.manual_backward(self.losses(batch)[batch_idx % 2]())
            optimizer.step()
            optimizer.zero_grad()

        def configure_optimizers(self):
            return [OPTIMIZERS["fused adam"](part.parameters()) for part in (self.maker, self.judge)]

    assert waits_of(Model(), "16-mixed") == []


@pytest.mark.parametrize("interval", [None, "step", "epoch"])
@pytest.mark.parametrize("overflows", [{0}, {2}, {0, 1, 2, 3, 4, 5}])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_an_overflow_skips_the_step_and_its_scheduler(optimizer, overflows, interval):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (torch.inf if batch_idx in overflows else 1)

        def configure_optimizers(self):
            built = super().configure_optimizers()
            schedule = {"scheduler": torch.optim.lr_scheduler.ConstantLR(built, 1), "interval": interval}
            return [built], [schedule] if interval else []

    run = trainer(accelerator="cuda", devices=1, precision=fp16(device="cuda"))
    run.fit(model := Model(optimizer=OPTIMIZERS[optimizer]), loader())
    finite = [batch for index, batch in enumerate(loader()) if index not in overflows]
    assert_same_weights(model.net, plain_loop(finite, optimizer=OPTIMIZERS[optimizer], device="cuda"), 5e-3)
    assert run.scaler.get_scale() == 1024 / 2 ** len(overflows)
    if interval:
        assert run.lr_scheduler_configs[0].scheduler.last_epoch == (len(finite) if interval == "step" else bool(finite))


@pytest.mark.parametrize("part", ["layer", "loss"])
def test_loss_scaling_with_a_part_of_the_model_on_the_host(part):
    class Model(Net):
        def on_fit_start(self):
            self.net[0].to("cpu" if part == "layer" else "cuda")

        def training_step(self, batch, batch_idx):
            hidden = self.net[0](batch[0].to(self.net[0].weight.device)).cuda()
            loss = mse_loss(self.net[1:](hidden), batch[1])
            return loss.cpu() if part == "loss" else loss

        def on_after_backward(self):
            if self.global_step == 0:
                self.net[0].weight.grad.fill_(torch.inf)

    trainer(accelerator="cuda", devices=1, precision=fp16(device="cuda")).fit(model := Model(optimizer=adam), loader())
    assert_same_weights(model.net, plain_loop(list(loader())[1:], optimizer=adam), 2e-3)
