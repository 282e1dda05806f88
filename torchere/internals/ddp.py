"""The private parts of DistributedDataParallel.

Its public interface assumes that the model's forward pass runs inside it, and that it lives as long as the model.
"""

from collections.abc import Collection

from torch import nn
from torch.nn.parallel import DistributedDataParallel


def ignored_names(module: nn.Module) -> Collection[str]:
    """The parameters and buffers that the module asks DDP to leave alone."""
    return getattr(module, "_ddp_params_and_buffers_to_ignore", ())


def set_ignored_names(module: nn.Module, names: list[str]) -> None:
    """Before DDP wraps the module. Its constructor has no argument for this."""
    vars(module)["_ddp_params_and_buffers_to_ignore"] = names


def show_to_compiler(ddp: DistributedDataParallel | None) -> None:
    """Have ``torch.compile`` treat what runs next as this wrapper's forward pass, until None is given."""
    DistributedDataParallel._active_ddp_module = ddp


def has_averaged_all_gradients(ddp: DistributedDataParallel) -> bool:
    """After a backward pass. DDP itself reports a missing gradient only in the next one, after the optimizer's step."""
    try:
        ddp._check_reducer_finalized()
    except RuntimeError:
        return False
    return True


def fix_buckets(ddp: DistributedDataParallel) -> None:
    """Lay them out now and for good, in the order of the parameters. DDP would do so after its first backward pass."""
    ddp.reducer._push_all_rebuilt_params()
    ddp.reducer._rebuild_buckets()


def remove_gradient_hooks(ddp: DistributedDataParallel) -> None:
    """Stop it from averaging gradients. It would otherwise go on until it is garbage-collected."""
    ddp._remove_autograd_hooks()
