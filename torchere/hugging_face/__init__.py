"""What torchere knows of transformers and PEFT. It imports neither before the user's program has."""

import sys
from typing import Any


def is_instance(value: Any, module: str, class_name: str) -> bool:
    """``isinstance``, for a class whose module a program has loaded if it has any such object."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def is_pretrained_model(value: Any) -> bool:
    return is_instance(value, "transformers.modeling_utils", "PreTrainedModel")


def is_peft_model(value: Any) -> bool:
    return is_instance(value, "peft.peft_model", "PeftModel")


def is_adapter_layer(value: Any) -> bool:
    return is_instance(value, "peft.tuners.tuners_utils", "BaseTunerLayer")


def is_lora_layer(value: Any) -> bool:
    return is_instance(value, "peft.tuners.lora.layer", "LoraLayer")


def outermost_models(module: Any, with_peft: bool = False) -> list[Any]:
    """The models of transformers within a module. ``with_peft`` gives PEFT's wrapper in place of one that has it."""
    if is_pretrained_model(module) or (with_peft and is_peft_model(module)):
        return [module]
    return list(dict.fromkeys(model for child in module.children() for model in outermost_models(child, with_peft)))
