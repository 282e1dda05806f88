"""Only torchere/internals uses other libraries' private names, each has a test, and the folder is cheap to import.

A private name is torchere's own if torchere defines it: as a function or class, in the body of a module or class, or on
``self``. It is another library's if torchere does not, or if internals/ uses it too.
"""

import ast
import inspect
import re
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest

import torchere

PACKAGE = Path(torchere.__file__).parent
INSIDE = sorted((PACKAGE / "internals").rglob("*.py"))
OUTSIDE = sorted({*PACKAGE.rglob("*.py")} - {*INSIDE})

DOCUMENTED = {"_fields", "_replace", "_asdict", "_exit", "_getframe"}
"""The standard library documents these, in spite of their underscore."""

OUR_MARKS = {
    "_already_shown",
    "_as_given",
    "_assigned_by_trainer",
    "_frozen_at_first",
    "_gradient_is_with_owner",
    "_loaded_from_checkpoints",
    "_parameters_left_to_root",
    "_pending_tensors",
    "_sharded_by",
    "_sharded_root",
    "_state_kept_on_host",
    "_stored_in",
}
"""Attributes that torchere puts on objects of other classes."""

NOT_NAMES = {"_and_", "_epoch", "_step"}
"""Strings that are only parts of a name."""


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name))


def is_self(node):
    return ast.unparse(node) in ("self", "cls", "super()", "vars(self)")


def mentions(node, on_self=False):
    """Each private name under the node, as ``(name, line, whether it is taken from self)``."""
    names, children = [], list(ast.iter_child_nodes(node))
    match node:
        case ast.Attribute():
            names, on_self = [node.attr], is_self(node.value)
        case ast.Constant(value=str(text)) if re.fullmatch(r"[\w.]+", text):
            names = text.split(".")
        case ast.keyword(arg=str(name)):
            names = [name]
        case ast.alias(name=path) | ast.ImportFrom(module=str(path)):
            names = path.split(".")
        case ast.JoinedStr():  # Its literal pieces are only parts of a name.
            children = [child for child in children if not isinstance(child, ast.Constant)]
    yield from ((name, node.lineno, on_self) for name in names if is_private(name))
    for child in children:
        yield from mentions(child, is_key_of_self(child, node))


def is_key_of_self(child, parent):
    """As in ``vars(self)["_key"]``, ``vars(self).get("_key")`` and ``vars(self).update(_key=...)``."""
    match parent:
        case ast.Subscript():
            return is_self(parent.value) and child is parent.slice
        case ast.Call(func=ast.Attribute(value=owner)):
            return ast.unparse(owner) == "vars(self)" and child in (*parent.args[:1], *parent.keywords)
    return False


def defined_in_body(scope):
    """Each name that the statements of a module or class define, with its line."""
    for node in scope.body:
        match node:
            case ast.FunctionDef() | ast.ClassDef():
                yield node.name, node.lineno
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                yield name, node.lineno


def definitions(tree):
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Module() | ast.ClassDef():
                names |= {name for name, _ in defined_in_body(node)}
            case ast.Attribute(ctx=ast.Store()) if is_self(node.value):
                names.add(node.attr)
            case ast.Subscript(ctx=ast.Store(), slice=ast.Constant(value=key)) if is_self(node.value):
                names.add(key)
            case ast.Call(func=ast.Attribute(attr="update" | "setdefault", value=owner)) if is_self(owner):
                keys = [key.value for key in node.args[:1] if isinstance(key, ast.Constant)]
                names |= {*keys, *(keyword.arg for keyword in node.keywords)}
    return names


@cache
def parsed(path):
    return ast.parse(path.read_text())


@cache
def our_names():
    return OUR_MARKS.union(*(definitions(parsed(path)) for path in OUTSIDE))


@cache
def wrapped_names():
    used = {name for path in INSIDE for name, _, _ in mentions(parsed(path))}
    return used - DOCUMENTED - {name for path in INSIDE for name, _ in defined_in_body(parsed(path))}


@cache
def names_of(base):
    """What another library's class has, or gives its instances."""
    names = set(vars(base))
    with suppress(OSError, TypeError):  # A class that is written in C has no source.
        names |= set(re.findall(r"self\.(_\w+)", inspect.getsource(base)))
    return names


