"""Public names and signatures are promises. Run this file to pin new ones."""

import inspect
from importlib import import_module
from pathlib import Path

PINNED = Path(__file__).parent / "fixtures" / "public_api.txt"
PACKAGES = [
    *("", ".accelerators", ".callbacks", ".data", ".loggers", ".plugins", ".plugins.environments", ".plugins.io"),
    *(".plugins.precision", ".profilers", ".strategies", ".strategies.launchers", ".testing", ".utilities"),
]
INTERNAL = {
    "Trainer.fit_loop",
    "Trainer.run",
    "Trainer.updates",
    "Trainer.training_record",
}  # The loops' own. The reference says so.


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    shown = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return str(inspect.Signature(shown))


def members(cls):
    """Those that this class defines, or takes from a base of ours that has no public name."""
    for name in dir(cls):
        owner = next(base for base in cls.__mro__ if name in vars(base))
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
            if inherited or not any(owner in base.__mro__ for base in bases):
                lines.add(f"{value.__name__}.{name}" + (signature(member) if inspect.isroutine(member) else ""))
    return sorted(line for line in lines if line.partition("(")[0] not in INTERNAL)


def test_every_pinned_name_and_signature_is_there():
    assert {*PINNED.read_text().splitlines()} - {*public_api(inherited=True)} == set()


def test_every_public_name_is_pinned():
    assert {*public_api()} - {*PINNED.read_text().splitlines()} == set()


if __name__ == "__main__":
    PINNED.write_text("\n".join(sorted({*PINNED.read_text().splitlines(), *public_api()})) + "\n")
