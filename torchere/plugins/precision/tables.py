"""Tables that a model computes in float32, such as rotary frequencies, and that half precision would round."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from torchere.batches.nesting import is_sharded
from torchere.errors import ConfigurationError, warn
from torchere.internals.modules import unsaved_buffers
from torchere.rank_zero import rank_zero_only

_FEWEST_VALUES = 4  # A mask has two, and an image's channel means are three.
_SHORTEST_SCHEDULE = 8  # Fewer random numbers may be in order by chance.


def kept_tensors(module: nn.Module) -> set[Tensor]:
    """Those that a layer names in its attribute ``keep_in_float32``."""
    kept = set()
    for layer in module.modules():
        names = getattr(layer, "keep_in_float32", ())
        own = dict(layer.named_buffers(remove_duplicate=False)) if names else {}
        own |= layer.named_parameters(remove_duplicate=False) if names else ()
        for name in [names] if isinstance(names, str) else names:
            if name not in own:
                raise ConfigurationError(
                    f"{type(layer).__name__}.keep_in_float32 names {name!r}, which is no buffer or parameter of it."
                )
            kept.add(own[name])
    return kept


@rank_zero_only
def warn_of_rounded_tables(module: nn.Module, kept: set[Tensor], dtype: torch.dtype, precision: str) -> None:
    """They are cast all the same: in float32 they might make an activation that the next layer refuses."""
    if names := [name for name, table in _tables(module) if table not in kept and _is_rounded(table, dtype)]:
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        warn(
            f"precision={precision!r} rounds these computed tables to {dtype}: {', '.join(names[:5])}{more}. Rounded "
            "frequencies or schedules can spoil a model. To keep one exact, set keep_in_float32 = "
            f'["{names[0]}"] on the module, and cast what is computed from it; or use precision="bf16-mixed". If the '
            f"rounding does no harm, call model.to({dtype}) first."
        )


def _tables(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """A buffer that is not saved must be computed. What is saved may be learned, unless its values are in order."""
    seen = set()
    for path, layer in module.named_modules():
        if hasattr(layer, "track_running_stats"):  # A normalisation's statistics are learned, like weights.
            continue
        for name, tensor in (*layer.named_buffers(recurse=False), *layer.named_parameters(recurse=False)):
            if tensor not in seen and _has_fixed_floats(tensor):
                seen.add(tensor)
                if name in unsaved_buffers(layer) or _is_in_order(tensor):
                    yield f"{path}.{name}".lstrip("."), tensor


def _has_fixed_floats(tensor: Tensor) -> bool:
    is_readable = not (nn.parameter.is_lazy(tensor) or tensor.is_meta or is_sharded(tensor))
    is_wide = is_readable and tensor.dtype in (torch.float32, torch.float64)
    return is_wide and tensor.layout is torch.strided and not tensor.requires_grad


def _is_in_order(tensor: Tensor) -> bool:
    if tensor.numel() < _SHORTEST_SCHEDULE or tensor.squeeze().ndim != 1:
        return False
    steps = tensor.squeeze().diff()
    return bool((steps >= 0).all() or (steps <= 0).all())


def _is_rounded(table: Tensor, dtype: torch.dtype) -> bool:
    is_changed = bool(((table.to(dtype) != table) & table.isfinite()).any())
    return is_changed and len(table.unique()) >= _FEWEST_VALUES
