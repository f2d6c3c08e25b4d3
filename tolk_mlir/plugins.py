"""Bringing in passes, dialects, schedule actions and settings from outside the package.

    tk.plugins.load("my_pass.py")       # as `--load` does
    tk.compile("model.mlir", pipeline=lambda passes: passes.insert_after("tolk-simplify", "my-pass"))

A file brings every xDSL pass and dialect that it defines, and every rewrite pattern that has a `name`. An
installed package brings those of its `xdsl.universe` entry point. Either may declare settings, and mark
functions with `action`.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, make_dataclass
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Dialect
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import RewritePattern
from xdsl.universe import XDSL_UNIVERSE

from tolk_mlir import settings
from tolk_mlir.cache.identity import PLUGIN_TEXTS
from tolk_mlir.driver.text import DIALECTS, read_file
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase, public_errors
from tolk_mlir.passes import ADDED_VERBS, PASSES, multiverse
from tolk_mlir.passes.patterns import ApplyPatternsPass
from tolk_mlir.passes.schedule.actions import VERBS
from tolk_mlir.passes.schedule.record import Schedule
from tolk_mlir.support.location import raised_at
from tolk_mlir.support.setting import redeclaring

Verb = TypeVar("Verb", bound=Callable[..., Schedule])


@dataclass
class _Plugin:
    """What a file has brought in, which its next version replaces."""

    file: Path
    text: str | None = None
    """None unless it ran to its end."""
    passes: set[str] = field(default_factory=set)
    settings: set[str] = field(default_factory=set)


_LOADED: dict[str, _Plugin] = {}
"""By the name of its module."""


def _refuse(detail: str) -> CauseAt:
    return CauseAt(Phase.IMPORT, InvalidInput("plugin", detail))


@public_errors()
def action(verb: Verb) -> Verb:
    """Makes a function a schedule action of the same name.

    It takes the schedule so far, the kernel's outline, and a tuple of words for each argument, and returns a
    schedule: as a rule, by calling those of `tolk_mlir.passes.schedule.actions`.
    """
    if verb.__name__ in VERBS:
        raise _refuse(f"there already is a schedule action called {verb.__name__}")
    ADDED_VERBS[verb.__name__] = verb
    return verb


@public_errors()
def load(path: str | os.PathLike[str]) -> ModuleType:
    """Runs the file as a module of its own name, unless it has been run as it stands."""
    file = Path(path).absolute()
    name, text = file.stem.replace(".", "_"), read_file(Path(path))
    is_new = name not in _LOADED
    if (_origin(name) if is_new else _LOADED[name].file.resolve()) not in (None, file.resolve()):
        raise _refuse(f"{path} has the name of another Python module: rename it")
    plugin = _LOADED.setdefault(name, _Plugin(file))
    if plugin.text != text:
        plugin.text, PLUGIN_TEXTS[name] = None, text
        try:
            if not (is_new and name in sys.modules):
                _run(name, plugin, text)
        finally:
            values = vars(sys.modules[name]).values()
            plugin.settings |= {value.key for value in values if isinstance(value, settings.Setting)}
        _register(sys.modules[name], plugin)
        plugin.text = text
    return sys.modules[name]


def _origin(name: str) -> Path | None:
    """The file that `import` takes this name from, if it takes it for anything but a plain folder."""
    if name in sys.modules:
        return Path(getattr(sys.modules[name], "__file__", None) or name).resolve()
    origin = getattr(find_spec(name), "origin", None)
    return Path(origin).resolve() if origin else None


def _run(name: str, plugin: _Plugin, text: str) -> None:
    """In a fresh module, once the passes and actions of the version before are gone."""
    file = plugin.file
    while plugin.passes:
        multiverse().all_passes.pop(plugin.passes.pop(), None)
    for verb in [verb for verb, function in ADDED_VERBS.items() if function.__module__ == name]:
        del ADDED_VERBS[verb]
    # The search's workers import it by name, and it may import its neighbours.
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    try:
        with redeclaring(plugin.settings):
            # Python's cached bytecode would miss an edit made within a second of the last.
            exec(compile(text, file, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        problem = error.msg if isinstance(error, SyntaxError) else error
        cause = InvalidInput("plugin", f"cannot load {file.name}: {type(error).__name__}: {problem}")
        raise CauseAt(Phase.IMPORT, cause, raised_at(error, str(file))) from error


def _register(module: ModuleType, plugin: _Plugin) -> None:
    universe = multiverse()
    taken = {*PASSES, *XDSL_UNIVERSE.all_passes}.union(*(other.passes for other in _LOADED.values()))
    for value in list(vars(module).values()):
        if isinstance(value, Dialect):
            if value.name not in DIALECTS and value.name not in XDSL_UNIVERSE.all_dialects:
                universe.all_dialects[value.name] = _constant(value)
        elif isinstance(value, type) and value.__module__ == module.__name__ and "name" in vars(value):
            kind = _pass_of(value, module) if issubclass(value, RewritePattern) else value
            if issubclass(kind, ModulePass):
                if kind.name in taken:
                    raise _refuse(f"there already is a pass called {kind.name}")
                universe.all_passes[kind.name] = _constant(kind)
                plugin.passes.add(kind.name)


def _constant(value: Any) -> Callable[[], Any]:
    return lambda: value


def _pass_of(pattern: Any, module: ModuleType) -> type:
    """A pass that belongs to the pattern's module, so that a crash is placed in its file."""

    def apply(self: ModulePass, ctx: Context, op: ModuleOp) -> None:
        ApplyPatternsPass((pattern(),), settings.REWRITE_STACK_LIMIT.value).apply(ctx, op)

    members = {"name": pattern.name, "apply": apply, "__doc__": pattern.__doc__}
    kind = make_dataclass(
        f"{pattern.__name__}AsPass", [], bases=(ModulePass,), namespace=members, frozen=True
    )
    kind.__module__ = module.__name__
    return kind
