"""Programs as Lightning's users write them. Each takes the package to run on, and returns what came of it."""

import csv
from itertools import groupby
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score

from reference import Stream, dataset, loader, network

PLAIN = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


def table(trainer):
    with Path(trainer.log_dir, "metrics.csv").open(newline="") as file:
        rows = [row for row, _ in groupby(csv.DictReader(file))]  # Lightning repeats a rate for each micro-batch.
    return [{name: float(cell) if cell else None for name, cell in row.items()} for row in rows]


def files(trainer):
    names = (str(path.relative_to(trainer.default_root_dir)) for path in Path(trainer.log_dir).absolute().rglob("*.*"))
    return sorted(name.partition(".tfevents")[0] for name in names)


def classifier(pl, watch):
    """A data module, torchmetrics, a plateau schedule, early stopping, and a test of the best checkpoint."""

    class Data(pl.LightningDataModule):
        def __init__(self, batch_size):
            super().__init__()
            self.save_hyperparameters()

        def setup(self, stage):
            inputs = dataset(90).tensors[0]
            parts = TensorDataset(inputs, inputs[:, :3].argmax(1))
            self.parts = random_split(parts, [50, 21, 19], torch.Generator().manual_seed(1))

        def train_dataloader(self):
            return DataLoader(self.parts[0], self.hparams.batch_size, shuffle=True)

        def val_dataloader(self):
            return DataLoader(self.parts[1], self.hparams.batch_size)

        def test_dataloader(self):
            return DataLoader(self.parts[2], self.hparams.batch_size)

    class Model(pl.LightningModule):
        def __init__(self, lr):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 3))
            self.accuracy = MulticlassAccuracy(3)
            self.scores = MetricCollection([MulticlassAccuracy(3), MulticlassF1Score(3)], prefix="val_")

        def training_step(self, batch, batch_idx):
            logits = self.net(batch[0])
            self.accuracy(logits, batch[1])
            self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
            self.log("loss", loss := F.cross_entropy(logits, batch[1]), prog_bar=True, on_epoch=True)
            return loss

        def validation_step(self, batch, batch_idx):
            self.scores.update(logits := self.net(batch[0]), batch[1])
            self.log_dict(self.scores)
            self.log("val_loss", F.cross_entropy(logits, batch[1]))

        def test_step(self, batch, batch_idx):
            self.log("test_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}

    best = pl.callbacks.ModelCheckpoint(monitor="val_loss", filename="{epoch}-{val_loss:.2f}", save_top_k=2)
    callbacks = [watch, best, pl.callbacks.EarlyStopping("val_loss", patience=2), pl.callbacks.LearningRateMonitor()]
    trainer = pl.Trainer(
        **PLAIN, max_epochs=30, callbacks=callbacks, logger=pl.loggers.CSVLogger("."), log_every_n_steps=3
    )
    trainer.fit(model := watch.also(Model)(0.3), data := Data(8))
    stopped_at, metrics = trainer.current_epoch, dict(trainer.callback_metrics)
    tested = trainer.test(model, data, ckpt_path="best", verbose=False)
    again = Model.load_from_checkpoint(best.best_model_path)
    hparams = Path(trainer.log_dir, "hparams.yaml").read_text()
    assert stopped_at < 30
    return trainer, (
        stopped_at,
        metrics,
        tested,
        again.state_dict(),
        dict(again.hparams),
        table(trainer),
        files(trainer),
        sorted(hparams.split()),
    )


def gan(pl, watch):
    """Manual optimisation, with two optimizers and a scheduler."""

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.generator, self.critic = network(), nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 1))

        def training_step(self, batch, batch_idx):
            of_generator, of_critic = self.optimizers()
            fakes = self.generator(torch.randn(len(batch[1]), 4, device=self.device))
            self.toggle_optimizer(of_critic)
            critic_loss = F.softplus(self.critic(fakes.detach())).mean() + F.softplus(-self.critic(batch[1])).mean()
            of_critic.zero_grad()
            self.manual_backward(critic_loss)
            self.clip_gradients(of_critic, gradient_clip_val=0.1, gradient_clip_algorithm="norm")
            of_critic.step()
            self.untoggle_optimizer(of_critic)
            with self.toggled_optimizer(of_generator):
                of_generator.zero_grad()
                self.manual_backward(generator_loss := F.softplus(-self.critic(fakes)).mean())
                of_generator.step()
            self.log_dict({"critic": critic_loss, "generator": generator_loss}, prog_bar=True)

        def on_train_epoch_end(self):
            self.lr_schedulers().step()

        def configure_optimizers(self):
            optimizers = [torch.optim.Adam(part.parameters(), 0.01) for part in (self.generator, self.critic)]
            return optimizers, [lr_scheduler.StepLR(optimizers[0], 1, 0.5)]

    callbacks = [watch, pl.callbacks.LearningRateMonitor("epoch", log_momentum=True)]
    trainer = pl.Trainer(
        **PLAIN, max_epochs=3, callbacks=callbacks, logger=pl.loggers.CSVLogger("."), log_every_n_steps=2
    )
    trainer.fit(watch.also(Model)(), loader(shuffle=True))
    return trainer, (table(trainer), files(trainer))


