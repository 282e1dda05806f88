"""The ``torchere`` command."""

import argparse
import os
import socket
import sys
from collections.abc import Sequence

from torchere.alias import command
from torchere.console import print_table
from torchere.errors import ConfigurationError
from torchere.registry import KINDS, StrategyRegistry
from torchere.testing import NOT_MADE, check_promises
from torchere.testing.problem import Problem, loader
from torchere.trainer import Trainer
from torchere.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("torchere", description="Run a Lightning program, list plugins, check a set-up.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run", usage="torchere run [-m] program [argument ...]", help="run a program that imports Lightning on torchere"
    )
    run.add_argument("-m", dest="is_module", action="store_true", help="the program is a module, as for python -m")
    run.add_argument("program", help="a script. All that follows it is passed on")
    commands.add_parser("list", help="show every accelerator, strategy and precision, and whether it runs here")
    check = commands.add_parser(
        "check", help="prove that a set-up gives the reference answer; also under torchrun or srun"
    )
    for name in (*KINDS, "devices"):
        check.add_argument(f"--{name}", default="auto", help="as the Trainer's argument")
    check.add_argument("--tolerance", type=float, help="how far the weights may be off; by default, by the precision")
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["run"]:
        return _run(run, words[1:])
    arguments = vars(parser.parse_args(words))
    try:
        return _list() if arguments.pop("command") == "list" else _check(arguments.pop("tolerance"), arguments)
    except ConfigurationError as error:
        print(f"torchere: {error}", file=sys.stderr)
        return 2


def _run(parser: argparse.ArgumentParser, words: list[str]) -> int:
    """The parser never sees the program's own arguments, which it might take for its own, or drop."""
    own = 2 if words[:1] == ["-m"] else 1
    chosen = parser.parse_args(words[:own])
    if not chosen.is_module and not os.path.exists(chosen.program):
        parser.error(f"there is no file {chosen.program!r}. For a module, put -m before it")
    (command.run_module if chosen.is_module else command.run_script)(chosen.program, words[own:])
    return 0


def _list() -> int:
    rows = []
    for name in StrategyRegistry.names():
        try:
            entry = StrategyRegistry.entry(name)
        except ConfigurationError as error:
            rows.append((name, "?", "no", str(error)))
            continue
        description = entry.description.rstrip(".") if entry.name == name else f"the same as {entry.name}"
        rows.append((name, entry.kind, "yes" if _runs_here(entry.kind, name) else "no", description))
    print_table(("name", "kind", "runs here", "description"), sorted(rows, key=lambda row: row[1]), numeric=())
    return 0


def _runs_here(kind: str, name: str) -> bool:
    for accelerator in ("auto", *StrategyRegistry.available_accelerators()):
        try:
            Trainer(**{"accelerator": accelerator, kind: name}, logger=False, quiet=True)  # type: ignore[arg-type]
        except ConfigurationError:
            continue
        return True
    return False


def _check(tolerance: float | None, choices: dict[str, str]) -> int:
    trainer = Trainer(**choices, barebones=True)  # type: ignore[arg-type]
    trainer.predict(Problem(), loader(1))  # The ranks meet in a run.
    strategy, environment = trainer.strategy, trainer.strategy.cluster_environment
    if environment:
        nodes = f"{trainer.num_nodes} node{'s' * (trainer.num_nodes > 1)}"
        trainer.print(f"Cluster: {type(environment).__name__}, {trainer.world_size} ranks on {nodes}")
    else:
        trainer.print("Cluster: none, one process")
    place = f"rank {trainer.global_rank}: {socket.gethostname()}, node {trainer.node_rank}, {strategy.root_device}"
    trainer.print(*(f"  {line}" for line in strategy.gather_objects(place)), sep="\n")
    broken = False
    for promise, what in check_promises(None, tolerance, **choices):
        has_failed = what not in (None, NOT_MADE)
        trainer.print(f"{promise:<13}", f"FAILED. {what}." if has_failed else what or "ok", flush=True)
        broken |= has_failed
    return int(broken)
