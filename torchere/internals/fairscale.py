"""The private parts of fairscale's ``ShardedDataParallel``, which is the ``wrapper`` of each function."""

from collections import deque
from functools import partial
from typing import Any


def limit_gradients_under_way(wrapper: Any, limit: int) -> None:
    """Make backward wait whenever more than ``limit`` gradients are being sent.

    fairscale never waits, and has no option to. Where backward outruns the network, a rank would hold all gradients.
    """
    wrapper._try_consume_work_handle = partial(_wait_for_oldest, wrapper._work_handles, limit)


def _wait_for_oldest(under_way: deque[Any], limit: int) -> None:
    while len(under_way) > limit:
        sending = under_way.popleft()
        sending.handle.wait()
        sending.callback()


def remove_gradient_hooks(wrapper: Any) -> None:
    """Stop it from sending gradients. fairscale has no public way to release a model."""
    wrapper.training = False  # In this state, the next call removes the hooks and adds none.
    wrapper._setup_backward_hooks()
