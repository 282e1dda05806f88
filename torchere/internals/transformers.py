"""The private names of transformers' ``PreTrainedModel``."""

from collections.abc import Collection
from typing import Any


def initialise_part(model: Any, part: Any) -> None:
    """As the model does when it is built. The public ``init_weights`` does all parts, and each only once."""
    model._init_weights(part)


def obsolete_key_patterns(model: Any) -> Collection[str]:
    """Regular expressions for the names in a file that ``from_pretrained`` passes over in silence."""
    return model._keys_to_ignore_on_load_unexpected or ()
