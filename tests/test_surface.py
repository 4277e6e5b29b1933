"""What programs may rely on. A line in surface.txt is a promise, and is never taken out."""

import argparse
import contextlib
import importlib
import inspect
import re
import typing
from pathlib import Path

import msgspec
import pytest

import soba
from soba.cli.arguments import COMMANDS
from soba.config.setting_names import OPTIONS
from soba.hub.routes import OPERATIONS

HERE = Path(__file__).parent
DOCS = "\n".join(page.read_text() for page in (HERE.parent / "docs").rglob("*.md"))

NOT_FOR_A_HUB = {
    "hub",
    "key",
    "workspace",
    "config_path",
    "overrides",
    "approve",
    "hooks",
    "add_dirs",
    "save",
}
REFUSED = {"python Hub.start": NOT_FOR_A_HUB, "python Hub.route": NOT_FOR_A_HUB | {"session"}}
"""Keywords that are in a signature, but always raise."""


def fields(kind):
    """Dotted, through the structs that it holds. A `child_event` holds any other event."""
    for field in getattr(kind, "fields", ()):
        yield field.encode_name
        if (getattr(kind, "tag", None), field.name) == ("child_event", "event"):
            continue
        yield from (f"{field.encode_name}.{inner}" for inner in fields(field.type))
    for inner in (*getattr(kind, "types", ()), getattr(kind, "item_type", None)):
        yield from fields(inner) if inner else ()


def shape(name, kind):
    return [f"{name} {field}" for field in fields(msgspec.inspect.type_info(kind))]


def signature(name, function):
    yield name
    for place, one in enumerate(inspect.signature(function).parameters.values()):
        if one.kind is one.POSITIONAL_OR_KEYWORD:
            yield f"{name} argument {place} {one.name}"
        elif one.kind is one.KEYWORD_ONLY:
            yield f"{name} keyword {one.name}"
        elif one.kind is one.VAR_KEYWORD and typing.get_origin(one.annotation) is typing.Unpack:
            (keywords,) = typing.get_args(one.annotation)
            refused = REFUSED.get(name, set())
            yield from (f"{name} keyword {word}" for word in keywords.__optional_keys__ - refused)


def python():
    for name in soba.__all__:
        thing, line = getattr(soba, name), f"python {name}"
        yield line
        if inspect.isfunction(thing) or thing in (soba.Tool, soba.Hub):
            yield from signature(line, thing)
        if thing in (soba.Session, soba.Hub, soba.Result):
            for method, function in inspect.getmembers(thing, inspect.isfunction):
                yield from signature(f"{line}.{method}", function) if method[0] != "_" else ()
        if inspect.isclass(thing) and issubclass(thing, msgspec.Struct):
            yield from shape(line, thing)


def submodules():
    yield from (f"python events.{name}" for name in soba.events.__all__)
    yield "python Event.to_dict"
    for name in soba.testing.__all__:
        thing = getattr(soba.testing, name)
        yield from signature(line := f"python testing.{name}", thing)
        if not issubclass(thing, msgspec.Struct):
            yield from (f"{line}.{member}" for member in dir(thing) if member[0] != "_")


def flags(name, parser):
    yield f"command {name}"
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                yield from flags(f"{name} {word}", inner)
        elif action.help != argparse.SUPPRESS:
            own = set(action.option_strings) - {"-h", "--help", "--debug" * (" " in name)}
            yield from (f"flag {name} {flag}" for flag in own)


def commands(monkeypatch):
    parsers = []
    monkeypatch.setattr(argparse.ArgumentParser, "print_help", lambda self: parsers.append(self))
    modules = {f"soba {word}": word for word in COMMANDS}
    for name, module in {"soba": "run", "soba-worker": "worker", **modules}.items():
        found = importlib.import_module(f"soba.cli.{module}")
        with contextlib.suppress(SystemExit):
            getattr(found, "_main", found.main)(["--help"])
        yield from flags(name, parsers.pop())


def rest():
    yield from (f"variable {option.variable}" for option in OPTIONS if option.variable)
    for kind in soba.Event.__subclasses__():
        yield (line := f"event {kind.__struct_config__.tag}")
        yield from shape(line, kind)
    for one in OPERATIONS:
        yield (line := f"route {one.method} {one.path.replace(':path}', '}')}")
        for way, kind in (("takes", one.takes), ("gives", one.gives)):
            yield from shape(f"{line} {way}", kind) if kind else ()
        yield from (f"{line} header {name}" for name in one.headers)
        yield from (f"{line} query {name}" for name in one.query)


@pytest.fixture
def surface(monkeypatch):
    return {*python(), *submodules(), *commands(monkeypatch), *rest()}


def test_the_surface_is_the_one_that_was_promised(surface):
    promised = set((HERE / "surface.txt").read_text().splitlines())
    assert sorted(promised - surface) == [], "These have been released, and must keep working"
    assert sorted(surface - promised) == [], "If these are meant to be public, add them"


def test_every_name_flag_event_and_route_is_documented(surface):
    named = r"(?:python|event|variable) \w+|(?:flag|command) .*|route \w+ \S+"
    words = {line.split()[-1] for line in surface if re.fullmatch(named, line)}
    words |= {*soba.events.__all__, *soba.testing.__all__}
    missing = [w for w in words if not re.search(rf"(?<![\w-]){re.escape(w)}(?![\w-])", DOCS)]
    assert " ".join(sorted(missing)) == ""