def inherited_names(cls):
    """The names that a class must not use even on ``self``, since a base from another library may own them."""
    bases = [base for base in cls.__mro__[1:] if base.__module__.split(".")[0] not in ("torchere", "abc", "typing")]
    return set() if bases == [object] else wrapped_names().union(*map(names_of, bases))


def foreign_uses(tree, namespace):
    """The lines and names of other libraries' private names. ``namespace()`` gives what running the tree defines."""
    ours = our_names() | definitions(tree)
    found = {
        (line, name)
        for name, line, on_self in mentions(tree)
        if name not in ours or (name in wrapped_names() and not on_self)
    }
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and node.bases:
            own = [*defined_in_body(node), *((name, line) for name, line, on_self in mentions(node) if on_self)]
            if own := [(line, name) for name, line in own if is_private(name)]:
                inherited = inherited_names(namespace()[node.name])
                found |= {(line, name) for line, name in own if name in inherited}
    return sorted((line, name) for line, name in found if name not in DOCUMENTED | NOT_NAMES)


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def test_no_other_folder_uses_another_librarys_private_name():
    found = [
        f"{path.relative_to(PACKAGE.parent)}:{line}: {name}"
        for path in OUTSIDE
        for line, name in foreign_uses(parsed(path), lambda path=path: vars(import_module(module_name(path))))
    ]
    advice = "Move these uses to torchere/internals. If a name is torchere's own, add it to OUR_MARKS."
    assert not found, "\n".join([advice, *found])


def names_found_in(source):
    namespace = {"__name__": "torchere.example"}

    def run():
        exec(f"from torch import nn\n{source}", namespace)
        return namespace

    return [name for _, name in foreign_uses(ast.parse(source), run)]


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("torch._foreach_add_(a, b)", "_foreach_add_"),
        ("import torch._dynamo", "_dynamo"),
        ("from torch._utils import flatten", "_utils"),
        ("from torch.nn.modules.batchnorm import _BatchNorm", "_BatchNorm"),
        ("import_module('apex.amp._initialize')", "_initialize"),
        ("getattr(layer, '_forward_hooks')", "_forward_hooks"),
        ("KEY = '_forward_hooks'", "_forward_hooks"),
        ("vars(optimizer).update(_warned=True)", "_warned"),
        ("f'{layer._forward_hooks}'", "_forward_hooks"),
        ("class A:\n def f(self, layer): self._buffers = layer._buffers", "_buffers"),
        ("class A:\n def f(self): return self._get_name()", "_get_name"),
        ("class A(nn.Module):\n def _get_name(self): ...", "_get_name"),
        ("class A(nn.Module):\n def f(self): self._forward_hooks = {}", "_forward_hooks"),
        ("class A(nn.Module):\n def f(self): vars(self)['_forward_hooks'] = {}", "_forward_hooks"),
        ("class A(nn.Module):\n _ddp_params_and_buffers_to_ignore = []", "_ddp_params_and_buffers_to_ignore"),
    ],
)
def test_the_check_finds_a_private_name(source, name):
    assert names_found_in(source) == [name]


@pytest.mark.parametrize(
    "source",
    [
        "point._replace(x=1)",
        "class A:\n def f(self): self._buffers = []",
        "class A(nn.Module):\n def _tidy(self, other): other._tidy()",
        "class A(nn.Module):\n def f(self): vars(self).update(_notes=[]); self._notes.clear()",
    ],
)
def test_the_check_passes_over_names_that_are_ours_or_documented(source):
    assert names_found_in(source) == []


def test_each_private_name_in_internals_is_named_by_a_test():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py") if path != Path(__file__))
    assert wrapped_names() - set(re.findall(r"\w+", tests)) == set()


def test_importing_internals_loads_no_heavy_or_optional_library():
    names = set(map(module_name, INSIDE)) - {"torchere.internals.dynamo"}  # Only a compiled update imports it.
    program = f"import sys, {', '.join(names)}; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", program], cwd=PACKAGE.parent, stdout=subprocess.PIPE, text=True)
    heavy = {"apex", "fairscale", "lightning", "torch._dynamo", "torch.distributed.fsdp", "torch_xla", "torchmetrics"}
    assert result.returncode == 0 and not heavy & set(result.stdout.split())
