"""The operators that torch has only for CUDA, written with ordinary ones: synchronised batch norm, LSTM and GRU cells.

Each kernel has the name and the arguments of its operator in ``torch.ops.aten``.
"""

import torch
from torch import Tensor

_registrations: list[torch.library.Library] = []  # A Library takes its kernels out again when it is collected.


def install() -> None:
    aten = torch.library.Library("aten", "IMPL", "CUDA")
    _registrations.append(aten)
    for kernel in (
        batch_norm_stats,
        batch_norm_gather_stats_with_counts,
        batch_norm_elemt,
        batch_norm_backward_reduce,
        batch_norm_backward_elemt,
        _thnn_fused_lstm_cell,
        _thnn_fused_lstm_cell_backward_impl,
        _thnn_fused_gru_cell,
        _thnn_fused_gru_cell_backward,
    ):
        aten.impl(kernel.__name__, kernel)


# Synchronised batch norm. Dimension 1 holds the channels, and invstd is 1 / sqrt(variance + eps).


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(1, -1, *[1] * (like.dim() - 2))


def _all_dims_but_channels(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def batch_norm_stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_at_least_float32(x), _all_dims_but_channels(x), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Merge the statistics of all ranks, one row each, and update the running ones."""
    counts = counts.to(means.dtype).view(-1, 1)
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    variance = ((invstds.pow(-2) - eps + (means - mean).square()) * counts).sum(0) / total
    # Through .data, because CUDA's kernel does not count as an in-place change for autograd either.
    if running_mean is not None:
        running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
    if running_var is not None:
        running_var.data.lerp_((variance * total / (total - 1)).to(running_var.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    y = (x - _per_channel(mean, x)) * _per_channel(scale, x)
    return (y if bias is None else y + _per_channel(bias, x)).to(x.dtype)


def batch_norm_backward_reduce(
    grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *needs_grad: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Two sums for the ranks to add up, and then the gradients of weight and bias."""
    dims = _all_dims_but_channels(x)
    grad_sum = _at_least_float32(grad).sum(dims)
    grad_dot_centred = (grad * (x - _per_channel(mean, x))).sum(dims)
    dtype = grad_sum.dtype if weight is None else weight.dtype
    return grad_sum, grad_dot_centred, (grad_dot_centred * invstd).to(dtype), grad_sum.to(dtype, copy=True)


def batch_norm_backward_elemt(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    grad_sum: Tensor,
    grad_dot_centred: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    through_mean = _per_channel(grad_sum / total, x)
    through_variance = (x - _per_channel(mean, x)) * _per_channel(invstd.square() * grad_dot_centred / total, x)
    scale = invstd if weight is None else invstd * weight
    return ((grad - through_mean - through_variance) * _per_channel(scale, x)).to(x.dtype)


# Recurrent cells, with the gates named as in the documentation of nn.LSTM and nn.GRU. The last result of each forward
# kernel is a workspace, which autograd hands to the backward kernel.


def _plus(tensor: Tensor, optional: Tensor | None) -> Tensor:
    return tensor if optional is None else tensor + optional


def _thnn_fused_lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    old_cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    i, f, g, o = (_plus(input_gates, input_bias) + _plus(hidden_gates, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cell = f * old_cell + i * g
    return o * cell.tanh(), cell, torch.cat([i, f, g, o], 1)


def _thnn_fused_lstm_cell_backward_impl(
    grad_hidden: Tensor | None,
    grad_cell: Tensor | None,
    old_cell: Tensor,
    cell: Tensor,
    workspace: Tensor,
    has_bias: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    i, f, g, o = workspace.chunk(4, 1)
    grad_hidden = torch.zeros_like(cell) if grad_hidden is None else grad_hidden
    grad_cell = _plus(grad_hidden * o * (1 - cell.tanh().square()), grad_cell)
    grad_i = grad_cell * g * i * (1 - i)
    grad_f = grad_cell * old_cell * f * (1 - f)
    grad_g = grad_cell * i * (1 - g.square())
    grad_o = grad_hidden * cell.tanh() * o * (1 - o)
    grad_gates = torch.cat([grad_i, grad_f, grad_g, grad_o], 1)
    return grad_gates, grad_cell * f, grad_gates.sum(0) if has_bias else None


def _thnn_fused_gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    old_hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_r, input_z, input_n = _plus(input_gates, input_bias).chunk(3, 1)
    hidden_r, hidden_z, hidden_n = _plus(hidden_gates, hidden_bias).chunk(3, 1)
    r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    return n + z * (old_hidden - n), torch.cat([r, z, n, old_hidden, hidden_n], 1)


def _thnn_fused_gru_cell_backward(
    grad: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    r, z, n, old_hidden, hidden_n = workspace.chunk(5, 1)
    grad_n = grad * (1 - z) * (1 - n.square())
    grad_r = grad_n * hidden_n * r * (1 - r)
    grad_z = grad * (old_hidden - n) * z * (1 - z)
    grad_input_gates = torch.cat([grad_r, grad_z, grad_n], 1)
    grad_hidden_gates = torch.cat([grad_r, grad_z, grad_n * r], 1)
    grad_biases = (grad_input_gates.sum(0), grad_hidden_gates.sum(0)) if has_bias else (None, None)
    return grad_input_gates, grad_hidden_gates, grad * z, *grad_biases
