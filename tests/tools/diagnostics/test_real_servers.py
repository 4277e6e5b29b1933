"""ty and typescript-language-server, in the real sandbox."""

import asyncio
import re
from pathlib import Path

import pytest

from support.diagnostics import changing, create, edit, reports, write
from support.programs import need
from support.script import bash

pytestmark = pytest.mark.slow


@pytest.fixture
def python():
    need("ty")
    server = {"command": "ty", "args": ["server"], "extensions": [".py"]}
    return {"languageServers": {"python": server}}


@pytest.fixture
def typescript():
    need(command := "typescript-language-server")
    create({"tsconfig.json": '{"compilerOptions": {"strict": true, "lib": ["es5"], "types": []}}'})
    server = {"command": command, "args": ["--stdio"], "extensions": [".ts"]}
    return {"languageServers": {"typescript": server}}


def places(report):
    """Where a report's errors are. It must hold nothing else."""
    return [
        re.match(r"\S+:\d+:\d+|.*", line)[0]
        for line in report.splitlines()
        if line != "New errors:"
    ]


def test_python(soba, python, patient):
    create(
        {
            "lib.py": "def area(side: int) -> int:\n    return side\n",
            "app.py": "from lib import area\n\nold_mistake\narea(1)\n",
        }
    )
    results = soba.use(
        edit("lib.py", "side: int) -> int", "side: str) -> str"),
        edit("app.py", "old_mistake", "x = 1\n\nold_mistake"),
        edit("app.py", "x = 1", 'x = "😀", old_mistake'),
        write("new.py", "type X = int\ndef f(:\n"),
        bash("echo 'def made() -> int: return 1' > made.py; echo 'more = 1; typo' >> lib.py"),
        edit("app.py", "area(1)", "from made import made\nfrom lib import more\nmade(more)"),
        bash("echo 'def made(n: int) -> int: return n' > made.py"),
        edit("app.py", "made(more)", "made(more)\nmade(2)\nmade()"),
        overrides=python,
    )
    found = [places(report) for report in reports(results)]
    assert found[:3] == [["app.py:4:6"], [], ["app.py:3:10"]]
    assert "Expected `str`" in results[0]
    assert "new.py:2:7" in found[3] and "Python 3" not in results[3].split("new.py:2:7")[1]
    assert found[4:] == [[], ["app.py:8:6"], [], ["app.py:10:1"]]


def test_a_python_package_that_a_command_installs_is_found(soba, python, patient):
    create({"app.py": "x = 1\n"})
    results = soba.use(
        bash("python -m venv --without-pip .venv"),
        edit("app.py", "x = 1", "import first"),
        bash("cd .venv/lib/*/site-packages && mkdir second && touch second/__init__.py"),
        edit("app.py", "import first", "import second"),
        overrides=python,
    )
    assert [places(report) for report in reports(results)] == [[], ["app.py:1:8"], [], []]


def test_of_many_importers_those_that_use_what_changed_are_checked(soba, python, patient):
    create({f"app{n}.py": "import lib\ndef f(): lib.kept()\n" for n in range(30)})
    create({"lib.py": "def kept(): ...\ndef area(): ...\n", "z/z.py": "import lib\nlib.area()\n"})
    [report] = reports(soba.use(edit("lib.py", "area", "size"), overrides=python))
    assert places(report) == ["z/z.py:2:1", "[Some files that may import it were not checked.]"]


def test_typescript(soba, typescript, patient):
    create(
        {
            "lib.ts": "export function area(side: number) { return side }\n",
            "app.ts": 'import { area } from "./lib"\n\noldMistake\narea(1)\n',
        }
    )
    results = soba.use(
        edit("lib.ts", "side: number", "side: string"),
        edit("app.ts", "oldMistake", "let x = 1\n\noldMistake"),
        edit("app.ts", "let x = 1", 'let x = ["😀", oldMistake]'),
        write("new.ts", "export const y = ;\n"),
        bash("echo 'export const made = 1' > made.ts; echo 'export let more = typo' >> lib.ts"),
        edit(
            "app.ts", "area(1)", 'import {made} from "./made"\nimport {more} from "./lib"\nmade()'
        ),
        overrides=typescript,
    )
    found = [places(report) for report in reports(results)]
    assert found == [["app.ts:4:6"], [], ["app.ts:3:15"], ["new.ts:1:18"], [], ["app.ts:8:1"]]
    assert results[0].endswith("parameter of type 'string'. [TS2345]")


@pytest.mark.parametrize(
    ("language", "extension", "library", "user", "column"),
    [
        ("python", "py", "x = old_mistake\n", "from {} import x\n", 6),
        ("typescript", "ts", "export let x = oldMistake\n", 'import {{x}} from "./{}"\n', 17),
    ],
    ids=["python", "typescript"],
)
def test_moving_and_deleting_break_only_the_importers(
    request, patient, language, extension, library, user, column
):
    old, new, app, other = (f"{name}.{extension}" for name in ("old", "new", "app", "other"))
    create({old: library, app: user.format("old"), other: user.format("old")})

    async def patches():
        async with changing(request.getfixturevalue(language)) as change:
            moved = await change({old: None, new: library, app: user.format("new")}, {new: old})
            return places(moved), places(await change({new: None}))

    assert asyncio.run(patches()) == ([f"{other}:1:{column}"], [f"{app}:1:{column}"])


def test_a_cold_server_is_used_once_it_has_loaded(typescript):
    create({"a.ts": (text := "oldMistake\n")})

    async def edits():
        async with changing(typescript) as change:
            n, report = 0, "[Not checked"
            while report.startswith("[Not checked"):
                await asyncio.sleep(0.2)
                report = await change({"a.ts": text + "newMistake\n" * (n := n + 1)})
            return n, report

    n, report = asyncio.run(edits())
    assert re.findall(r"a\.ts:(\d+)", report) == [str(n + 1)]


@pytest.mark.parametrize(
    ("language", "extension", "user", "module"),
    [
        ("python", "py", "from made import x\n", "{} = 1"),
        ("typescript", "ts", 'import {x} from "./made"\n', "export let {} = 1"),
    ],
    ids=["python", "typescript"],
)
def test_what_a_command_broke_a_moment_ago_is_not_new(
    request, patient, language, extension, user, module
):
    app, made = f"app.{extension}", Path(f"made.{extension}")
    create({app: user})

    async def edits():
        found = []
        async with changing(request.getfixturevalue(language)) as change:
            for n, name in enumerate([None, "y", "x", None, "x", "y", None], 1):
                made.write_text(module.format(name)) if name else made.unlink(missing_ok=True)
                found.append(await change({app: user + "\n" * n}))
        return found

    assert asyncio.run(edits()) == [""] * 7
