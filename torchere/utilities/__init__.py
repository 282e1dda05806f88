"""Names that Lightning programs import from ``utilities``."""

from typing import TYPE_CHECKING

from torchere.data import CombinedLoader
from torchere.data import move_to_device as move_data_to_device
from torchere.hyperparameters import AttributeDict
from torchere.lazy import on_first_use
from torchere.utilities.rank_zero import rank_zero_info, rank_zero_only, rank_zero_warn

if TYPE_CHECKING:
    from torchere.utilities.gradients import grad_norm
    from torchere.utilities.throughput import Throughput, measure_flops
    from torchere.utilities.weights import load_weights
else:
    __getattr__, __dir__ = on_first_use(
        __name__,
        {
            "grad_norm": "gradients",
            "load_weights": "weights",
            "Throughput": "throughput",
            "measure_flops": "throughput",
        },
    )

__all__ = [
    "AttributeDict",
    "CombinedLoader",
    "Throughput",
    "grad_norm",
    "load_weights",
    "measure_flops",
    "move_data_to_device",
    "rank_zero_info",
    "rank_zero_only",
    "rank_zero_warn",
]
