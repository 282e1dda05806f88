"""The demo classes give Lightning's numbers under one seed. Their data files are made here, and never downloaded."""

import gzip
import struct
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch import nn

from torchere.demos import LightningLSTM, LightningTransformer, SequenceSampler, WikiText2, boring_classes, downloads
from torchere.demos.mnist_datamodule import MNIST, MNISTDataModule

from reference import QUIET, assert_same_weights, trainer

STAGES = {"train": "fit", "val": "validate", "test": "test", "predict": "predict"}


@pytest.fixture
def both(monkeypatch):
    """Calls a function with our module and with Lightning's, each time from the same seed."""
    pytest.importorskip("lightning")
    monkeypatch.setattr(nn.MultiheadAttention, "reset_parameters", None, raising=False)  # Or their import adds it.

    def call(name, function):
        for package in ("torchere", "lightning.pytorch"):
            module = import_module(f"{package}.demos.{name}")
            torch.manual_seed(3)
            yield function(module)

    return call


@pytest.fixture
def text():
    Path("data").mkdir()
    lines = (" ".join(f"wört{line * word % 11}" for word in range(line % 9)) for line in range(400))
    Path("data/wikitext-2.txt").write_text("\n".join(lines), "utf-8")


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["Dataset", "DictDataset", "IterableDataset", "IterableDatasetWithLen"])
def test_datasets(both, name):
    def read(module):
        data = getattr(module, f"Random{name}")(3, 5)
        return list(data), len(data) if hasattr(data, "__len__") else -1

    assert_equal(*both("boring_classes", read))


@pytest.mark.parametrize("name", ["BoringDataModule", "BoringDataModuleNoLen", "IterableBoringDataModule"])
def test_datamodules(both, name):
    def read(module):
        data, seen = getattr(module, name)(), []
        for split, stage in STAGES.items():
            data.setup(stage)
            loaders = getattr(data, f"{split}_dataloader")()
            seen += [torch.cat(list(each)) for each in (loaders if isinstance(loaders, list) else [loaders])]
        return seen

    assert_equal(*both("boring_classes", read))


@pytest.mark.lightning_trainer
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["BoringModel", "ManualOptimBoringModel", "DemoModel"])
def test_models_train_to_the_same_weights(both, name):
    def fit(module):
        model, package = getattr(module, name)(), import_module(module.__name__.partition(".demos")[0])
        data = module.BoringDataModule() if name == "DemoModel" else None
        package.Trainer(accelerator="cpu", max_epochs=2, limit_train_batches=5, **QUIET).fit(model, datamodule=data)
        return model

    assert_same_weights(*both("boring_classes", fit))


@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("boring_classes", lambda module: (net := module.Net(), net(torch.rand(2, 1, 28, 28)))),
        ("transformer", lambda module: (net := module.Transformer(9, 8, 2, 6), net(*torch.randint(9, (2, 3, 5))))),
        ("lstm", lambda m: (net := m.SimpleLSTM(9, 4, 6, 2), net(torch.randint(9, (3, 5)), net.init_hidden(3)))),
    ],
)
def test_networks(both, name, run):
    (ours, our_output), (theirs, their_output) = both(name, run)
    assert_equal(ours.state_dict(), theirs.state_dict())
    assert_equal(our_output, their_output)


def test_text_and_its_batches(both, text):
    ours, theirs = both("transformer", lambda module: module.WikiText2(block_size=7, download=False))
    assert ours.dictionary.idx2word == theirs.dictionary.idx2word and len(ours) == len(theirs) > 0
    assert_equal(list(ours), [theirs[index] for index in range(len(theirs))])
    assert_equal(*both("lstm", lambda module: list(module.SequenceSampler(range(23), 4))))
    assert list(SequenceSampler(range(3), 4)) == []


@pytest.mark.parametrize("cls", [LightningTransformer, LightningLSTM])
def test_language_models_train_on_a_file_that_is_there(both, text, cls):
    def by_hand(module):
        model = getattr(module, cls.__name__)(12)
        if cls is LightningLSTM:
            model.model, model.log = module.SimpleLSTM(12, 4, 4, 2), lambda *args, **kwargs: None
        if isinstance(model, cls):
            trainer(max_steps=2).fit(model)
            return model
        optimizer = model.configure_optimizers()
        for index, batch in zip(range(2), model.train_dataloader(), strict=False):
            optimizer.zero_grad()
            model.training_step(batch, index).backward()
            optimizer.step()
        return model

    assert_same_weights(*both(cls.__module__.rpartition(".")[2], by_hand))


def test_mnist_reads_files_that_are_there():
    pytest.importorskip("PIL")
    images, folder = torch.randint(256, (10, 28, 28), dtype=torch.uint8), Path("data/MNIST/raw")
    with pytest.raises(FileNotFoundError, match="download=True"):
        MNIST("data")
    folder.mkdir(parents=True)
    files = {
        "images-idx3-ubyte": struct.pack(">4I", 2051, 10, 28, 28) + images.numpy().tobytes(),
        "labels-idx1-ubyte": struct.pack(">2I", 2049, 10) + bytes(range(10)),
    }
    for name, content in files.items():
        (folder / f"train-{name}").write_bytes(content)
        (folder / f"t10k-{name}.gz").write_bytes(gzip.compress(content))
    data = MNISTDataModule(val_split=4, num_workers=0, normalize=True, batch_size=2)
    data.prepare_data(), data.setup("fit")
    train, val, test = (list(getattr(data, f"{split}_dataloader")()) for split in ("train", "val", "test"))
    assert (len(train), len(val), len(test)) == (3, 2, 5)
    assert sorted(int(digit) for _, digits in train + val for digit in digits) == list(range(10))
    for pixels, digits in train + test:
        torch.testing.assert_close(pixels, images[digits, None] / 127.5 - 1)
    assert boring_classes.Net()(test[0][0]).shape == (2, 10)


def test_a_download_gives_a_whole_file_or_none(tmp_path):
    """A local file stands in for the server."""
    source, target = tmp_path / "source.txt", Path("data/wikitext-2.txt")
    with pytest.raises(OSError) as raised:
        downloads.download_if_missing(source.as_uri(), target)
    assert str(target) in raised.value.__notes__[0] and not list(target.parent.iterdir())
    source.write_text("a b a")
    downloads.download_if_missing(source.as_uri(), target)
    assert WikiText2("data", download=False).data.tolist() == [0, 1, 0, 2]
