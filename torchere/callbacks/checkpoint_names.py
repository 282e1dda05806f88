"""The file name of a checkpoint, from a template such as ``{epoch}-{val_loss:.2f}``."""

import os
import re
from collections.abc import Mapping
from typing import Any

from torchere import argument_checks as check

_FIELD = re.compile(r"\{([^{}:]+)(?::([^{}]*))?\}")


def fill_in(template: str, values: Mapping[str, Any], equals: str | None) -> str:
    """``equals`` stands between each name and its value. With None, the names are left out.

    A value that was not logged counts as 0. A slash in a metric's name makes no folder.
    """

    def field(match: re.Match[str]) -> str:
        name, spec = match[1], match[2] or ""
        value = values.get(name, 0)
        number = value.item() if hasattr(value, "item") else value
        text = format(int(number) if spec.endswith("d") else number, spec)
        label = re.sub(r'[/\\:*?"<>|]', "_", name)
        return text if equals is None else f"{label}{equals}{text}"

    return _FIELD.sub(field, template)


def has_fields(template: str | None) -> bool:
    """Whether names differ from one checkpoint to the next, as those of the default template do."""
    return not template or bool(_FIELD.search(template))


def checked_template(owner: object, name: str, value: Any) -> str | None:
    if check.path(owner, name, value, optional=True) is None:
        return None
    template: str = os.fspath(value)
    if template.count("{") != template.count("}") or not all(map(_can_be_filled_in, _FIELD.finditer(template))):
        check.reject(owner, name, value, 'write each field as a name and a format, as in "{epoch}-{val_loss:.2f}".')
    return template


def _can_be_filled_in(field: re.Match[str]) -> bool:
    try:
        fill_in(field[0], {field[1]: 0 if field[1] in ("epoch", "step") else 0.0}, None)
    except ValueError:
        return False
    return True
