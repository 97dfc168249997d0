"""Running a file or a module as `python` does."""

from __future__ import annotations

import builtins
import importlib.machinery
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any


@dataclass(frozen=True)
class Script:
    name: str
    arguments: Sequence[str]
    is_module: bool = False

    def run(self) -> None:
        """The script becomes `__main__` for good, since workers, pickles and exit handlers look for it there.

        An exception ends the interpreter in the usual way, with a traceback that begins at the script.
        """
        main = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={}, __cached__=None)
        sys.argv[:] = [self.name, *self.arguments]
        try:
            code = self._load(main)
            sys.modules["__main__"] = main
            exec(code, vars(main))
        except BaseException:
            _begin_traceback_at(main)
            raise

    def _load(self, main: ModuleType) -> Any:
        path = os.path.abspath(self.name)
        if self.is_module:
            _look_first_in(os.getcwd())
            spec = _spec_of(self.name)
        elif (finder := pkgutil.get_importer(path)) is not None:  # A folder or a zip file.
            _look_first_in(path)
            spec = finder.find_spec("__main__")
        else:
            _look_first_in(os.path.dirname(os.path.realpath(path)))
            main.__file__, main.__loader__ = path, importlib.machinery.SourceFileLoader("__main__", path)
            return compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
        if spec is None:
            sys.exit(f"sharded run: Python finds no module to run in {self.name}.")
        loader: Any = spec.loader
        main.__spec__, main.__loader__, main.__package__, main.__file__ = spec, loader, spec.parent, spec.origin
        if self.is_module:
            sys.argv[0] = str(spec.origin)
        return loader.get_code(spec.name)


def _spec_of(name: str) -> importlib.machinery.ModuleSpec | None:
    spec = importlib.util.find_spec(name)
    is_package = spec is not None and spec.submodule_search_locations is not None
    return importlib.util.find_spec(f"{name}.__main__") if is_package else spec


def _look_first_in(folder: str) -> None:
    """In place of the folder that Python has put there for `sharded` itself."""
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder


def _begin_traceback_at(main: ModuleType) -> None:
    hook = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        own = frames
        while own is not None and own.tb_frame.f_globals is not vars(main):
            own = own.tb_next
        if own is not None or isinstance(error, SyntaxError):
            frames = own
        hook(kind, error.with_traceback(frames), frames)

    sys.excepthook = show
