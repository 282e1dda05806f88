"""Turning jsonargparse's errors about unknown keys and classes into one line, with the nearest match."""

import difflib
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torchere.cli.requirement import ArgumentParser
from torchere.unsupported import TRAINER_ARGUMENTS

_SPEC_KEYS = ("class_path", "init_args", "dict_kwargs")

_UNKNOWN_FLAG = re.compile(r"unrecognized arguments:.*? --([^\s=]+)")
_UNKNOWN_KEY = re.compile(r"(?:(Subcommand|Group) '(.+?)' does not accept option|Option) '(.+?)'")
_UNKNOWN_CLASS = re.compile(r"Expected a dot import path string: ([A-Z]\w*)|module '\S+' has no attribute '(\w+)'")
_EXPLAINED = re.compile(r"\S+ has no option '.*|torchere (has no class|does not support) .*")
_OUTER_KEY = re.compile(r'Parser key "(.+?)"')

_strays: ContextVar[dict[str, str] | None] = ContextVar("strays", default=None)
"""Each key that stood beside ``class_path`` or ``init_args`` in what is being parsed, with what to say of it."""


def suggestion(wrong: str, known: Collection[str]) -> str:
    """A sentence to append, or nothing if no name is near. An abbreviation, or a key on the wrong level, is near."""
    last = wrong.rpartition(".")[2]
    matches = (
        [name for name in known if name.startswith(wrong) and name != wrong]
        or [name for name in known if name.lower() == wrong.lower()]
        or difflib.get_close_matches(wrong, known, n=1, cutoff=0.85)
        or [name for name in known if name.rpartition(".")[2] == last]
        or difflib.get_close_matches(wrong, known, n=1)
    )
    return f" Did you mean {min(matches, key=len)!r}?" if matches else ""


def options_of(parser: ArgumentParser) -> list[str]:
    return [name for name in re.findall(r"--([\w.]+)", parser.format_usage()) if not name.endswith("help")]


def no_such_option(owner: str, key: str, known: Collection[str]) -> str:
    group, _, name = key.rpartition(".")
    if group == "trainer" and name in TRAINER_ARGUMENTS:
        return f"{owner} has no option {key!r}. {TRAINER_ARGUMENTS[name]}"
    return f"{owner} has no option {key!r}.{suggestion(key, known)}"


@contextmanager
def noting_strays() -> Iterator[None]:
    """Entered by each parser. Those of nested classes share the notes of the outermost."""
    notes = _strays.get()
    token = _strays.set({} if notes is None else notes)
    try:
        yield
    finally:
        _strays.reset(token)


def _is_spec_key(key: Any) -> bool:
    """Or nearly."""
    return bool(difflib.get_close_matches(str(key), _SPEC_KEYS, cutoff=0.9))


def note_strays(config: Any) -> None:
    """Such keys are fine in a plain dict, so they are held against a config only if it fails to parse."""
    if isinstance(config, dict) and (notes := _strays.get()) is not None and any(map(_is_spec_key, config)):
        for key in map(str, config.keys() - _SPEC_KEYS):
            fix = suggestion(key, _SPEC_KEYS) or " A class's arguments go under 'init_args'."
            notes[key] = f"The entry for {config.get('class_path', 'a class')} has no option {key!r}.{fix}"
    for item in config.values() if isinstance(config, dict) else config if isinstance(config, list) else ():
        note_strays(item)


def explain(message: str, parser: ArgumentParser, owner: str, subparsers: dict[str, Any]) -> str:
    """``owner`` is the class or the program whose options ``parser`` has. Other errors come back unchanged."""
    for key, note in (_strays.get() or {}).items():
        if re.search(rf"'{re.escape(key)}(':|\.)|option '({re.escape(key)}|class_path)'", message):
            return note
    if message.strip() == "Unexpected config:":
        return "The config file is empty."
    if found := _UNKNOWN_FLAG.match(message):
        return no_such_option(owner, found[1], options_of(parser))
    if found := _UNKNOWN_KEY.match(message):
        kind, section, key = found.groups()
        if kind == "Subcommand":
            return no_such_option(section, key, options_of(subparsers[section]))
        if subparsers and any(key in options_of(subparser) for subparser in subparsers.values()):
            return f"{message}. Put --config after the subcommand, or the file's keys under the subcommand's name."
        known = [f"{name}.{option}" for name, subparser in subparsers.items() for option in options_of(subparser)]
        return no_such_option(owner, f"{section}.{key}" if section else key, options_of(parser) + known)
    # An error from within a class comes wrapped in the complaint of each type that the value might have had.
    where = "".join(f"In {key}: " for key in _OUTER_KEY.findall(message)[:1])
    if found := _EXPLAINED.search(message):
        return message if found.start() == 0 else where + found[0]
    if (found := _UNKNOWN_CLASS.search(message)) and where:
        helps = " ".join(each.format_help() for each in (parser, *list(subparsers.values())[:1]))
        name, classes = found[1] or found[2], set(re.findall(r"\w\.([A-Z]\w+)", helps))
        if name not in classes and (nearest := suggestion(name, classes)):
            return f"{where}there is no class {name!r}.{nearest}"
    return message
