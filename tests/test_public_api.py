"""Public names and signatures are promises. Run this file to pin new ones."""

import inspect
import re
from importlib import import_module
from pathlib import Path

PINNED = Path(__file__).parent / "fixtures" / "public_api.txt"
PACKAGES = [
    *("", ".accelerators", ".callbacks", ".data", ".loggers", ".plugins", ".plugins.environments", ".plugins.io"),
    *(".plugins.precision", ".profilers", ".strategies", ".strategies.launchers", ".testing", ".utilities"),
    *(".cli", ".demos", ".tuner"),
]
INTERNAL = {
    "Trainer.fit_loop",
    "Trainer.predict_loop",
    "Trainer.run",
    "Trainer.updates",
    "Trainer.training_record",
}  # The loops' own. The reference says so.


def text_of(parameters):
    return re.sub(" at 0x[0-9a-f]+", "", str(inspect.Signature(parameters)))


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    shown = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return text_of(shown)


def earlier_signatures(function):
    """Those that it serves in full: each less some optional parameters at its end, or before its ``**keywords``.

    Its first parameter may have had no default.
    """
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    parameters = [p.replace(annotation=p.empty) for p in parameters]
    keywords = [p for p in parameters if p.kind is p.VAR_KEYWORD]
    named = parameters[: len(parameters) - len(keywords)]
    for count in range(len(named), -1, -1):
        required_first = [p.replace(default=p.empty) if p is named[0] else p for p in named[:count]]
        for kept in (named[:count], required_first):
            yield from (text_of(kept + rest) for rest in ([], keywords))
        if count and named[count - 1].default is inspect.Parameter.empty:
            return


def members(cls):
    """Those that this class defines, or takes from a base of ours that has no public name."""
    for name in dir(cls):
        owner = next((base for base in cls.__mro__ if name in vars(base)), object)  # An enum lists more than it has.
        if owner.__module__.startswith("torchere") and (name == "__init__" or not name.startswith("_")):
            yield owner, name, getattr(cls, name)


def public_api(inherited=False):
    """Each member is listed under the class that defines it; with ``inherited``, under its subclasses too."""
    modules = [import_module(f"torchere{package}") for package in PACKAGES]
    exported = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    exported["Registry"] = type(exported["torchere.StrategyRegistry"])
    classes = {value for value in exported.values() if inspect.isclass(value)}
    lines = {f"name {name}" for name in exported["torchere.StrategyRegistry"].names()}
    for path, value in exported.items():
        lines.add(path + (signature(value) if inspect.isfunction(value) else ""))
        for owner, name, member in members(value) if inspect.isclass(value) else ():
            bases = (base for base in classes if base is not value and base in value.__mro__)
            is_method = inspect.isroutine(member) and callable(member)
            if inherited or not any(owner in base.__mro__ for base in bases):
                lines.add(f"{value.__name__}.{name}" + (signature(member) if is_method else ""))
                if inherited and is_method:
                    lines |= {f"{value.__name__}.{name}{earlier}" for earlier in earlier_signatures(member)}
    return sorted(line for line in lines if line.partition("(")[0] not in INTERNAL)


def test_every_pinned_name_and_signature_is_there():
    assert {*PINNED.read_text().splitlines()} - {*public_api(inherited=True)} == set()


def test_every_public_name_is_pinned():
    assert {*public_api()} - {*PINNED.read_text().splitlines()} == set()


if __name__ == "__main__":
    PINNED.write_text("\n".join(sorted({*PINNED.read_text().splitlines(), *public_api()})) + "\n")
