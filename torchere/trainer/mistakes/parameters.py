"""Parameters that do not train as the user thinks. Each check returns its warning, or None."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from torchere.batches.nesting import is_sharded
from torchere.distributed.reductions import all_alike
from torchere.internals.ddp import ignored_names
from torchere.strategies import TrainingTypePlugin

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class ReplacedParameters:
    """A hook replaces a layer, or loads weights with ``assign=True``, and the optimizer goes on with the old ones."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._earlier = {*_plain_parameters(module)}

    def check(self, optimizers: Sequence[Optimizer]) -> str | None:
        earlier, now = self._earlier, _plain_parameters(self._module)
        if now.keys() == earlier:
            return None
        self._earlier = {*now}
        optimized = {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
        dropped, known = earlier - now.keys(), earlier | optimized
        untrained = [name for key, (name, p) in now.items() if p.requires_grad and key not in known]
        if not untrained or dropped.isdisjoint(optimized):
            return None
        return (
            f"{untrained[0]} has replaced a parameter that the optimizer still holds, and is not trained. Replace "
            "layers in setup or configure_model, or pass the new parameters to the optimizer's add_param_group."
        )


def _plain_parameters(module: nn.Module) -> dict[int, tuple[str, nn.Parameter]]:
    """By ``id``, which keeps none alive. Shards are left out: they and the gathered weights take turns."""
    return {id(p): (name, p) for name, p in module.named_parameters() if not is_sharded(p)}


def ranks_differ(module: nn.Module, strategy: TrainingTypePlugin) -> str | None:
    """Averaging gradients never brings ranks together whose weights differ. All ranks call this."""
    if strategy.data_parallel_size == 1:
        return None
    ignored = ignored_names(module)
    trained = {name: p for name, p in module.named_parameters() if p.requires_grad and name not in ignored}
    dense = {name: p.detach() for name, p in trained.items() if type(p) is nn.Parameter and p.dtype in _FLOATS}
    sums = [
        torch.stack([p.sum(dtype=torch.float32), p.norm().float()]).to(strategy.root_device) for p in dense.values()
    ]
    mine = dict(zip(dense, torch.stack(sums).tolist() if sums else (), strict=True))
    if all_alike(strategy, mine, "comparing weights"):
        return None
    first, *others = strategy.gather_data_parallel(mine, "comparing weights")
    for name, (total, norm) in first.items():
        if any(name in other and abs(other[name][0] - total) > 1e-2 * norm for other in others):
            return (
                f"The ranks have different values of {name}, and will train different models. A hook or the first "
                "step has set it: call self.trainer.strategy.copy_module_state() after that, on all ranks."
            )
    return None
