"""Fine-tune distilgpt2 on paragraphs of text. They differ in length, so the loss is weighed by its tokens.

python examples/finetune_gpt2.py --text book.txt

Without --text it learns from the Python language reference that comes with Python. It needs transformers.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, random_split
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchere as pl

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
    def __init__(self, rate: float = 1e-4) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.gpt = AutoModelForCausalLM.from_pretrained(MODEL).train()

    def forward(self, batch: Any) -> Tensor:
        return self.gpt(batch["input_ids"], attention_mask=batch["attention_mask"], labels=batch["labels"]).loss

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        return {"loss": self(batch), "loss_weight": batch["tokens"]}

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.log("val_loss", self(batch), batch_size=batch["tokens"], prog_bar=True)

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), self.hparams.rate)


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune distilgpt2.")
    parser.add_argument("--text", type=Path, help="a UTF-8 file with blank lines between its paragraphs")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--val-batches", type=int)
    arguments = parser.parse_args()

    pl.seed_everything(0)
    data = Paragraphs(arguments.text.read_text("utf-8-sig") if arguments.text else "\n\n".join(topics.values()))
    trainer = pl.Trainer(
        max_steps=arguments.steps,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        limit_val_batches=arguments.val_batches,
        num_sanity_val_steps=0,
    )
    (before,) = trainer.validate(model := LanguageModel(), data, verbose=False)
    trainer.fit(model, data)
    (after,) = trainer.validate(model, data, verbose=False)
    model.print(
        f"Held-out perplexity: {math.exp(before['val_loss']):.1f} before, {math.exp(after['val_loss']):.1f} after"
    )


if __name__ == "__main__":
    main()
