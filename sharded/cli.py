"""The `sharded` command. Each subcommand adds its own parser, and names the function that runs it."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

import sharded
from sharded.checking.command import add_check
from sharded.checkpoint.format.locations import location
from sharded.checkpoint.inspecting import inspect
from sharded.converting.commands import add_average, add_export
from sharded.errors import LoadError, ShardedError
from sharded.integrations.stand_ins import command as run
from sharded.planning.command import add_plan


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0] == "run":  # Outside the `try` below, since a script's errors are its own.
        return run.main(arguments[1:])
    parser = argparse.ArgumentParser(prog="sharded", description="Tools for sharded data-parallel training.")
    parser.add_argument("--version", action="version", version=f"sharded {sharded.__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    commands.add_parser("run", help=run.SUMMARY)
    add_check(commands)
    add_plan(commands)
    _add_inspect(commands)
    add_export(commands)
    add_average(commands)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ShardedError, OSError) as error:
        print(f"sharded {options.command}: {error}", file=sys.stderr)
        return 1


def _add_inspect(commands: Any) -> None:
    summary = "summarize a checkpoint, and verify its checksums"
    parser = commands.add_parser("inspect", help=summary, description=f"{summary.capitalize()}.")
    parser.add_argument("path", help="a checkpoint, an export, or anything else that sharded.load takes")
    parser.add_argument("--all", action="store_true", help="list each tensor with its type, shape and size")
    parser.add_argument("--no-verify", action="store_true", help="do not read the tensors' data")
    parser.set_defaults(run=_inspect)


def _inspect(options: argparse.Namespace) -> int:
    try:
        location(options.path)
    except ValueError as error:
        raise LoadError(str(error)) from None
    faults = inspect(options.path, sys.stdout, verify=not options.no_verify, each_tensor=options.all)
    for fault in faults:
        print(f"sharded inspect: {fault}", file=sys.stderr)
    return 1 if faults else 0
