"""A subfolder's instructions, and rules with `paths`, arrive when a tool first touches them."""

import asyncio
from itertools import pairwise
from pathlib import Path

import pytest

from soba.config.loader import load
from soba.session.local import open_local
from soba.session.options import SessionOptions
from support.command import configure, defining, notices
from support.instructions import marks, write
from support.script import bash, call
from support.subagents import task


@pytest.fixture(autouse=True)
def project(workspace):
    write(
        {
            "pkg/AGENTS.md": "MARK-pkg @../shared.md",
            "shared.md": "MARK-shared",
            "pkg/api/CLAUDE.md": "MARK-api @../AGENTS.md",
            "pkg/api/a.py": "old\n",
            "other/AGENTS.md": "MARK-other",
        }
    )


ALL = ["pkg", "shared", "api"]
READ = {"path": "pkg/api/a.py"}


def in_session(soba, work, **options):
    async def main():
        config = load(overrides=soba.options()["overrides"])
        async with open_local(config, SessionOptions(**options)) as session:
            return await work(session)

    return asyncio.run(main())


@pytest.mark.parametrize(
    "step",
    [
        call("read", file_path="pkg/api/a.py"),
        call("read", path="pkg/api"),
        call("write", path="pkg/api/new/b.py", content=""),
        call("edit", path="pkg/api/a.py", old="old", new="new"),
        call("search", pattern="old", path="pkg/api"),
        call("apply_patch", patch="*** Begin Patch\n*** Add File: pkg/api/b\n+b\n*** End Patch"),
        bash("cd pkg && wc -l api/*.py; cat <<E\nit's other things\nE"),
        bash("d=pk; touch ${d}g/api/b"),
    ],
    ids=lambda step: step.name,
)
def test_a_touch_appends_the_folders_files_once(soba, server, step):
    edit_tool = "apply_patch" if step.name == "apply_patch" else "edit"
    soba.use(step, call("read", **READ), overrides=defining(server.provider(editTool=edit_tool)))
    requests = [request["messages"] for request in server.requests]
    assert [marks(messages) for messages in requests] == [[], ALL, ALL]
    assert marks(requests[1][-1]) == ALL and requests[1][-1]["role"] == "user"
    assert all(later[: len(earlier)] == earlier for earlier, later in pairwise(requests))


def test_a_rule_waits_for_a_file_that_matches(soba, server):
    patterns = {
        "anywhere": '"*.py"',
        "braces": '\n  - "docs/**"\n  - "pkg/**/*.{py,pyi}"',
        "commas": "docs/*, pkg/api/*",
        "folder": '[pkg, "\\ud800"]',
        "shallow": '"pkg/*.py"',
        "excluded": '["**/*.py", "!pkg/api/**"]',
        "faulty": "{a: b}",
    }
    write({f".claude/rules/{k}.md": f"---\npaths: {v}\n---\nMARK-{k}" for k, v in patterns.items()})
    write({"pkg/.claude/rules/own.md": "---\npaths: api/*.py\n---\nMARK-own"})
    steps = call("read", path="pkg/api"), call("read", **READ), call("read", **READ)
    [warning] = notices(soba.events(*steps, "Done."), "instructions")
    assert "faulty.md are left out: its `paths` must be a list of patterns" in warning
    matched = [*ALL, "anywhere", "braces", "commas", "folder", "own"]
    assert [marks(request) for request in server.requests] == [[], ALL, matched, matched]


def test_what_is_private_outside_or_a_dependencys_is_not_loaded(soba, server, home):
    configure(denyPaths=["closed/", "pkg/api/CLAUDE.md"])
    folders = ("closed", "node_modules/x", "~/elsewhere")
    write({f"{folder}/AGENTS.md": "MARK-no" for folder in folders})
    write({"link": home / "elsewhere", "linked/AGENTS.md": home / "elsewhere/AGENTS.md"})
    paths = (*folders, "link", "linked", "pkg/api", "a\0b", "x" * 5000, 7)
    soba.use([call("read", path=path) for path in paths])
    assert marks(server.last) == ["pkg", "shared"]


def test_they_have_a_budget_and_the_model_is_told_what_it_lacks(soba, server):
    write({"pkg/api/CLAUDE.md": "MARK-api " + "word " * 1000})
    steps = call("read", **READ), call("read", path="other"), "Done."
    events = soba.events(*steps, overrides={"contextWindow": 8192})
    assert marks(server.last) == ["api"]
    assert "its first 2048 bytes" in notices(events, "instructions")[2]
    assert server.last["messages"][-1]["content"].endswith('your task: "other/AGENTS.md"]')


def test_they_outlast_compaction_and_resuming(soba, server):
    async def first(session):
        server.play(call("read", **READ), "word " * 3000, "word " * 3000, "Notes.", "Done.")
        await session.run("One")
        await session.run("Two")
        await session.compact()
        assert session.capsule and marks([m.text for m in session.messages]) == []
        await session.run("Three")
        assert marks(server.last) == ALL
        server.otherwise = "word " * 3000
        await session.run("Four")
        await session.compact()
        return session.id

    async def resumed(session):
        await session.run("Again")
        return [file.path for file in session.report_setup().files]

    saved = in_session(soba, first)
    for _ in range(2):
        files = in_session(soba, resumed, resume=saved)
        assert files == ["pkg/AGENTS.md", "shared.md", "pkg/api/CLAUDE.md"]
        assert marks(server.last) == ALL


def test_a_resumed_session_is_told_of_a_changed_or_deleted_file(soba, server):
    saved = soba.run(call("read", **READ), "Done.").session_id
    Path("pkg/AGENTS.md").write_text("MARK-new @../shared.md")
    Path("pkg/api/CLAUDE.md").unlink()
    for _ in range(2):
        soba.run("Done.", session=saved)
        assert marks(server.last) == [*ALL, "new"]
    told = "[Soba: Disregard what you were told of pkg/AGENTS.md, pkg/api/CLAUDE.md.]"
    assert str(server.last).count(told) == 1


def test_a_child_run_gets_those_of_the_files_that_it_touches(soba, server):
    soba.run(call("read", **READ), task(), call("read", path="other"), "Seen.", "End.")
    assert [marks(request) for request in server.requests] == [[], ALL, [], ["other"], ALL]


def test_a_run_from_a_hub_gets_only_the_projects_files_in_its_folder(soba, server, workspace):
    write({"~/.soba/AGENTS.md": "MARK-user", "CLAUDE.local.md": "MARK-local"})
    write({"../.git/HEAD": "", "../AGENTS.md": "MARK-above", "AGENTS.md": "MARK-own @../AGENTS.md"})
    server.play(call("read", **READ), "Done.")
    in_session(soba, lambda session: session.run("Go"), access="read")
    assert marks(server.last) == ["own", *ALL]


def test_compaction_in_a_small_window_leaves_room_for_them(soba, server):
    write({"AGENTS.md": "rule " * 9000, "other/AGENTS.md": "MARK-other " + "word " * 9000})
    write({f"other/{n}": f"line {n}\n" * 150 for n in range(6)})
    steps = iter([*(call("read", path=f"other/{n}") for n in range(6)), "Done."])
    server.play(*[lambda body: next(steps) if body.get("tools") else "Notes. " * 300] * 20)
    assert soba.run(overrides={"contextWindow": 8192}).status == "completed"
    turns = [request for request in server.requests if request.get("tools")]
    assert [marks(request) for request in turns] == [[], *[["other"]] * 6]
    assert "replaced by this record" in str(turns[-1])
