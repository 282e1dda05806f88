import threading
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC

import torchere as pl
from torchere.strategies import DataParallelStrategy

from gpu_probes import two_gpus
from reference import Net, Scalar, assert_same_weights, loader, numbers, trainer

WAYS = {
    "one after another": lambda **more: {"strategy": DataParallelStrategy(**more), "devices": 2},
    "threads": lambda **more: {"strategy": DataParallelStrategy(threaded=True, **more), "devices": 2},
    "cuda": lambda **more: {"strategy": DataParallelStrategy(**more), "devices": two_gpus(), "accelerator": "cuda"},
}


@pytest.fixture(params=["one after another", "threads", pytest.param("cuda", marks=pytest.mark.cuda)])
def dp(request):
    return WAYS[request.param]


def predict(dp_arguments, step, batch):
    class Model(Net):
        def predict_step(self, batch, batch_idx):
            return step(batch)

    (output,) = trainer(**dp_arguments).predict(Model(), [batch])
    return output


def test_outputs_are_joined_in_order_and_the_rest_is_kept(dp):
    class Model(Scalar):
        def training_step(self, batch, batch_idx):
            loss = (self.weight + batch).mean()
            return {"loss": loss, "rows": batch, "count": (batch > 0).sum(), "f": 1.5, "text": "a", "none": None}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.outputs = outputs

    trainer(**dp()).fit(model := Model(), numbers([1, 2, 6], 3))
    plain = {key: value.tolist() if torch.is_tensor(value) else value for key, value in model.outputs.items()}
    assert plain == {"loss": 3.0, "rows": [1, 2, 6], "count": 3, "f": 1.5, "text": "a", "none": None}


def test_columns_are_split_with_the_rows(dp):
    @dataclass(frozen=True)
    class Batch:
        rows: torch.Tensor
        captions: list
        ids: np.ndarray
        scale: torch.Tensor

    shares = []
    batch = Batch(torch.arange(4), list("abcd"), np.arange(4), torch.tensor(7))
    output = predict(dp(), lambda share: shares.append(share) or [share.captions, share.ids], batch)
    found = sorted((s.rows.tolist(), s.captions, s.ids.tolist(), s.scale.item()) for s in shares)
    assert found == [([0, 1], ["a", "b"], [0, 1], 7), ([2, 3], ["c", "d"], [2, 3], 7)]
    assert output[0] == list("abcd") and output[1].tolist() == [0, 1, 2, 3]


def test_a_pair_of_tensors_with_two_rows_is_not_a_column(dp):
    assert predict(dp(), lambda pair: pair[0] + pair[1], [torch.ones(2), torch.arange(2)]).tolist() == [1, 2]


def test_a_batch_of_text_is_split(dp):
    assert predict(dp(), lambda texts: torch.tensor([len(texts)] * len(texts)), list("abc")).tolist() == [2, 2, 1]


def test_an_idle_replica_is_not_called(dp):
    calls = []
    predict(dp(), calls.append, torch.ones(1))
    assert len(calls) == 1


def test_tensors_that_disagree_are_named(dp):
    with pytest.raises(pl.ConfigurationError, match=r"batch\['x'\] has 4, batch\['y'\]\[0\] has 3.*batch_dim"):
        predict(dp(), len, {"x": torch.ones(4), "y": [torch.ones(3)]})


def test_batch_dim(dp):
    sequences, labels = torch.arange(15.0).view(5, 3), torch.arange(3)
    output = predict(dp(batch_dim=1), lambda batch: (batch[0] + batch[1], batch[0].T), (sequences, labels))
    assert torch.equal(output[0], sequences + labels) and torch.equal(output[1], sequences.T)


def test_uneven_shares_are_weighed_in_gradient_and_log(dp):
    class Model(Scalar):
        def training_step(self, batch, batch_idx):
            self.log("mean", batch.mean(), on_epoch=True)
            self.log("sum", batch.sum(), reduce_fx="sum")
            self.log("max", batch.max().item(), reduce_fx="max")
            return super().training_step(batch, batch_idx)

    run = trainer(**dp())
    run.fit(model := Model(), numbers([0, 0, 3], 3))
    assert model.gradients == [1.0]
    logged = {name: value.item() for name, value in run.callback_metrics.items()}
    assert logged == {"mean": 1, "mean_step": 1, "mean_epoch": 1, "sum": 3, "max": 3}


