"""Set-ups and small models that the tests of large models share."""

import random
import warnings
from functools import partial
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

import torchere as pl
from torchere.callbacks import ModelCheckpoint
from torchere.plugins.io.shares import gathered
from torchere.strategies import FSDPStrategy, HSDPStrategy, ModelParallelStrategy

from reference import Net, Thorough, adam, assert_same_weights, loader, plain_loop, trainer

STRATEGIES = {
    "hsdp": partial(HSDPStrategy, 2),
    "2x2": partial(ModelParallelStrategy, 2, 2),
    "tensor": partial(ModelParallelStrategy, 1, "auto"),
    "fsdp_sharded_files": partial(FSDPStrategy, state_dict_type="sharded"),
}


def needs(*libraries):
    for library in libraries:
        if not find_spec(library):
            pytest.skip(f"needs {library}: make test-large-models")


def on_all(strategy, **arguments):
    """A Trainer on all ranks of the job. ``strategy`` may be a key of ``STRATEGIES``."""
    if isinstance(strategy, str) and strategy.startswith("deepspeed"):
        needs("deepspeed")
    warnings.filterwarnings("ignore", module="deepspeed")
    chosen = STRATEGIES[strategy]() if strategy in STRATEGIES else strategy
    return trainer(strategy=chosen, devices=dist.get_world_size(), **arguments)


def alone(**arguments):
    return trainer(devices=1, **arguments)


def whole_weights(module):
    """By name, on the host. All ranks call this."""
    return {name: gathered(parameter).to("cpu", copy=True) for name, parameter in module.named_parameters()}


def assert_weights(module, expected, tolerance=1e-5):
    found, expected = whole_weights(module), expected if isinstance(expected, dict) else whole_weights(expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


class Splitting:
    """Splits ``self.net`` of tests/reference.py where there is a mesh."""

    def configure_model(self):
        if self.device_mesh is not None:
            plan = {"0": ColwiseParallel(), "3": RowwiseParallel()}
            parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)


class SplitNet(Splitting, Net): ...


class SplitThorough(Splitting, Thorough): ...


def check_one_answer(strategy, trials=3, **arguments):
    """Uneven batches, accumulation and clipping, against a hand-written loop."""
    choose = random.Random(dist.get_world_size()).randint
    for trial in range(trials):
        samples, size, accumulate = choose(1, 40), choose(1, 4), 1 + trial % 3
        run = on_all(strategy, accumulate_grad_batches=accumulate, gradient_clip_val=0.5, max_epochs=2, **arguments)
        torch.manual_seed(trial)
        whole_batches = loader(size * accumulate * run.strategy.data_parallel_size, samples, shuffle=True)
        expected = plain_loop(whole_batches, 2, optimizer=adam, clip=0.5)
        torch.manual_seed(trial)
        run.fit(model := SplitNet(optimizer=adam), loader(size, samples, shuffle=True))
        assert_weights(model.net, expected)


def check_exact_resume(strategy, **arguments):
    def fit(ckpt_path=None, **more):
        pl.seed_everything(3 if ckpt_path else 0, verbose=False)
        run = on_all(strategy, max_epochs=2, **arguments | more)
        run.fit(model := SplitThorough(), loader(2, 21, shuffle=True), ckpt_path=ckpt_path)
        return whole_weights(model)

    saver = ModelCheckpoint("resume", "{step}", save_top_k=-1, every_n_train_steps=2)
    unbroken = fit(callbacks=saver, enable_checkpointing=True)
    for step in (2, 4):
        again = ModelCheckpoint("unused", save_top_k=0, every_n_train_steps=2)
        resumed = fit(f"{saver.dirpath}/step={step}.ckpt", callbacks=again, enable_checkpointing=True)
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def check_checkpoints_travel(strategies):
    """Each strategy goes on for an epoch from the checkpoint of the one before, and a single process ends."""
    expected, path = plain_loop(loader(12), len(strategies) + 1, optimizer=adam), None
    for epoch, strategy in enumerate(strategies, 1):
        run = on_all(strategy, max_epochs=epoch)
        run.fit(SplitNet(optimizer=adam), loader(12 // run.strategy.data_parallel_size), ckpt_path=path)
        run.save_checkpoint(path := f"{epoch}.ckpt")
    alone(max_epochs=len(strategies) + 1).fit(model := Net(optimizer=adam), loader(12), ckpt_path=path)
    assert_same_weights(model.net, expected, 1e-5)


class Block(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(4, 8), nn.Linear(8, 4), nn.LayerNorm(4)

    def forward(self, inputs):
        Block.calls += 1
        return inputs + self.down(self.up(self.norm(inputs)).tanh())


class Blocks(Net):
    """Two blocks between an input and an output that share a weight."""

    def __init__(self, optimizer=adam):
        super().__init__(optimizer=optimizer)
        self.net = nn.Sequential(nn.Linear(4, 4), Block(), Block(), nn.Linear(4, 4), nn.Linear(4, 2))
        self.net[3].weight = self.net[0].weight

    def configure_model(self):
        for block in self.net[1:3] if self.device_mesh is not None else ():
            parallelize_module(
                block, self.device_mesh["tensor_parallel"], {"up": ColwiseParallel(), "down": RowwiseParallel()}
            )


def seeded(make, seed=0):
    torch.manual_seed(seed)
    return make()


# Hugging Face


def tiny_model(kind="llama", **changes):
    import transformers

    common = {"vocab_size": 32, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0, "initializer_range": 0.3}
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    if kind == "gpt2":
        sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    else:
        sizes |= {"num_key_value_heads": 2, "head_dim": 4}
    config = transformers.AutoConfig.for_model(kind, **common | sizes | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def with_lora(model, **options):
    needs("peft")
    from peft import LoraConfig, get_peft_model

    is_gpt2 = model.config.model_type == "gpt2"
    targets = ["c_attn", "c_proj"] if is_gpt2 else ["q_proj", "v_proj", "o_proj", "down_proj"]
    config = LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=targets, fan_in_fan_out=is_gpt2, **options)
    return get_peft_model(model, config)


class LanguageModel(pl.Module):
    def __init__(self, kind="llama", lora=False, seed=0, **changes):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        model = tiny_model(kind, **changes)
        self.model = with_lora(model) if lora else model
        self.generated = []

    def training_step(self, batch, batch_idx):
        return self.model(input_ids=batch, labels=batch).loss

    def continuation(self, prompts):
        tokens = self.model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=6,
            do_sample=False,
            eos_token_id=list(range(1, 8)),
        )
        return [[token for token in row if token] for row in tokens.tolist()]

    def validation_step(self, batch, batch_idx):
        self.generated += self.continuation(batch)

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.05, momentum=0.5)


def texts(count, batch_size):
    return DataLoader(torch.randint(2, 32, (count, 6), generator=torch.Generator().manual_seed(0)), batch_size)