def language_model(pl, watch):
    """Counted in steps: bfloat16, accumulation, clipping, groups with a warm-up, and validation within epochs."""

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
            self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
            self.head.weight = self.embedding.weight

        def loss(self, batch):
            logits = self.head(self.block(self.embedding(batch["ids"][:, :-1])))
            return F.cross_entropy(logits.flatten(0, 1), batch["ids"][:, 1:].flatten())

        def training_step(self, batch, batch_idx):
            self.log("loss", loss := self.loss(batch))
            return {"loss": loss}

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(batch), sync_dist=True)

        def on_before_optimizer_step(self, optimizer):
            self.log_dict(pl.utilities.grad_norm(self.embedding, 2))

        def configure_optimizers(self):
            groups = [{"params": self.block.parameters(), "name": "block"}, {"params": [self.head.weight]}]
            optimizer = torch.optim.SGD(groups, 0.1, momentum=0.9)
            schedule = lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    text = [{"ids": row} for row in torch.randint(11, (32, 6))]
    trainer = pl.Trainer(
        **PLAIN,
        max_steps=12,
        precision="bf16-mixed",
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        val_check_interval=4,
        limit_val_batches=2,
        log_every_n_steps=2,
        logger=pl.loggers.CSVLogger("."),
        callbacks=[watch, pl.callbacks.LearningRateMonitor(), pl.callbacks.ModelCheckpoint(save_top_k=-1)],
    )
    trainer.fit(watch.also(Model)(), DataLoader(text, 4, shuffle=True), DataLoader(text, 4))
    return trainer, (table(trainer), files(trainer))


def autoencoder(pl, watch):
    """A module with its own loaders, several of them to evaluate, float64, predictions and the default logger."""

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder, self.errors = network(), nn.Linear(2, 4), []

        def forward(self, inputs):
            return self.decoder(self.encoder(inputs))

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] * (1 + dataloader_idx)

        def training_step(self, batch, batch_idx):
            return F.mse_loss(self(batch), batch)

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.errors.append((self(batch) - batch).abs().max())
            self.log("error", self.errors[-1])
            self.log("samples", len(batch), reduce_fx="sum")

        def on_validation_epoch_end(self):
            self.log("worst", self.all_gather(torch.stack(self.errors)).max())
            self.errors.clear()

        def train_dataloader(self):
            return loader(shuffle=True, drop_last=True)

        def val_dataloader(self):
            return [loader(5), loader(3, 7)]

        predict_dataloader = val_dataloader

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05)

    trainer = pl.Trainer(**PLAIN, max_epochs=4, check_val_every_n_epoch=2, precision=64, callbacks=[watch])
    trainer.fit(model := watch.also(Model)())
    return trainer, (trainer.validate(model, verbose=False), trainer.predict(model), files(trainer))


def regressor(pl):
    class Model(pl.LightningModule):
        def __init__(self, optimizer="Adam"):
            super().__init__()
            self.save_hyperparameters()
            self.net = network()

        def loss(self, batch):
            return F.mse_loss(self.net(batch[0]), batch[1])

        def training_step(self, batch, batch_idx):
            return self.loss(batch)

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(batch))

        def configure_optimizers(self):
            optimizer = getattr(torch.optim, self.hparams.optimizer)(self.parameters(), 0.05)
            each_step = {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.95), "interval": "step", "name": "rate"}
            return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.8), each_step]

    return Model


def averaged(pl, watch):
    """An exponential moving average, a stream without a length, and a checkpoint to resume."""
    for epochs, path in ((2, None), (4, "halfway.ckpt")):
        callbacks = [watch, pl.callbacks.EMAWeightAveraging(decay=0.8), pl.callbacks.ModelCheckpoint(".", "halfway")]
        trainer = pl.Trainer(**PLAIN, max_epochs=epochs, callbacks=callbacks, logger=False)
        trainer.fit(watch.also(regressor(pl))(), DataLoader(Stream(dataset()), 4), loader(), ckpt_path=path)
        watch.pause()  # Lightning's hooks around a resume are its own affair.
    saved = torch.load("halfway.ckpt")
    return trainer, (saved["state_dict"], saved["current_model_state"])


def two_sources(pl, watch):
    """A dict of training loaders, the shorter of which starts again, and a warm-up in ``optimizer_step``."""

    class Model(regressor(pl)):
        def training_step(self, batch, batch_idx):
            return self.loss(batch["labelled"]) + 0.1 * self.net(batch["unlabelled"][0]).square().mean()

        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            optimizer.param_groups[0]["lr"] = 0.05 * min(1, (self.trainer.global_step + 1) / 5)
            optimizer.step(closure=optimizer_closure)

    loaders = {"labelled": loader(2, 7, shuffle=True), "unlabelled": loader(3, shuffle=True)}
    trainer = pl.Trainer(**PLAIN, max_epochs=2, callbacks=[watch], logger=False, enable_checkpointing=False)
    trainer.fit(watch.also(Model)(), loaders, loader())
    return trainer, trainer.num_training_batches


def debugging(pl, watch):
    """LBFGS on a few batches, with a limit on the time."""
    trainer = pl.Trainer(**PLAIN, max_epochs=2, overfit_batches=2, max_time="00:01:00:00", logger=False)
    trainer.fit(watch.also(regressor(pl))("LBFGS"), loader(shuffle=True), loader())
    watch.calls.clear()  # LBFGS runs many hooks within its step.
    return trainer, None


PROGRAMS = [classifier, gan, language_model, autoencoder, averaged, two_sources, debugging]
