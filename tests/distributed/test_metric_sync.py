"""Which torchmetrics objects get torchere's sync."""

import pytest
import torch.distributed as dist
from torch import nn
from torchmetrics import SumMetric
from torchmetrics.metric import CompositionalMetric

from torchere.distributed import metric_sync


class Doubled(CompositionalMetric):
    def __init__(self):
        super().__init__(lambda value, factor: value * factor, SumMetric(), 2)


Namesake = type("CompositionalMetric", (SumMetric,), {})


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(("make", "synced"), [(Doubled, "SumMetric"), (Namesake, "CompositionalMetric")])
def test_a_composed_metric_is_known_by_its_type_and_not_by_its_name(one_rank, make, synced):
    metric, purposes = make(), []
    metric_sync.install(nn.Sequential(metric), lambda mine, purpose: purposes.append(purpose) or [mine])
    metric.update(1.0)
    metric.sync()  # A composed metric's compute() syncs only its operands.
    metric.unsync()
    metric.compute()
    assert set(purposes) == {f"{synced}.compute()"}
