"""A GAN that draws digits, with two optimizers and manual optimisation.

python examples/gan.py --precision bf16 --devices 2
"""

import argparse
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

import torchere as pl

NOISE = 16


def perceptron(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 128), nn.LeakyReLU(0.2), nn.Linear(128, 128), nn.LeakyReLU(0.2), nn.Linear(128, outputs)
    )


class GAN(pl.Module):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(perceptron(NOISE, 64), nn.Sigmoid())
        self.critic = perceptron(64, 1)

    def forward(self, count: int) -> Tensor:
        return self.generator(torch.randn(count, NOISE, device=self.device))

    def training_step(self, real: Tensor, batch_idx: int) -> None:
        of_generator, of_critic = self.optimizers()
        fake = self(len(real))
        with self.toggled_optimizer(of_critic):
            self.update(of_critic, "critic", softplus(self.critic(fake.detach())) + softplus(-self.critic(real)))
        with self.toggled_optimizer(of_generator):
            self.update(of_generator, "generator", softplus(-self.critic(fake)))

    def update(self, optimizer: Any, name: str, losses: Tensor) -> None:
        optimizer.zero_grad()
        self.manual_backward(losses.mean())
        optimizer.step()
        self.log(name, losses.mean(), prog_bar=True)

    def configure_optimizers(self) -> Any:
        return [torch.optim.Adam(part.parameters(), 1e-3, (0.5, 0.999)) for part in (self.generator, self.critic)]


def drawing(images: Tensor) -> str:
    shades = (images.float().view(-1, 8, 8).transpose(0, 1) * 4.99).long().tolist()
    return "\n".join("  ".join("".join(2 * " .:*#"[shade] for shade in row) for row in line) for line in shades)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a GAN on handwritten digits.")
    parser.add_argument("--precision", default="32")
    parser.add_argument("--devices", default="1")
    parser.add_argument("--epochs", type=int, default=150)
    arguments = parser.parse_args()

    pl.seed_everything(0)
    images = torch.tensor(load_digits().data / 16, dtype=torch.float32)
    trainer = pl.Trainer(
        # Each backward pass reaches only one of the two networks.
        strategy="auto" if arguments.devices == "1" else "ddp_find_unused_parameters_true",
        precision=arguments.precision,
        devices=arguments.devices,
        max_epochs=arguments.epochs,
    )
    trainer.fit(model := GAN(), DataLoader(images, batch_size=64, shuffle=True))
    with torch.no_grad():
        fakes = model.float()(500)
    model.print(drawing(fakes[:4]))
    model.print(f"Mean distance to the nearest real digit: {torch.cdist(fakes, images).amin(1).mean():.2f}")


if __name__ == "__main__":
    main()
