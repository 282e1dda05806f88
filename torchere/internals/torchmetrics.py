"""The private state of a ``torchmetrics.Metric``, which is the ``metric`` of each function."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

# Not a Python function, which would add a call to every step that logs a metric.
last_forward_value: Callable[[Any], Any] = attrgetter("_forward_cache")
"""What the latest call of the metric returned, or None. ``self.log`` is given the metric, and not that value."""


def set_last_forward_value(metric: Any, value: Any) -> None:
    vars(metric)["_forward_cache"] = value


def forget_computed_value(metric: Any) -> None:
    """Make the next ``compute`` do its work, and sync. The public ``reset`` would clear the state too."""
    metric._computed = None


def set_update_count(metric: Any, count: int) -> None:
    """The public ``update_count`` cannot be set."""
    metric._update_count = count


def state_reductions(metric: Any) -> dict[str, Any]:
    """The ``dist_reduce_fx`` of each state, as a function or None. Nothing public gives back what ``add_state`` got."""
    reductions: dict[str, Any] = metric._reductions
    return reductions


def replace_sync(metric: Any, sync: Callable[..., None]) -> None:
    """Have ``sync`` merge the ranks' states. The public ``dist_sync_fn`` is given only one tensor at a time."""
    vars(metric)["_sync_dist"] = sync


def replaced_sync(metric: Any) -> Any:
    """What has been put in the place of this object's own way to merge the ranks' states, or None."""
    return vars(metric).get("_sync_dist")


def restore_sync(metric: Any) -> None:
    del vars(metric)["_sync_dist"]
