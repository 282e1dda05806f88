"""The private names in torchere/internals/layers.py still mean what it takes them to."""

from torch import nn
from torch.nn.utils import prune

from torchere.internals.layers import is_batch_norm, pruning_hooks


def test_every_batch_norm_has_one_base():
    layers = nn.BatchNorm1d(2), nn.SyncBatchNorm(2), nn.LazyBatchNorm2d(), nn.InstanceNorm1d(2)
    assert [*map(is_batch_norm, layers)] == [True, True, True, False], "_BatchNorm has changed"


def test_pruning_leaves_a_hook_that_names_its_tensor():
    layer = prune.identity(nn.utils.spectral_norm(nn.Linear(2, 2)), "bias")
    assert list(pruning_hooks(layer)) == ["bias"], "_forward_pre_hooks or _tensor_name has changed"
