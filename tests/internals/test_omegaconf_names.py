"""The private name in torchere/internals/omegaconf.py still means what it takes it to."""

import pytest

from torchere.internals.omegaconf import root_of


def test_a_node_knows_its_root():
    config = pytest.importorskip("omegaconf").OmegaConf.create({"a": {"b": [1]}})
    assert root_of(config.a.b) is root_of(config) is config, "_get_root has changed"
