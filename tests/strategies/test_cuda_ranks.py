"""Ranks on GPUs. On the simulated one, gloo stands in for NCCL."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchere as pl
from torchere.strategies import DDPStrategy, FSDPStrategy
from torchere.testing import check_plugin

from jobs import on_ranks
from mixed_fsdp import check_mixed_precision
from precisions import PRECISIONS, check_precision
from reference import Net, adam, assert_same_weights, fp16, loader, plain_loop, trainer, whole
from test_cuda import Keeping, assert_leaves_nothing

pytestmark = pytest.mark.cuda

STRATEGIES = ["ddp", "fsdp", "fsdp_cpu_offload", "ddp_zero1", "ddp_sharded"]
KIT_PRECISIONS = ["32-true", "16-mixed", "bf16-mixed"]
on_gpus = partial(on_ranks, 1, 2, accelerator="cuda")


def needs(strategy):
    if strategy == "ddp_sharded":
        pytest.importorskip("fairscale")
    return strategy


def on_each_gpu(strategy, **arguments):
    return trainer(accelerator="cuda", strategy=needs(strategy), devices=dist.get_world_size(), **arguments)


@on_gpus(each=[*STRATEGIES, "ddp_find_unused_parameters_true"])
def test_the_conformance_kit(world, strategy):
    for precision in KIT_PRECISIONS:
        check_plugin(needs(strategy), accelerator="cuda", devices=world, precision=precision)


@on_gpus(each=STRATEGIES)
def test_every_precision(world, strategy):
    for precision in PRECISIONS:
        check_precision(precision, False, world, "cuda", strategy=needs(strategy), devices=world)


@on_gpus(each=STRATEGIES)
def test_an_overflow_on_one_rank_skips_the_step_on_all(world, strategy):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (torch.inf if (batch_idx, self.global_rank) == (1, world - 1) else 1)

    first, _, *rest = loader(4 * world, 32)
    for optimizer in (adam, partial(torch.optim.Adam, lr=0.01, fused=True)):
        fitted = on_each_gpu(strategy, precision=fp16(device="cuda"))
        fitted.fit(model := Model(optimizer=optimizer), loader(4, 32))
        assert fitted.scaler.get_scale() == 512
        assert_same_weights(model.net, plain_loop([first, *rest], optimizer=adam), 3e-3)


@on_gpus(each=STRATEGIES)
def test_metrics_are_on_the_gpu_and_nothing_is_left_there(world, strategy):
    def fit():
        fitted = on_each_gpu(strategy, precision=16, enable_checkpointing=True, enable_progress_bar=True)
        fitted.fit(Keeping(), loader(), loader())
        return fitted

    assert_leaves_nothing(fit)


@on_gpus(each=STRATEGIES)
def test_an_optimizer_serves_a_second_fit(world, strategy):
    class Model(Net):
        kept = None

        def configure_optimizers(self):
            self.kept = self.kept or adam(self.parameters())
            return self.kept

    model = Model()
    for _ in range(2):
        on_each_gpu(strategy).fit(model, loader())
    assert_same_weights(model.net, plain_loop(loader(4 * world), 2, optimizer=adam), 1e-5)


@on_gpus(each=["fsdp", "fsdp_cpu_offload"])
def test_fsdp_gathers_in_half_precision(world, strategy):
    for precision in KIT_PRECISIONS[1:]:
        check_mixed_precision("cuda", strategy, precision, world)


@on_gpus()
def test_fsdp_ends_the_forward_pass_without_a_copy_of_the_model(world):
    class Model(Net):
        def __init__(self):
            super().__init__()
            block = partial(nn.Linear, 512, 512, bias=False)
            self.net = nn.Sequential(*(nn.Sequential(block(), nn.LayerNorm(512)) for _ in range(16)))

        def training_step(self, batch, batch_idx):
            before = torch.cuda.memory_allocated()
            loss = self.net(batch).square().mean()
            self.layers_held = (torch.cuda.memory_allocated() - before) / (512 * 512 * 2)
            return loss

    on_each_gpu("fsdp", precision="bf16-mixed").fit(model := Model(), torch.utils.data.DataLoader(torch.ones(4, 512)))
    assert model.layers_held < 4


@on_gpus(each=["full", "sharded"])
def test_an_fsdp_model_can_be_saved_called_and_run_again_from_the_host(world, state_dict_type):
    class Model(Keeping):
        def __init__(self):
            super().__init__()
            self.register_buffer("offset", torch.zeros(4))

        def centred(self, inputs):
            return self([inputs - self.offset])

    make = partial(FSDPStrategy, state_dict_type=state_dict_type)
    (fitted := on_each_gpu(make())).fit(model := Model(), loader())
    fitted.save_checkpoint("after.ckpt")
    plain, batch = Model.load_from_checkpoint("after.ckpt"), next(iter(loader()))
    assert_same_weights(model, plain)
    with torch.no_grad():
        torch.testing.assert_close(whole(model.centred(batch[0].to(model.device))), plain(batch))
    expected = trainer(devices=1).test(plain, loader(), verbose=False)
    assert on_each_gpu(make()).test(model, loader(), verbose=False) == [pytest.approx(expected[0])]
    on_each_gpu(make(), max_epochs=2).fit(model, loader(), ckpt_path="after.ckpt")
    assert_same_weights(model.net, plain_loop(loader(4 * world), 2, optimizer=adam), 1e-5)


@on_ranks(2, accelerator="cuda")
def test_ranks_draw_apart_on_their_devices_and_alike_afterwards(world):
    class Model(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.drawn = torch.rand((), device=self.device).item()

    pl.seed_everything(1, verbose=False)
    (fitted := on_each_gpu("ddp")).fit(model := Model(), loader())
    during, after = zip(
        *fitted.strategy.gather_objects((model.drawn, torch.rand((), device="cuda").item())), strict=True
    )
    assert (len(set(during)), len(set(after))) == (2, 1)


def on_one_card(**arguments):
    strategy = DDPStrategy(["cuda:0"] * dist.get_world_size(), process_group_backend="gloo")
    return {"strategy": strategy} | arguments


@on_ranks(2)
def test_two_ranks_share_a_card_over_gloo(world):
    for precision in KIT_PRECISIONS:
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