def test_torchmetrics_equal_one_devices(dp):
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.accuracy = BinaryAccuracy()
            self.more = MetricCollection({"auroc": BinaryAUROC(), "again": BinaryAccuracy()}, prefix="more_")

        def validation_step(self, batch, batch_idx):
            scores, labels = self(batch)[:, 0].sigmoid(), (batch[1][:, 0] > 0).long()
            self.accuracy(scores, labels)
            self.more.update(scores, labels)
            self.log("accuracy", self.accuracy)
            self.log_dict(self.more)

    (expected,) = trainer().validate(Model(), loader(5), verbose=False)
    assert set(expected) == {"accuracy", "more_auroc", "more_again"}
    assert trainer(**dp()).validate(Model(), loader(5), verbose=False) == [pytest.approx(expected)]


def test_training_step_end_gets_the_gathered_outputs(dp):
    class Model(Scalar):
        def training_step(self, batch, batch_idx):
            return {"rows": self.weight * batch, "first": batch[0]}

        def training_step_end(self, outputs):
            self.firsts = outputs["first"].tolist()
            return outputs["rows"].sum()

    trainer(**dp()).fit(model := Model(), numbers([1, 2, 3], 3))
    assert (model.firsts, model.gradients) == ([1, 3], [6])
    trainer().fit(model := Model(), numbers([1, 2, 3], 3))
    assert (model.firsts, model.gradients) == (1, [6])


def test_recurrent_and_tied_layers_and_parameters_in_the_step(dp):
    class Model(Net):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.lstm, self.tied = nn.LSTM(4, 4, batch_first=True), nn.Linear(4, 8)
            self.tied.weight = self.net[0].weight

        def training_step(self, batch, batch_idx):
            assert self.device == batch[0].device
            self.lstm.flatten_parameters()
            hidden = self.lstm(batch[0].unsqueeze(1))[0][:, 0]
            penalty = sum(parameter.square().sum() for parameter in self.parameters())
            return self.loss((hidden, batch[1])) + self.tied(hidden).mean() + 0.01 * penalty

    arguments = dp()
    trainer(accelerator=arguments.get("accelerator", "cpu"), devices=1).fit(expected := Model(), loader(5))
    trainer(**arguments).fit(model := Model(), loader(5))
    assert_same_weights(model, expected, 1e-3 if "accelerator" in arguments else 1e-6)  # cuDNN's LSTM uses TF32.


def test_only_the_first_replica_updates_buffers(dp):
    class Model(Scalar):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(1, momentum=1.0)

        def training_step(self, batch, batch_idx):
            return self.weight * self.norm(batch).sum()

    trainer(**dp()).fit(model := Model(), DataLoader(torch.tensor([[1.0], [3], [10], [20]]), 4))
    assert model.norm.running_mean.item() == 2 and model.norm.num_batches_tracked == 1


def test_replicas_keep_the_grad_mode_and_raise_in_the_caller(dp):
    assert not predict(dp(), lambda batch: torch.is_grad_enabled(), torch.ones(2))
    with pytest.raises(ZeroDivisionError):
        predict(dp(), lambda batch: 1 / int(batch), torch.tensor([1, 0]))
    assert not [thread for thread in threading.enumerate() if "replica" in thread.name]


def test_threaded_replicas_really_run_at_once():
    both = threading.Barrier(2, timeout=30)
    assert predict(WAYS["threads"](), lambda batch: batch + (both.wait() >= 0), torch.zeros(2)).tolist() == [1, 1]


def test_seeded_runs_on_the_cpu_repeat():
    def train():
        pl.seed_everything(5)
        trainer(strategy="dp", devices=3, max_epochs=2).fit(model := Net(dropout=0.5), loader(8, shuffle=True))
        return model

    assert_same_weights(train(), train())


def test_it_is_a_single_rank():
    strategy = DataParallelStrategy(parallel_devices=["meta", "meta"])
    batch = torch.ones(2)
    assert (strategy.global_rank, strategy.local_rank, strategy.node_rank, strategy.world_size) == (0, 0, 0, 1)
    assert strategy.batch_to_device(batch) is batch and strategy.broadcast(batch) is batch
    assert strategy.barrier() is None
    assert strategy.reduce_boolean_decision(True) and not strategy.reduce_boolean_decision(False)
    reduced = strategy.reduce({"a": torch.tensor([1.0, 2.0]).half(), "b": [torch.tensor([2, 4])], "c": "text"})
    assert reduced == {"a": 1.5, "b": [3], "c": "text"}
    assert (reduced["a"].dtype, reduced["b"][0].dtype) == (torch.float16, torch.int64)


def test_manual_optimisation_is_refused():
    model = Net()
    model.automatic_optimization = False
    with pytest.raises(pl.ConfigurationError, match=r"'dp' cannot run.*automatic_optimization.*ddp"):
        trainer(strategy="dp", devices=2).fit(model, loader())
