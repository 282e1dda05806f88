"""A small Transformer language model, and the text that it trains on."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from torchere.demos.downloads import download_if_missing
from torchere.module import Module
from torchere.plugins.io.base import Location

WIKITEXT_VOCABULARY = 33278
_WIKITEXT_URL = "https://raw.githubusercontent.com/pytorch/examples/main/word_language_model/data/wikitext-2/train.txt"


class PositionalEncoding(nn.Module):
    """Adds the sinusoidal encoding of the sequence's length, and applies dropout.

    As in Lightning's demo, whose numbers this gives, every position gets that same vector. Do not build on it.
    """

    def __init__(self, dim: int, dropout: float = 0.1, max_len: int = 5000) -> None:
        super().__init__()
        self.dim, self.max_len, self.dropout = dim, max_len, nn.Dropout(dropout)
        self.pe: Tensor | None = None
        """Made on first use, and not a buffer, so that the module can be built on the meta device."""

    def forward(self, x: Tensor) -> Any:
        if self.pe is None or self.pe.device != x.device:
            steps = torch.arange(0, self.dim, 2, dtype=torch.float32, device=x.device)
            positions = torch.arange(self.max_len, dtype=torch.float32, device=x.device)
            angles = torch.outer(positions, (steps * (-math.log(10000) / self.dim)).exp())
            self.pe = torch.stack([angles.sin(), angles.cos()], dim=2).view(1, self.max_len, self.dim)
        return self.dropout(x + self.pe[:, x.shape[1]].to(x.dtype))


class Transformer(nn.Module):
    """``ninp`` is the model's width, and ``nhid`` that of its feed-forward layers."""

    def __init__(
        self,
        vocab_size: int = WIKITEXT_VOCABULARY,
        ninp: int = 200,
        nhead: int = 2,
        nhid: int = 200,
        nlayers: int = 2,
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        self.vocab_size, self.ninp = vocab_size, ninp
        self.pos_encoder = PositionalEncoding(ninp, dropout)
        self.embedding = nn.Embedding(vocab_size, ninp)
        self.transformer = nn.Transformer(ninp, nhead, nlayers, nlayers, nhid, dropout, batch_first=True)
        self.decoder = nn.Linear(ninp, vocab_size)

    def generate_square_subsequent_mask(self, size: int) -> Tensor:
        """Hides from each position those after it."""
        return torch.full((size, size), -math.inf, dtype=torch.float32).triu(1)

    def forward(self, inputs: Tensor, target: Tensor, mask: Tensor | None = None) -> Any:
        """From two tensors of (batch, length) to log-probabilities of (batch * length, vocabulary)."""
        source, goal = (self.pos_encoder(self.embedding(ids) * math.sqrt(self.ninp)) for ids in (inputs, target))
        mask = self.generate_square_subsequent_mask(target.shape[1]).to(goal) if mask is None else mask
        return self.decoder(self.transformer(source, goal, tgt_mask=mask)).log_softmax(-1).flatten(0, 1)


class Dictionary:
    """Numbers words in the order in which they first come."""

    def __init__(self) -> None:
        self.idx2word: list[str] = []
        self.word2idx: dict[str, int] = {}

    def add_word(self, word: str) -> int:
        number = self.word2idx.setdefault(word, len(self))
        if number == len(self):
            self.idx2word.append(word)
        return number

    def __len__(self) -> int:
        return len(self.idx2word)


def tokenize(path: Location) -> tuple[Tensor, Dictionary]:
    """The numbers of a file's words, with ``<eos>`` after each line."""
    dictionary = Dictionary()
    with open(path, encoding="utf-8") as lines:
        numbers = [dictionary.add_word(word) for line in lines for word in (*line.split(), "<eos>")]
    return torch.tensor(numbers, dtype=torch.int64), dictionary


class WikiText2(Dataset[tuple[Tensor, Tensor]]):
    """Blocks of ``data_dir/wikitext-2.txt``, each with the words that come one later. It is fetched if missing."""

    def __init__(self, data_dir: Location = Path("data"), block_size: int = 35, download: bool = True) -> None:
        self.path, self.block_size = Path(data_dir, "wikitext-2.txt"), block_size
        if download:
            self.download(self.path)
        self.data, self.dictionary = tokenize(self.path)

    @staticmethod
    def download(destination: Location) -> None:
        download_if_missing(_WIKITEXT_URL, Path(destination))

    @property
    def vocab_size(self) -> int:
        return len(self.dictionary)

    def __len__(self) -> int:
        return max(len(self.data) // self.block_size - 1, 0)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        first = range(len(self))[index] * self.block_size
        words = self.data[first : first + self.block_size + 1]
        return words[:-1], words[1:]


class LightningTransformer(Module):
    """Trains ``Transformer`` on ``WikiText2``."""

    def __init__(self, vocab_size: int = WIKITEXT_VOCABULARY) -> None:
        super().__init__()
        self.model = Transformer(vocab_size)

    def forward(self, inputs: Tensor, target: Tensor) -> Any:
        return self.model(inputs, target)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        return functional.nll_loss(self(*batch), batch[1].flatten())

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.model.parameters(), lr=0.1)

    def prepare_data(self) -> None:
        WikiText2()

    def train_dataloader(self) -> Any:
        return DataLoader(WikiText2())
