"""The least that a run needs: random data, and models of one layer."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from torchere.datamodule import DataModule
from torchere.module import Module

_FEATURES, _SAMPLES = 32, 64
_SPLITS_OF_STAGE = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


class _RandomRows(Dataset[Any]):
    def __init__(self, size: int, length: int) -> None:
        self.data, self.len = torch.randn(length, size), length

    def __len__(self) -> int:
        return self.len


class RandomDataset(_RandomRows):
    """``length`` vectors of ``size`` normal values, drawn once."""

    def __getitem__(self, index: int) -> Tensor:
        return self.data[index]


class RandomDictDataset(_RandomRows):
    """A random vector under ``"a"``, and the same plus 2 under ``"b"``."""

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {"a": self.data[index], "b": self.data[index] + 2}


class RandomIterableDataset(IterableDataset[Tensor]):
    """``count`` vectors of ``size`` normal values, drawn anew on each pass. It has no length."""

    def __init__(self, size: int, count: int) -> None:
        self.size, self.count = size, count

    def __iter__(self) -> Iterator[Tensor]:
        return (torch.randn(self.size) for _ in range(self.count))


class RandomIterableDatasetWithLen(RandomIterableDataset):
    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Tensor]:
        return (torch.randn(self.size) for _ in range(len(self)))


class BoringModel(Module):
    """A linear layer that learns to give ones. It has every step, and brings its own data."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(_FEATURES, 2)

    def forward(self, x: Tensor) -> Any:
        return self.layer(x)

    def loss(self, preds: Tensor, labels: Tensor | None = None) -> Tensor:
        return functional.mse_loss(preds, torch.ones_like(preds) if labels is None else labels)

    def step(self, batch: Any) -> Tensor:
        return self.loss(self(batch))

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        return {"loss": self.step(batch)}

    def validation_step(self, batch: Any, batch_idx: int) -> Any:
        return {"x": self.step(batch)}

    def test_step(self, batch: Any, batch_idx: int) -> Any:
        return {"y": self.step(batch)}

    def configure_optimizers(self) -> Any:
        sgd = torch.optim.SGD(self.parameters(), lr=0.1)
        return [sgd], [torch.optim.lr_scheduler.StepLR(sgd, step_size=1)]

    def train_dataloader(self) -> Any:
        return _random_loader()

    def val_dataloader(self) -> Any:
        return _random_loader()

    def test_dataloader(self) -> Any:
        return _random_loader()

    def predict_dataloader(self) -> Any:
        return _random_loader()


def _random_loader() -> DataLoader[Tensor]:
    return DataLoader(RandomDataset(_FEATURES, _SAMPLES))


class ManualOptimBoringModel(BoringModel):
    """Steps its optimizer itself, and never its scheduler."""

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        loss, optimizer = self.step(batch), self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        return loss


class _SplitsDataModule(DataModule):
    """``setup`` makes the data of the splits that its stage needs, each as an attribute."""

    _ATTRIBUTE = "random_{}"

    def _make(self, split: str) -> Any:
        raise NotImplementedError

    def _loader(self, split: str) -> Any:
        data = getattr(self, self._ATTRIBUTE.format(split))
        return [DataLoader(each) for each in data] if isinstance(data, list) else DataLoader(data)

    def setup(self, stage: str) -> None:
        for split in _SPLITS_OF_STAGE.get(stage, ()):
            setattr(self, self._ATTRIBUTE.format(split), self._make(split))

    def train_dataloader(self) -> Any:
        return self._loader("train")

    def val_dataloader(self) -> Any:
        return self._loader("val")

    def test_dataloader(self) -> Any:
        return self._loader("test")

    def predict_dataloader(self) -> Any:
        return self._loader("predict")


class BoringDataModule(_SplitsDataModule):
    """``random_train``, ``random_val``, ``random_test`` and ``random_predict`` are the quarters of ``random_full``."""

    def __init__(self) -> None:
        super().__init__()
        self.random_full = RandomDataset(_FEATURES, 4 * _SAMPLES)

    def _make(self, split: str) -> Any:
        first = _SAMPLES * ("train", "val", "test", "predict").index(split)
        return Subset(self.random_full, range(first, first + _SAMPLES))


class BoringDataModuleNoLen(_SplitsDataModule):
    """Its loaders have no length."""

    def _make(self, split: str) -> Any:
        return RandomIterableDataset(_FEATURES, {"train": 512, "val": 128, "test": 256, "predict": 64}[split])


class IterableBoringDataModule(_SplitsDataModule):
    """Each split has two loaders of vectors of 4: one with a length, and one without."""

    _ATTRIBUTE = "{}_datasets"

    def _make(self, split: str) -> Any:
        samples = {"train": 16, "val": 32, "test": 64, "predict": 128}[split]
        return [RandomDataset(4, samples), RandomIterableDataset(4, samples)]


class DemoModel(Module):
    """A model with arguments, to try on a command line."""

    def __init__(self, out_dim: int = 10, learning_rate: float = 0.02) -> None:
        super().__init__()
        self.l1, self.learning_rate = nn.Linear(_FEATURES, out_dim), learning_rate

    def forward(self, x: Tensor) -> Any:
        return self.l1(x.reshape(len(x), -1)).relu()

    def training_step(self, batch: Any, batch_nb: int) -> Any:
        return self(batch).sum()

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), self.learning_rate)


class Net(nn.Module):
    """A convolutional classifier of MNIST's digits. It returns log-probabilities."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 32, kernel_size=3), nn.Conv2d(32, 64, kernel_size=3)
        self.dropout1, self.dropout2 = nn.Dropout(0.25), nn.Dropout(0.5)
        self.fc1, self.fc2 = nn.Linear(64 * 12 * 12, 128), nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Any:
        maps = functional.max_pool2d(self.conv2(self.conv1(x).relu()).relu(), 2)
        features = self.fc1(self.dropout1(maps).flatten(1)).relu()
        return self.fc2(self.dropout2(features)).log_softmax(1)
