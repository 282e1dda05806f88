"""Parameters that a training type cannot serve like the others."""

from collections import Counter

from torch import Tensor, nn
from torch.optim import Optimizer

from torchere.errors import ConfigurationError, RankError, warn
from torchere.rank_zero import rank_zero_only
from torchere.strategies.shared_state.parameters import listed


def sparse_parameters(module: nn.Module) -> set[Tensor]:
    """Those whose gradients are sparse."""
    tables = (layer for layer in module.modules() if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)))
    return {parameter for table in tables if table.sparse for parameter in table.parameters(recurse=False)}


def refuse_sparse(module: nn.Module, strategy_name: str) -> None:
    """A table that is tied to another layer gets a dense gradient from that."""
    sparse = sparse_parameters(module)
    holders = Counter(parameter for layer in module.modules() for parameter in layer.parameters(recurse=False))
    if names := [name for name, p in module.named_parameters() if p in sparse and p.requires_grad and holders[p] == 1]:
        raise ConfigurationError(
            f"strategy={strategy_name!r} cannot share out the sparse gradients of {listed(names)}. Build the embedding "
            'with sparse=False, or use strategy="ddp_zero1" or "ddp".'
        )


def refuse_lazy(module: nn.Module, strategy_name: str) -> None:
    tensors = (*module.named_parameters(), *module.named_buffers())
    if names := [name for name, tensor in tensors if nn.parameter.is_lazy(tensor)]:
        raise ConfigurationError(
            f"strategy={strategy_name!r} cannot copy lazy parameters, which have no shape yet: {listed(names)}. Call "
            "the model once on a sample input, at the end of __init__ or in configure_model."
        )


def different_parameters_error(names_of_ranks: list[list[str]], strategy_name: str) -> RankError:
    used = list(map(set, names_of_ranks))
    names = listed(sorted(set.union(*used) - set.intersection(*used))) or "the same ones, in another order"
    return RankError(
        f"The ranks' losses depend on different parameters ({names}), which strategy={strategy_name!r} "
        'cannot average. Use each in every step, or use strategy="ddp_sharded".'
    )


def only_optimizer(optimizers: list[Optimizer], strategy_name: str) -> Optimizer:
    if len(optimizers) != 1:
        raise ConfigurationError(
            f"strategy={strategy_name!r} trains a module with one optimizer, which is set up with it, and this one has "
            f'{len(optimizers)}. Use groups of parameters in one optimizer, or strategy="ddp_zero1".'
        )
    return optimizers[0]


def outside_of(module: nn.Module, optimizer: Optimizer) -> list[Tensor]:
    """The trainable tensors in the optimizer that are no parameters of the module."""
    own = set(module.parameters())
    return [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad and p not in own]


@rank_zero_only
def warn_of_outsiders(module: nn.Module, optimizer: Optimizer) -> None:
    if shapes := [str(tuple(parameter.shape)) for parameter in outside_of(module, optimizer)]:
        warn(
            f"The {type(optimizer).__name__} trains tensors that are no parameters of {type(module).__name__}, of the "
            f"shapes {listed(shapes)}. The ranks do not keep those alike. Make each an attribute of the module before "
            "the optimizer is built, with nn.ParameterList or nn.ModuleList in place of a list."
        )
