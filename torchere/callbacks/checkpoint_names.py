"""The file name of a checkpoint, from a template such as ``{epoch}-{val_loss:.2f}``."""

import re
from collections.abc import Mapping
from typing import Any

_FIELD = re.compile(r"\{([^{}:]+)(?::([^{}]*))?\}")


def fill_in(template: str, values: Mapping[str, Any], with_names: bool) -> str:
    """A value that was not logged counts as 0. A slash in a metric's name makes no folder."""

    def field(match: re.Match[str]) -> str:
        name, spec = match[1], match[2] or ""
        value = values.get(name, 0)
        number = value.item() if hasattr(value, "item") else value
        text = format(int(number) if spec.endswith("d") else number, spec)
        label = re.sub(r'[/\\:*?"<>|]', "_", name)
        return f"{label}={text}" if with_names else text

    return _FIELD.sub(field, template)
