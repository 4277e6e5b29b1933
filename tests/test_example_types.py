"""Every Python example passes mypy, as it would in an app that has Soba installed."""

import ast
import re
import subprocess
import symtable
import sys
import textwrap
from pathlib import Path

import pytest

import soba

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

# What a fragment may use without defining it. Any other such name has the type `Any`.
PLACEHOLDERS = {
    **dict.fromkeys(("URL", "HUB", "KEY"), "str"),
    **{name.lower(): f"soba.{name}" for name in soba.__all__ if name[0].isupper()},
}

# Other libraries count as `Any`, as reading them would take most of the time.
CONFIG = """
[mypy]
check_untyped_defs = True
strict_equality = True
disable_error_code = name-defined
ignore_missing_imports = True
follow_imports = skip
[mypy-soba.*]
ignore_missing_imports = False
follow_imports = silent
ignore_errors = True
[mypy-msgspec.*,pydantic.*,starlette.*]
follow_imports = silent
[mypy-narrowing]
enable_error_code = name-defined
warn_unused_ignores = True
"""

NARROWING = """
from typing import Any, assert_type

import soba
from soba.events import Event, RunFinished, TextDelta, ToolStarted
from soba.testing import ScriptedModel

def released_callback(event: soba.Event) -> None:
    assert_type(event.seq, int)
    assert_type(event.to_dict(), dict[str, Any])
    event.text  # type: ignore[union-attr]
    if event.type == "notice":
        assert_type(event.code, str)
    if event.type == "text-delta":  # type: ignore[comparison-overlap]
        pass

def is_event(thing: object) -> int:
    return thing.seq if isinstance(thing, soba.Event) else 0

async def main(session: soba.Session) -> None:
    await soba.arun("Go", on_event=released_callback, model=ScriptedModel("Hi"))
    await session.run("Go", on_event=lambda e: e.text if e.type == "message" else None)
    events: list[Event] = [event async for event in session.stream("Go")]
    async for event in soba.stream("Go"):
        if event.type == "text_delta":
            assert_type(event, TextDelta)
        if isinstance(event, soba.events.ToolStarted):
            assert_type(event, ToolStarted)
        match event:
            case RunFinished(result=result):
                assert_type(result, soba.Result)
        match event.type:
            case "tool_started":
                assert_type(event.arguments, dict[str, Any])
"""

# Mistakes that the check must find, so that a pass means something.
MISTAKES = """
```python
first = soba.run("Go", hub=URL, key=KEY, tools=[undefined])
```

```python
print(first.txt)
async for event in session.stream("Go"):
    print(event.text)
```

- In a list:

  ```python
  import soba.nothing
  soba.run("Go", usr="ann")
  ```
"""


def page_modules(text, prefix):
    """Yield a module's name and source for each example, with the page's line numbers.

    An example may use names from earlier ones on its page, and `await` outside a function.
    """
    defined_in = {}
    for found in re.finditer(r"(?ms)^ *```py(?:thon)?\n(.*?)^ *```", text):
        code, line = textwrap.dedent(found[1]), text.count("\n", 0, found.start(1))
        name, tree = f"{prefix}_{line}", ast.parse(code)
        used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        try:
            compile(code, name, "exec")
            symbols = symtable.symtable(code, name, "exec").get_symbols()
            wrapper = ""
        except SyntaxError:
            wrapper, code = "async def example() -> Any:", textwrap.indent(code, "    ")
            (function,) = symtable.symtable(f"{wrapper}\n{code}", name, "exec").get_children()[-1:]
            symbols = function.get_symbols()
        own = {one.get_name() for one in symbols if one.is_assigned() or one.is_imported()}
        prelude = [] if "soba" in own else ["import soba"]
        prelude += ["from typing import Any"] if wrapper else []
        for missing in sorted(used - own - {"soba"}):
            if missing in defined_in:
                prelude.append(f"from {defined_in[missing]} import {missing}")
            elif missing in PLACEHOLDERS:
                prelude.append(f"{missing}: '{PLACEHOLDERS[missing]}'")
        defined_in |= {} if wrapper else dict.fromkeys(own, name)
        yield name, "\n" * (line - 2) + f"{'; '.join(prelude)}\n{wrapper}\n{code}"


def module_name(path):
    return re.sub(r"\W", "_", str(path.relative_to(ROOT).with_suffix("")))


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_examples_pass_mypy_and_events_narrow(workspace):
    modules = {"narrowing": NARROWING, **dict(page_modules(MISTAKES, "mistakes"))}
    for page in PAGES:
        modules |= page_modules(page.read_text(), module_name(page))
    for program in (ROOT / "examples").rglob("*.py"):
        if "node_modules" not in program.parts:
            modules[module_name(program)] = program.read_text()
    assert len(modules) > 20
    for name, source in modules.items():
        (workspace / f"{name}.py").write_text(source)
    (workspace / "mypy.ini").write_text(CONFIG)
    command = [sys.executable, "-m", "mypy", "--cache-dir=/dev/null", "."]
    done = subprocess.run(command, capture_output=True, text=True)
    errors = [line for line in done.stdout.splitlines() if ": error:" in line]
    assert [line for line in errors if not line.startswith("mistakes")] == []
    found = {re.match(r"\w+\.py:(\d+):.*\[(.*)\]$", line).groups() for line in errors}
    expected = {("7", "attr-defined"), ("9", "union-attr")}
    assert found == expected | {("15", "import-untyped"), ("16", "call-arg")}, done.stderr


def test_the_package_is_marked_as_typed():
    """tests/installed.py checks that the wheel has each such file."""
    assert (Path(soba.__file__).parent / "py.typed").is_file()
