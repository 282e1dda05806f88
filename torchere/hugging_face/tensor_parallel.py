"""Splitting a model of transformers as its ``tp_plan`` says, with torch's own styles. LoRA's layers follow theirs."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from torchere.distributed import collectives
from torchere.errors import ConfigurationError
from torchere.hugging_face import is_adapter_layer, is_instance, is_lora_layer, outermost_models
from torchere.internals.modules import parameter_slots

_BY_OUTPUT = ("colwise", "colwise_gather_output")
_WHOLE_BETWEEN_SPLIT_LAYERS = "replicated_with_grad_allreduce"
_STYLES: dict[str, Callable[[], Any]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    # These take and give whole activations, so one that cannot be split may stay as it is.
    "colwise_gather_output": partial(ColwiseParallel, output_layouts=Replicate()),
    "rowwise_split_input": partial(RowwiseParallel, input_layouts=Replicate()),
    **dict.fromkeys(("embedding_rowwise", "embedding_colwise"), partial(ColwiseParallel, output_layouts=Replicate())),
}


def split_by_own_plans(module: nn.Module, mesh: Any) -> None:
    """Split each model of transformers within ``module`` over ``mesh``. If one cannot be, none is changed."""
    holders = Counter(parameter for layer in module.modules() for parameter in layer.parameters(recurse=False))
    tied = {parameter for parameter, count in holders.items() if count > 1}
    planned = [entry for model in outermost_models(module) for entry in _planned_layers(model, mesh.size(), tied)]
    for layer, style in planned:
        if style == _WHOLE_BETWEEN_SPLIT_LAYERS:
            layer.forward = partial(_summing_gradients, layer, layer.forward, mesh.get_group())
        else:
            parallelize_module(layer, mesh, _STYLES[style]())


def _planned_layers(model: Any, size: int, tied: set[nn.Parameter]) -> Iterator[tuple[nn.Module, str]]:
    def refuse(reason: str) -> NoReturn:
        raise ConfigurationError(
            f"{type(model).__name__} cannot be split over tensor_parallel_size={size} by its own plan: {reason}. "
            'Choose another size, split it in configure_model, or use strategy="fsdp".'
        )

    plan = model.tp_plan or {}
    for heads in ("num_attention_heads", "num_key_value_heads") if "colwise" in plan.values() else ():
        if isinstance(count := getattr(model.config.get_text_config(), heads, None), int) and count % size:
            refuse(f"its {heads} is {count}")
    named = dict(model.named_modules()) | dict(model.named_parameters())
    for name, planned in named.items():
        if (style := plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name), plan.get(name))) is None:
            continue
        if style not in (*_STYLES, _WHOLE_BETWEEN_SPLIT_LAYERS) or not isinstance(planned, nn.Module):
            refuse(f"torchere does not know the style {style!r} for {name}")
        if style == _WHOLE_BETWEEN_SPLIT_LAYERS:
            yield from ((part, style) for part in planned.modules() if parameter_slots(part))
        elif layers := _layers_to_split(planned, style, size, tied):
            yield from ((layer, style) for layer in layers)
        elif style in ("colwise", "rowwise"):
            refuse(f"{name} is tied, has a width that this does not divide, or is no linear layer with at most LoRA")


def _layers_to_split(planned: Any, style: str, size: int, tied: set[nn.Parameter]) -> list[nn.Module]:
    """The layer, with the one of LoRA's two matrices that shares the dimension to split. Empty if it cannot be."""
    base = planned.get_base_layer() if is_adapter_layer(planned) else planned
    if style.startswith("embedding"):
        is_plain = type(planned) is nn.Embedding and planned.max_norm is None and planned.weight not in tied
        return [planned] if is_plain and planned.embedding_dim % size == 0 else []
    if not isinstance(base, nn.Linear) or base.weight in tied:
        return []
    if (base.out_features if style in _BY_OUTPUT else base.in_features) % size:
        return []
    if planned is base:
        return [base]
    if (
        not is_lora_layer(planned)
        or planned.lora_variant
        or not is_instance(planned, "peft.tuners.lora.layer", "Linear")
    ):
        return []
    return [base, *(planned.lora_B if style in _BY_OUTPUT else planned.lora_A).values()]


def _summing_gradients(layer: nn.Module, forward: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a layer that each rank applies to its own heads, such as a normalisation of the queries."""
    slots = parameter_slots(layer)
    parameters = {name: parameter for name, parameter in slots.items() if parameter is not None}
    slots.update({name: _SumGradient.apply(parameter, group) for name, parameter in parameters.items()})
    try:
        return forward(*args, **kwargs)
    finally:
        slots.update(parameters)


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return parameter.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return collectives.reduce(gradient, "sum", ctx.group), None
