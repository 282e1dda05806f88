"""Copying a module's tensors to the other replicas' devices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import comm


def copies_on(devices: Sequence[torch.device], tensors: Sequence[Tensor]) -> list[dict[int, Any]]:
    """For each device, the copies by their original's id. Gradients flow back from them."""
    home = tensors[0].device if tensors else None
    in_bulk = [t for t in tensors if t.is_cuda and t.device == home and t.is_floating_point() and not t.is_sparse]
    others = [device for device in dict.fromkeys(devices) if device != home]
    sent = _Broadcast.apply(others, *in_bulk) if in_bulk and others else ()
    of_devices = []
    for position, device in enumerate(devices):
        copies = {}
        if sent and device in others and device not in devices[:position]:
            start = others.index(device) * len(in_bulk)
            copies = dict(zip(map(id, in_bulk), sent[start:], strict=False))
        of_devices.append(copies | {id(t): _copy(t, device) for t in tensors if id(t) not in copies})
    return of_devices


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    """Replicas on one device share what is trained. What a step may update by itself, each has for its own."""
    return tensor.to(device, copy=not (isinstance(tensor, nn.Parameter) and tensor.requires_grad))


class _Broadcast(torch.autograd.Function):
    """Sends many tensors at once. Unlike torch's, it gives no gradient of 0 to one that the step has not used."""

    @staticmethod
    def forward(ctx: Any, devices: list[torch.device], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.home, ctx.count = tensors[0].device, len(tensors)
        ctx.set_materialize_grads(False)
        _, *of_devices = comm.broadcast_coalesced(tensors, [ctx.home, *devices])
        needs_gradient = ctx.needs_input_grad[1:]
        copies = [pair for own in of_devices for pair in zip(own, needs_gradient, strict=True)]
        ctx.mark_non_differentiable(*(copy for copy, is_trained in copies if not is_trained))
        return tuple(copy for copy, _ in copies)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        totals: list[Tensor | None] = [None] * ctx.count
        for start in range(0, len(gradients), ctx.count):
            own = {i: g for i, g in enumerate(gradients[start : start + ctx.count]) if g is not None}
            for index, gradient in _sent_to(ctx.home, own).items():
                total = totals[index]
                totals[index] = gradient if total is None else total + gradient
        return None, *totals


def _sent_to(home: torch.device, gradients: dict[int, Tensor]) -> dict[int, Tensor]:
    """Those of one device, in as few transfers as may be."""
    dense = {index: g for index, g in gradients.items() if not g.is_sparse and not g.requires_grad}
    sent = {index: gradient.to(home) for index, gradient in gradients.items() if index not in dense}
    if tensors := list(dense.values()):
        sent.update(zip(dense, comm.broadcast_coalesced(tensors, [tensors[0].device, home])[1], strict=True))
    return sent
