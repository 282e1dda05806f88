"""The private keys in the checkpoints that Lightning writes, and the private attributes of its Trainer."""

from collections.abc import Mapping
from typing import Any

ACCELERATOR_CONNECTOR = "_accelerator_connector"
CHECKPOINT_CONNECTOR = "_checkpoint_connector"
LOGGER_CONNECTOR = "_logger_connector"


def batches_that_stepped(fit_loop: Mapping[str, Any]) -> int:
    """From ``checkpoint["loops"]["fit_loop"]``. The public ``global_step`` counts each optimizer's steps instead."""
    return int(fit_loop["epoch_loop.state_dict"]["_batches_that_stepped"])
