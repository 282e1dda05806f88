"""MNIST's handwritten digits. They need Pillow, and not torchvision."""

import gzip
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, random_split

from torchere.datamodule import DataModule
from torchere.demos.downloads import download_if_missing
from torchere.plugins.io.base import Location

_MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist"


class MNIST(Dataset[tuple[Any, Any]]):
    """Pairs of a PIL image and its digit. The files are in ``root/MNIST/raw``, where torchvision keeps them too."""

    def __init__(
        self,
        root: Location,
        train: bool = True,
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[int], Any] | None = None,
        download: bool = False,
    ) -> None:
        self.root, self.train, self.transform, self.target_transform = root, train, transform, target_transform
        stem = Path(root, "MNIST", "raw", "train" if train else "t10k").expanduser()
        self.data = _read(Path(f"{stem}-images-idx3-ubyte"), download, header=16).view(-1, 28, 28)
        self.targets = _read(Path(f"{stem}-labels-idx1-ubyte"), download, header=8).long()

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        from PIL import Image

        image, digit = Image.fromarray(self.data[index].numpy()), int(self.targets[index])
        return (
            self.transform(image) if self.transform else image,
            self.target_transform(digit) if self.target_transform else digit,
        )


def _read(path: Path, download: bool, header: int) -> Tensor:
    """The bytes after the header, from the file or from its packed form."""
    packed = path.with_suffix(".gz")
    if download and not path.exists():
        download_if_missing(f"{_MIRROR}/{packed.name}", packed)
    if not path.exists() and not packed.exists():
        raise FileNotFoundError(f"Neither {path} nor {packed.name} is there. Pass download=True.")
    content = path.read_bytes() if path.exists() else gzip.decompress(packed.read_bytes())
    return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header)


def _to_tensor(image: Any, normalize: bool) -> Tensor:
    pixels = torch.from_numpy(numpy.array(image))[None] / 255
    return (pixels - 0.5) / 0.5 if normalize else pixels


class MNISTDataModule(DataModule):
    """``seed`` chooses the ``val_split`` images to validate on. Pixels go from 0 to 1, or if normalized from -1."""

    name = "mnist"
    num_classes = 10

    def __init__(
        self,
        data_dir: str = "./data",
        val_split: int = 5000,
        num_workers: int = 16,
        normalize: bool = False,
        seed: int = 42,
        batch_size: int = 32,
    ) -> None:
        super().__init__()
        self.data_dir, self.val_split, self.normalize, self.seed = data_dir, val_split, normalize, seed
        self.num_workers, self.batch_size = num_workers, batch_size

    @property
    def default_transforms(self) -> Callable[[Any], Any]:
        return partial(_to_tensor, normalize=self.normalize)

    def prepare_data(self) -> None:
        for train in (True, False):
            MNIST(self.data_dir, train, download=True)

    def setup(self, stage: str) -> None:
        digits = MNIST(self.data_dir, transform=self.default_transforms)
        sizes = [len(digits) - self.val_split, self.val_split]
        self.dataset_train, self.dataset_val = random_split(digits, sizes, torch.Generator().manual_seed(self.seed))

    def _loader(self, digits: Dataset[Any], shuffle: bool = False) -> DataLoader[Any]:
        return DataLoader(digits, self.batch_size, shuffle, num_workers=self.num_workers, drop_last=True)

    def train_dataloader(self) -> Any:
        return self._loader(self.dataset_train, shuffle=True)

    def val_dataloader(self) -> Any:
        return self._loader(self.dataset_val)

    def test_dataloader(self) -> Any:
        return self._loader(MNIST(self.data_dir, train=False, transform=self.default_transforms))
