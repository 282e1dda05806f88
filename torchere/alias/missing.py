"""Classes of Lightning's that torchere lacks.

Libraries import many that a given program never uses. So each can be imported and subclassed, and is refused only
when something tries to make one.
"""

from functools import cache
from typing import Any, NoReturn

from torchere.unsupported import LOGGERS, OTHER_CLASSES, refuse


@cache
def missing_class(name: str) -> type:
    instead = (LOGGERS | OTHER_CLASSES)[name]

    def refuse_instance(cls: type, *args: Any, **kwargs: Any) -> NoReturn:
        refuse(name, instead)

    return type(name, (), {"__new__": refuse_instance, "__doc__": f"torchere has no {name}. {instead}"})
