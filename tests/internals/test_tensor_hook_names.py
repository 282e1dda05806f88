"""The private names in which a tensor keeps its hooks."""

import torch

from torchere.internals.tensor_hooks import gradient_hooks


def test_clearing_them_removes_both_kinds_of_hook():
    """``_backward_hooks`` and ``_post_accumulate_grad_hooks``."""
    weight, calls = torch.ones((), requires_grad=True), []
    assert gradient_hooks(weight) == []
    weight.register_hook(calls.append)
    weight.register_post_accumulate_grad_hook(calls.append)
    weight.exp().backward()
    assert len(calls) == len({key for hooks in gradient_hooks(weight) for key in hooks}) == 2
    for hooks in gradient_hooks(weight):
        hooks.clear()
    weight.exp().backward()
    assert len(calls) == 2
