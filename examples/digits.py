"""A small convolutional network on the 1,797 handwritten digits that scikit-learn ships.

    python examples/digits.py --strategy dp --precision 16 --devices 2

The images are the UCI "Optical Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset, random_split

import torchere as pl

Batch = tuple[Tensor, Tensor]


class DigitClassifier(pl.Module):
    def __init__(self, learning_rate: float = 0.1) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Conv2d(1, 16, 3),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 2 * 2, 10),
        )

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, labels = batch
        return cross_entropy(self.net(images), labels)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        images, labels = batch
        self.log("accuracy", (self.net(images).argmax(dim=1) == labels).float().mean())

    def configure_optimizers(self) -> dict[str, object]:
        rate, steps = self.hparams.learning_rate, int(self.trainer.estimated_stepping_batches)
        optimizer = torch.optim.SGD(self.parameters(), lr=rate, momentum=0.9)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=rate, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a digit classifier and print its held-out accuracy.")
    parser.add_argument("--accelerator", default="auto")
    parser.add_argument("--strategy", default="auto", help=", ".join(pl.StrategyRegistry.available_strategies()))
    parser.add_argument("--precision", default="32", help=", ".join(pl.StrategyRegistry.available_precisions()))
    parser.add_argument("--devices", default="auto", help='a count, or indices such as "0,1"')
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--resume", action="store_true", help="go on from the latest checkpoint, if there is one")
    args = parser.parse_args()

    pl.seed_everything(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 8 - 1  # From 0..16 to -1..1.
    train, held_out = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.8, 0.2])

    try:
        trainer = pl.Trainer(
            accelerator=args.accelerator,
            strategy=args.strategy,
            precision=args.precision,
            devices=args.devices,
            max_epochs=args.epochs,
            gradient_clip_val=1.0,
        )
    except pl.ConfigurationError as error:
        parser.error(str(error))
    model = DigitClassifier()
    trainer.fit(model, DataLoader(train, batch_size=32, shuffle=True), ckpt_path="last" if args.resume else None)
    (results,) = trainer.test(model, DataLoader(held_out, batch_size=128), verbose=False)
    if trainer.is_global_zero:
        print(f"Held-out accuracy: {results['accuracy']:.1%} on {len(held_out)} images")


if __name__ == "__main__":
    main()
