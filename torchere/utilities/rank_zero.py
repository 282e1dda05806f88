"""Speaking from the first rank alone."""

import sys
import warnings

from torchere.rank_zero import rank_zero_only

__all__ = ["rank_zero_info", "rank_zero_only", "rank_zero_warn"]


@rank_zero_only
def rank_zero_info(message: object) -> None:
    print(message, file=sys.stderr)


@rank_zero_only
def rank_zero_warn(message: str, category: type[Warning] = UserWarning) -> None:
    warnings.warn(message, category, stacklevel=3)
