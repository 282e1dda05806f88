"""What callbacks and loggers that were built on the real Lightning expect to be done for them."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from torchere.callbacks import Callback

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer

_MODULES_WITH_THE_RANK = ("lightning.fabric.utilities.rank_zero", "lightning_fabric.utilities.rank_zero")


@contextmanager
def serving_lightnings_objects(trainer: Trainer) -> Iterator[None]:
    """Around a run: their callbacks get ``log``, and their ``rank_zero_only`` learns the rank.

    That reads the rank from the environment on import, which in a forked or spawned rank would always say 0.
    """
    decorators = [sys.modules[name].rank_zero_only for name in _MODULES_WITH_THE_RANK if name in sys.modules]
    ranks = {each: each.rank for each in decorators if "rank" in vars(each)}
    lent = [vars(each) for each in trainer.callbacks if not isinstance(each, Callback) and not hasattr(each, "log")]
    for decorator in ranks:
        decorator.rank = trainer.global_rank
    for attributes in lent:
        attributes.update(log=trainer.lightning_module.log, log_dict=trainer.lightning_module.log_dict)
    try:
        yield
    finally:
        for decorator, rank in ranks.items():
            decorator.rank = rank
        for attributes in lent:
            del attributes["log"], attributes["log_dict"]
