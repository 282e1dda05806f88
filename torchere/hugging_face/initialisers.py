"""transformers and PEFT initialise their layers from outside, and not in ``reset_parameters``."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn

from torchere.errors import ConfigurationError
from torchere.hugging_face import is_adapter_layer, is_instance, is_lora_layer, is_pretrained_model
from torchere.internals.transformers import initialise_part


def initialisers_of(owner: Any, lineage: list[nn.Module]) -> Iterator[Callable[[], Any]]:
    """What ``owner`` does to a layer when it is built. ``lineage`` runs from that layer up to ``owner``."""
    if is_pretrained_model(owner) and not any(map(is_pretrained_model, lineage[:-1])):
        yield from (partial(initialise_part, owner, part) for part in lineage)
    elif is_instance(owner, "peft.tuners.tuners_utils", "BaseTuner"):
        layer: Any = next(filter(is_adapter_layer, lineage), None)
        if layer is None or layer.get_base_layer() in lineage:
            return
        if not is_lora_layer(layer):
            raise ConfigurationError(
                f"The adapters of {type(owner).__name__} cannot be initialised from the meta device: only LoRA's can. "
                "Add them outside init_module(empty_init=True)."
            )
        for name, config in owner.peft_config.items():
            yield partial(layer.reset_lora_parameters, name, config.init_lora_weights)
