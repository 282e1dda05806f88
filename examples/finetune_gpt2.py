"""Fine-tune distilgpt2 with LoRA on paragraphs of text, and export a folder that from_pretrained opens.

python examples/finetune_gpt2.py --text book.txt --strategy fsdp --devices 2

Without --text it learns from the Python language reference that comes with Python. It needs transformers and peft.
Run it again, and it resumes from its last checkpoint, which holds the adapters and not the frozen weights.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.utils.data import DataLoader, random_split
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import torchere as pl
from torchere.utilities import load_weights

MODEL = "distilbert/distilgpt2"


class Paragraphs(pl.DataModule):
    def __init__(self, text: str, batch_size: int = 4, max_tokens: int = 64) -> None:
        super().__init__()
        paragraphs = dict.fromkeys(" ".join(paragraph.split()) for paragraph in text.split("\n\n"))
        self.paragraphs = [paragraph for paragraph in paragraphs if paragraph.count(" ") >= 8]
        self.batch_size, self.max_tokens = batch_size, max_tokens

    def prepare_data(self) -> None:
        AutoTokenizer.from_pretrained(MODEL)

    def setup(self, stage: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.train, self.held_out = random_split(self.paragraphs, [0.95, 0.05], torch.Generator().manual_seed(0))

    def collate(self, paragraphs: list[str]) -> Any:
        batch = self.tokenizer(
            paragraphs, padding=True, truncation=True, max_length=self.max_tokens, return_tensors="pt"
        )
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        batch["tokens"] = int(batch["attention_mask"][:, 1:].sum())  # Counted here, so no step waits for the GPU.
        return batch

    def train_dataloader(self) -> Any:
        return DataLoader(self.train, self.batch_size, shuffle=True, collate_fn=self.collate)

    def val_dataloader(self) -> Any:
        return DataLoader(self.held_out, self.batch_size, collate_fn=self.collate)


class LanguageModel(pl.Module):
    exclude_frozen_parameters = True

    def __init__(self, rate: float = 2e-3, rank: int = 8) -> None:
        super().__init__()
        self.save_hyperparameters()
        base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL))
        load_weights(base, hf_hub_download(MODEL, "model.safetensors"))  # Under sharding, each rank reads its share.
        lora = LoraConfig(
            task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules=["c_attn", "c_proj"], fan_in_fan_out=True
        )
        self.gpt = get_peft_model(base, lora)
        self.sample = ""

    def forward(self, batch: Any) -> Tensor:
        return self.gpt(batch["input_ids"], attention_mask=batch["attention_mask"], labels=batch["labels"]).loss

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        return {"loss": self(batch), "loss_weight": batch["tokens"]}  # Paragraphs differ in length.

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.log("val_loss", self(batch), batch_size=batch["tokens"], prog_bar=True)
        if batch_idx < self.trainer.world_size:  # The first batch of every rank: all must generate together.
            prompts = {name: batch[name][:1, :6] for name in ("input_ids", "attention_mask")}
            tokenizer = self.trainer.datamodule.tokenizer
            (tokens,) = self.gpt.generate(**prompts, max_new_tokens=12, pad_token_id=tokenizer.pad_token_id)
            self.sample = tokenizer.decode(tokens)

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], self.hparams.rate)


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune distilgpt2.")
    parser.add_argument("--text", type=Path, help="a UTF-8 file with blank lines between its paragraphs")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--val-batches", type=int)
    parser.add_argument("--strategy", default="auto")
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--out", type=Path, default=Path("finetuned"), help="the folder to export to")
    arguments = parser.parse_args()

    pl.seed_everything(0)
    data = Paragraphs(arguments.text.read_text("utf-8-sig") if arguments.text else "\n\n".join(topics.values()))
    trainer = pl.Trainer(
        strategy=arguments.strategy,
        devices=arguments.devices,
        max_steps=arguments.steps,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        limit_val_batches=arguments.val_batches,
        num_sanity_val_steps=0,
    )
    with trainer.init_module(empty_init=True):
        model = LanguageModel()
    (before,) = trainer.validate(model, data, verbose=False)
    trainer.fit(model, data, ckpt_path="last")
    (after,) = trainer.validate(model, data, verbose=False)
    trainer.save_pretrained(arguments.out, merge_adapters=True)
    if trainer.is_global_zero:
        data.tokenizer.save_pretrained(arguments.out)
    model.print(f"Sample: {model.sample!r}")
    model.print(
        f"Held-out perplexity: {math.exp(before['val_loss']):.1f} before, {math.exp(after['val_loss']):.1f} after"
    )


if __name__ == "__main__":
    main()
