"""An LSTM language model, whose hidden state carries over from batch to batch."""

from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Sampler

from torchere.demos.transformer import WIKITEXT_VOCABULARY, WikiText2
from torchere.module import Module

Hidden = tuple[Tensor, Tensor]


class SimpleLSTM(nn.Module):
    """``ninp`` is the width of the embedding, and ``nhid`` that of the hidden state."""

    def __init__(
        self,
        vocab_size: int = WIKITEXT_VOCABULARY,
        ninp: int = 512,
        nhid: int = 512,
        nlayers: int = 4,
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        self.vocab_size, self.nhid, self.nlayers = vocab_size, nhid, nlayers
        self.drop, self.encoder = nn.Dropout(dropout), nn.Embedding(vocab_size, ninp)
        self.rnn = nn.LSTM(ninp, nhid, nlayers, batch_first=True, dropout=dropout)
        self.decoder = nn.Linear(nhid, vocab_size)
        self.init_weights()

    def init_weights(self) -> None:
        for layer in (self.encoder, self.decoder):
            nn.init.uniform_(layer.weight, -0.1, 0.1)
        nn.init.zeros_(self.decoder.bias)

    def init_hidden(self, batch_size: int) -> Hidden:
        zeros = self.encoder.weight.new_zeros(self.nlayers, batch_size, self.nhid)
        return zeros, zeros.clone()

    def forward(self, input: Tensor, hidden: Hidden) -> tuple[Tensor, Hidden]:
        """Log-probabilities of (batch * length, vocabulary), and the next hidden state."""
        states, hidden = self.rnn(self.drop(self.encoder(input)), hidden)
        return self.decoder(self.drop(states)).view(-1, self.vocab_size).log_softmax(1), hidden


class SequenceSampler(Sampler[list[int]]):
    """Cuts the data into ``batch_size`` stretches, so that each row of a batch continues that row of the previous."""

    def __init__(self, dataset: Sized, batch_size: int) -> None:
        self.dataset, self.batch_size, self.chunk_size = dataset, batch_size, len(dataset) // batch_size

    def __len__(self) -> int:
        return self.chunk_size

    def __iter__(self) -> Iterator[list[int]]:
        for offset in range(self.chunk_size):
            yield [row * self.chunk_size + offset for row in range(self.batch_size)]


class LightningLSTM(Module):
    """Trains ``SimpleLSTM`` on ``WikiText2``. Gradients stop at the start of each batch."""

    def __init__(self, vocab_size: int = WIKITEXT_VOCABULARY) -> None:
        super().__init__()
        self.model = SimpleLSTM(vocab_size)
        self.hidden: Hidden | None = None

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        words, following = batch
        state, cell = self.hidden or self.model.init_hidden(len(words))
        predicted, self.hidden = self.model(words, (state.detach(), cell.detach()))
        loss = functional.nll_loss(predicted, following.flatten())
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def on_train_epoch_end(self) -> None:
        self.hidden = None

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=20.0)

    def prepare_data(self) -> None:
        WikiText2()

    def train_dataloader(self) -> Any:
        text = WikiText2()
        return DataLoader(text, batch_sampler=SequenceSampler(text, batch_size=20))
