"""The command line of `sharded run`.

It is read by hand, since everything after the script's name is the script's, and a switch may or may not have a value.
"""

from __future__ import annotations

import os
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sharded.comm.launch import export_torchrun_variables
from sharded.errors import ShardedError
from sharded.integrations.stand_ins import flags, installing
from sharded.integrations.stand_ins.script import Script
from sharded.integrations.stand_ins.session import Session
from sharded.integrations.stand_ins.settings import Translation, files
from sharded.module import foreign

SUMMARY = "run a script that was written for DDP, FSDP or DeepSpeed, sharded and unedited"
_USAGE = "usage: torchrun ... -m sharded run [OPTIONS] (SCRIPT | -m MODULE) [ITS ARGUMENTS]"
_BAD_USAGE = 2
_OWN = {
    "config": flags.Flag(
        "config", "str", "YAML or JSON: options, an accelerate file or a DeepSpeed config. Flags win."
    ),
    "report": flags.Flag("report", "int", "Print sharded.report after every so many optimizer steps."),
}


@dataclass
class Command:
    options: dict[str, Any] = field(default_factory=dict)
    configs: list[str] = field(default_factory=list)
    report_every: int | None = None
    script: Script | None = None  # None asks for help.


def main(words: Sequence[str]) -> int:
    """`words` are those after `run`. The script's own exit or exception passes through."""
    try:
        command = parse(words)
        if command.script is None:
            print(_help())
            return 0
        export_torchrun_variables()
        session = start_session(command)
    except (TypeError, ValueError, OSError, ShardedError) as error:
        print(f"sharded run: {error}", file=sys.stderr)
        return _BAD_USAGE
    installing.install(session)  # It is never undone: the script's threads and exit handlers may outlast this call.
    command.script.run()
    return session.finish()


def start_session(command: Command) -> Session:
    options: dict[str, Any] = {}
    translations: list[Translation] = []
    for path in command.configs:
        own, translation = files.read(path)
        options |= own
        translations += filter(None, [translation])
    flags.check(options := options | command.options, "it")
    session = Session(options, command.report_every)
    session.take_environment()
    for translation in translations:
        os.environ.update(translation.environment)
        session.take(translation)
    return session


def parse(words: Sequence[str]) -> Command:
    command, rest, known = Command(), list(words), flags.all_flags() | _OWN
    while rest and rest[0].startswith("-") and rest[0] not in ("-m", "--"):
        if rest[0] in ("-h", "--help"):
            return command
        name, value = _take_flag(rest, known)
        if name == "config":
            command.configs.append(str(value))
        elif name == "report":
            if type(value) is not int or value < 1:
                raise ValueError(f"--report needs a number of steps from 1 on, not {value!r}.")
            command.report_every = value
        elif isinstance(value, list) and isinstance(command.options.get(name), list):
            command.options[name] += value
        else:
            command.options[name] = value
    is_module = rest[:1] == ["-m"]
    if rest[:1] in (["-m"], ["--"]):
        del rest[0]
    if not rest:
        raise ValueError(f"Name the script to run.\n{_USAGE}")
    if not is_module and not os.path.exists(rest[0]):
        raise ValueError(f"There is no script {rest[0]!r}. Join a flag's values with commas, as in --units A,B.")
    command.script = Script(rest[0], rest[1:], is_module)
    return command


def _take_flag(rest: list[str], known: dict[str, flags.Flag]) -> tuple[str, Any]:
    """Take one flag and its value from the start of `rest`."""
    spelling, has_value, word = rest.pop(0).partition("=")
    name = spelling.lstrip("-").replace("-", "_")
    negated = known.get(name.removeprefix("no_")) if name.startswith("no_") else None
    if negated is not None and negated.is_switch and not has_value:
        return negated.name, False
    if name not in known:
        raise ValueError(f"{foreign.explain_option(name, known, 'it')} The script's own arguments go after its name.")
    flag = known[name]
    if has_value:
        return name, flag.value_of(word)
    if rest and not rest[0].startswith("-") and _is_value(rest[0], flag):
        return name, flag.value_of(rest.pop(0))
    if not flag.is_switch:
        raise ValueError(f"{spelling} needs a value.")
    return name, True


def _is_value(word: str, flag: flags.Flag) -> bool:
    """As against the script's name."""
    if not flag.is_switch or word.lower() in flags.SWITCH_WORDS:
        return True
    return flag.is_selector and not word.endswith(".py") and not os.path.exists(word)


def _help() -> str:
    lines = [_USAGE, "", f"{SUMMARY[0].upper()}{SUMMARY[1:]}.", ""]
    lines += ["A selector is names of classes or globs, joined by commas. --no-SWITCH turns a switch off.", ""]
    for flag in (_OWN | flags.all_flags()).values():
        value = ("[=SELECTOR]" if flag.is_selector else "") if flag.is_switch else " VALUE"
        start = f"  {flag.spelling}{value}".ljust(27)
        lines += textwrap.wrap(f"{start} {flag.about}", 100, subsequent_indent=" " * 28)
    return "\n".join(lines)
