"""Real models against a tuned hand-written loop, most on one GPU. A quick run uses the CPU and toy sizes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from benchmarks import tiny
from benchmarks.data_path import now
from benchmarks.measure import QUIET, Row, interleaved, listing

WARM_UP = 8


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            *convolution(inputs, width, 1), nn.ReLU(inplace=True),
            *convolution(width, width, 3, stride), nn.ReLU(inplace=True),
            *convolution(width, 4 * width, 1),
        )  # fmt: skip
        keeps_shape = stride == 1 and inputs == 4 * width
        self.shortcut = nn.Identity() if keeps_shape else convolution(inputs, 4 * width, 1, stride)

    def forward(self, inputs: Tensor) -> Tensor:
        return (self.path(inputs) + self.shortcut(inputs)).relu_()


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


def resnet_50(width: int) -> nn.Module:
    layers: list[nn.Module] = [convolution(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = width
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(channels, width << stage, 2 if stage and not block else 1))
            channels = 4 * width << stage
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
    return net.to(memory_format=torch.channels_last)


class Transformer(nn.Module):
    def __init__(self, width: int, depth: int, vocabulary: int, length: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Parameter(torch.zeros(length, width))
        nn.init.normal_(self.tokens.weight, std=0.02)
        block = partial(
            nn.TransformerEncoderLayer, width, 12, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self.blocks, self.norm = nn.ModuleList(block() for _ in range(depth)), nn.LayerNorm(width)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(length), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        hidden = self.tokens(ids) + self.places
        for block in self.blocks:
            hidden = block(hidden, self.mask, is_causal=True)
        return (self.norm(hidden) @ self.tokens.weight.T).flatten(0, 1)


def optimizer_for(net: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(net.parameters(), 1e-5, fused=True)


def by_hand(net: nn.Module, data: tiny.Batches, device: torch.device) -> float:
    """Pinned batches, each copied on a side stream during the step before; a fused optimizer; no logging."""
    optimizer, runtime = optimizer_for(net.to(device)), torch.get_device_module(device)
    side = runtime.Stream()

    def copy(batch: tuple[Tensor, Tensor]) -> list[Tensor]:
        with runtime.stream(side):
            return [tensor.to(device, non_blocking=True) for tensor in batch]

    upcoming, began = copy(data[0]), now(device)
    for index in range(len(data)):
        began = now(device) if index == WARM_UP else began
        runtime.current_stream().wait_stream(side)
        inputs, targets = upcoming
        for tensor in upcoming if device.type == "cuda" else ():
            tensor.record_stream(runtime.current_stream())
        upcoming = copy(data[(index + 1) % len(data)])
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            loss = cross_entropy(net(inputs), targets)
        loss.backward()
        optimizer.step()
    return (now(device) - began) / max(1, len(data) - WARM_UP)


def module_for(name: str, net: nn.Module) -> Any:
    class Model(tiny.package(name).LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = net

        def training_step(self, batch: Any, batch_idx: int) -> Tensor:
            self.log("loss", loss := cross_entropy(self.net(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self) -> Any:
            return optimizer_for(self)

        def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
            if batch_idx in (0, WARM_UP):
                self.seconds = -now(self.device)

        def on_train_epoch_end(self) -> None:
            self.seconds += now(self.device)

    return Model()


def with_trainer(name: str, model: Any, data: tiny.Batches, device: torch.device, **arguments: Any) -> float:
    options = {"accelerator": device.type, "devices": 1, "max_epochs": 1, "precision": "bf16-mixed"}
    tiny.package(name).Trainer(**options | QUIET | arguments).fit(model, DataLoader(data, batch_size=None))
    return float(model.seconds / max(1, len(data) - WARM_UP))


def rivals_on(net: nn.Module, batch: tuple[Tensor, Tensor], steps: int, quick: bool) -> dict[str, Callable[..., float]]:
    device = torch.device("cpu" if quick else "cuda")
    data = [batch] * 3 if quick else [(batch[0].pin_memory(), batch[1].pin_memory())] * (WARM_UP + steps)
    rivals = {
        name: partial(with_trainer, name, module_for(name, net), data, device) for name in ("torchere", "Lightning")
    }
    return {"by hand": partial(by_hand, net, data, device), **rivals}


def large_models(quick: bool) -> Iterator[Row]:
    torch.backends.cudnn.benchmark = True
    images = torch.randn((2, 3, 32, 32) if quick else (256, 3, 224, 224)).to(memory_format=torch.channels_last)
    sizes = (12, 1, 50, 8) if quick else (768, 12, 50304, 1024)
    ids = torch.randint(sizes[2], (16, sizes[3]))
    models = {
        "ResNet-50, batch 256": (partial(resnet_50, 2 if quick else 64), (images, torch.randint(1000, (len(images),)))),
        "GPT-2-sized transformer, 16 x 1,024 tokens": (partial(Transformer, *sizes), (ids, ids.flatten())),
    }
    for title, (build, batch) in models.items():
        seconds = interleaved(rivals_on(build(), batch, 20, quick), 0 if quick else 3)
        ratio = seconds["by hand"] / seconds["torchere"]
        yield Row(f"{title}, bf16: throughput / hand-written", ratio, listing(seconds), at_least=0.99)


def launch_bound(quick: bool) -> Iterator[Row]:
    blocks = (layer for _ in range(1 if quick else 12) for layer in (nn.Linear(128, 128), nn.LayerNorm(128), nn.GELU()))
    net, batch = nn.Sequential(*blocks), (torch.randn(64, 128), torch.randint(128, (64,)))
    rivals = rivals_on(net, batch, 300, quick)
    graphs = {"backend": "aot_eager"} if quick else {"mode": "reduce-overhead"}
    compiled = torch.compile(net, **graphs)
    at_best = rivals_on(compiled, batch, 300, quick)
    rivals |= {f"{name}, compiled model": at_best[name] for name in ("by hand", "Lightning")}
    rivals["torchere compiled"] = partial(rivals["torchere"], compile=graphs | {"mode": "update"})
    seconds = interleaved(rivals, 0 if quick else 5)
    ratio = seconds["Lightning"] / seconds["torchere compiled"]
    yield Row('A small model with compile="update": speed-up over eager Lightning', ratio, listing(seconds, "µs"), 5)


def real_model(quick: bool) -> Iterator[Row]:
    """On the CPU, in float32. A step takes so long that the framework hardly matters."""
    net, device = resnet_50(2 if quick else 64), torch.device("cpu")
    images = torch.randn((2, 3, 32, 32) if quick else (4, 3, 224, 224)).to(memory_format=torch.channels_last)
    data = [(images, torch.randint(1000, (len(images),)))] * (1 if quick else 4)

    def loop() -> float:
        optimizer, began = optimizer_for(net), now(device)
        for inputs, targets in data:
            optimizer.zero_grad()
            cross_entropy(net(inputs), targets).backward()
            optimizer.step()
        return (now(device) - began) / len(data)

    def fit(name: str) -> float:
        return with_trainer(name, module_for(name, net), data, device, precision="32-true") / len(data)

    seconds = interleaved(
        {"by hand": loop} | {name: partial(fit, name) for name in ("torchere", "Lightning")}, 0 if quick else 7
    )
    ratio = seconds["by hand"] / seconds["torchere"]
    yield Row("ResNet-50, batch 4, on the CPU: throughput / hand-written", ratio, listing(seconds))
