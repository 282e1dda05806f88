"""A graph convolution, fed by PyTorch Geometric's data module."""

import json

import lightning.pytorch as pl
import torch
from torch_geometric.data import Data
from torch_geometric.data.lightning import LightningDataset
from torch_geometric.nn import GCNConv, global_mean_pool


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.convolution = GCNConv(2, 1)

    def training_step(self, graphs, batch_idx):
        pooled = global_mean_pool(self.convolution(graphs.x, graphs.edge_index), graphs.batch)
        return (pooled.flatten() - graphs.y).square().mean()

    def validation_step(self, graphs, batch_idx):
        self.log("error", self.training_step(graphs, batch_idx), batch_size=graphs.num_graphs)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


pl.seed_everything(0)
graphs = [Data(torch.randn(size, 2), torch.randint(size, (2, 6)), y=torch.randn(1)) for size in range(3, 20)]
trainer = pl.Trainer(accelerator="cpu", max_epochs=2, logger=False)
trainer.fit(model := Model(), LightningDataset(graphs[:11], graphs[11:], batch_size=4))
numbers = [*model.convolution.lin.weight.flatten().tolist(), trainer.callback_metrics["error"].item()]
print("RESULT", json.dumps({"trainer": pl.Trainer.__module__, "numbers": numbers}))
