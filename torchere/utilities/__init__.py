"""Names that Lightning programs import from ``utilities``."""

from torchere.data import CombinedLoader
from torchere.data import move_to_device as move_data_to_device
from torchere.hyperparameters import AttributeDict
from torchere.utilities.gradients import grad_norm
from torchere.utilities.rank_zero import rank_zero_info, rank_zero_only, rank_zero_warn

__all__ = [
    "AttributeDict",
    "CombinedLoader",
    "grad_norm",
    "move_data_to_device",
    "rank_zero_info",
    "rank_zero_only",
    "rank_zero_warn",
]
