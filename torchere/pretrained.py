"""Exporting a model of transformers or PEFT from any strategy, by that library's own ``save_pretrained``."""

import copy
import os
from typing import Any

import torch
from torch import nn

from torchere.batches.nesting import is_sharded, map_tensors
from torchere.checkpoint_format import with_plain_keys
from torchere.errors import CheckpointError, ConfigurationError
from torchere.frozen_weights import state_dict_without
from torchere.hugging_face import is_adapter_layer, is_peft_model, outermost_models
from torchere.internals.compiler import uncompiled_name
from torchere.plugins.io.base import Location
from torchere.plugins.io.shares import gathered
from torchere.strategies import TrainingTypePlugin


def save_pretrained(strategy: TrainingTypePlugin, module: nn.Module, model: Any, folder: Location, merge: bool) -> None:
    """All ranks call this. Rank 0 gathers the weights on its host, and writes."""
    model, prefix = _chosen_model(module, model)
    if "://" in os.fspath(folder) or strategy.broadcast(os.path.isfile(folder)):
        raise ConfigurationError(f"save_pretrained writes to a local folder, and {folder} is none. Give another path.")
    merges = merge and is_peft_model(model)
    unneeded = _base_weights(model) if is_peft_model(model) and not merges else set()
    with state_dict_without(module, lambda name: not name.startswith(prefix) or name[len(prefix) :] in unneeded):
        state = with_plain_keys(strategy.module_state())
    whole = {name.removeprefix(prefix): value for name, value in _on_rank_zero(state, strategy).items()}
    failures: list[str] = []

    def write() -> None:
        try:
            (
                _merged(model, whole).save_pretrained(folder)
                if merges
                else model.save_pretrained(folder, state_dict=whole)
            )
        except Exception as error:
            failures.append(f"Could not write {folder}: {error!r}")

    # Writing a large model may take longer than the strategy's timeout.
    strategy.wait_for(write if strategy.is_global_zero else lambda: None)
    for failure in strategy.broadcast(failures):
        raise CheckpointError(failure)


def _chosen_model(module: nn.Module, model: Any) -> tuple[Any, str]:
    """The model, and how the names of its weights begin in the module."""
    paths = {part: uncompiled_name(f"{path}.").lstrip(".") for path, part in module.named_modules()}
    found = outermost_models(module if model is None else model, with_peft=True) if model in (None, *paths) else []
    if len(found) != 1:
        held = ", ".join(paths[each].rstrip(".") for each in outermost_models(module, with_peft=True)) or "none"
        raise ConfigurationError(
            f"save_pretrained needs one model of transformers or PEFT within the module, and {type(module).__name__} "
            f"has: {held}. Choose one, as in model=module.encoder. For other modules, use save_checkpoint."
        )
    return found[0], paths[found[0]]


def _base_weights(model: Any) -> set[str]:
    """The frozen ones that PEFT leaves out. It may keep the embeddings, as when the vocabulary has grown."""
    base = model.get_base_model()
    adapted = [layer for layer in model.modules() if is_adapter_layer(layer)]
    kept = {p for layer in adapted for p in set(layer.parameters()) - set(layer.get_base_layer().parameters())}
    for table in (base.get_input_embeddings(), base.get_output_embeddings()) if hasattr(base, "config") else ():
        kept.update(() if table is None else table.parameters())
    weights = [p for layer in base.modules() if isinstance(layer, nn.Linear) for p in layer.parameters()]
    weights += [p for layer in adapted for p in layer.get_base_layer().parameters()]
    frozen = {parameter for parameter in weights if not parameter.requires_grad} - kept
    return {
        name
        for name, p in model.named_parameters(remove_duplicate=False)
        if p in frozen and "modules_to_save" not in name
    }


def _on_rank_zero(state: dict[str, Any], strategy: TrainingTypePlugin) -> dict[str, Any]:
    """A strategy that writes sharded checkpoints leaves its tensors sharded. Tied ones stay one tensor."""
    whole: dict[torch.Tensor, torch.Tensor] = {}

    def on_host(tensor: torch.Tensor) -> torch.Tensor:
        if is_sharded(tensor) and tensor not in whole:
            whole[tensor] = gathered(tensor).to("cpu" if strategy.is_global_zero else "meta")
        return whole.get(tensor, tensor)

    converted: dict[str, Any] = map_tensors(state, on_host)
    return converted


def _merged(model: Any, state: dict[str, Any]) -> Any:
    """A new, plain model whose weights include the adapters. The one that is being trained stays as it is."""
    from peft import get_peft_model
    from torch.distributed.fsdp import FSDPModule

    base = model.get_base_model()
    plain_class: Any = next(cls for cls in type(base).__mro__ if not issubclass(cls, FSDPModule))
    (name, config), *others = copy.deepcopy(model.peft_config).items()
    with torch.device("meta"):
        twin = get_peft_model(plain_class(copy.deepcopy(base.config)), config, name, low_cpu_mem_usage=True)
        for name, config in others:
            twin.add_adapter(name, config, low_cpu_mem_usage=True)
    # Merging changes weights in place, and these may be the live ones.
    changed = {f"{path}." for path, layer in twin.named_modules() if is_adapter_layer(layer)}
    own = {key: value.to("cpu", copy=key.startswith(tuple(changed))) for key, value in state.items()}
    twin.load_state_dict(own, assign=True)
    merged = twin.merge_and_unload(adapter_names=model.active_adapters)
    merged.generation_config = getattr(base, "generation_config", None)
    return merged
