"""Who may read outside the workspace, and what nobody may open."""

import asyncio
import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from soba import Decision
from soba.config.loader import load
from soba.config.settings import Settings
from soba.core.errors import ToolError
from soba.core.protocols import ToolSpec
from soba.policy.permissions import Permissions
from soba.sandbox.workspace import Workspace
from soba.session.local import open_local
from soba.session.options import SessionOptions
from soba.tools.files.paths import closed_below, resolve_for_writing
from support.programs import lacking
from support.script import call
from support.subagents import define, task

OUTSIDE = "is outside the workspace"


def read(path):
    return call("read", path=str(path))


def write(path):
    return call("write", path=str(path), content="new")


@pytest.fixture
def outside(tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/file").write_text("text")
    return tmp_path / "other/file"


class AppTool:
    read_only = False

    def __init__(self, name):
        self.spec = ToolSpec(name, "An app's.", {"type": "object", "properties": {}})


def run_session(soba, script, **options):
    async def main():
        config = load(**soba.options())
        async with open_local(config, SessionOptions(**options)) as session:
            await session.run("Do the task", lambda event: None)

    soba.server.play(*script)
    asyncio.run(main())


@pytest.mark.parametrize("mode", ["auto", "read-only"])
def test_it_reads_unasked_but_never_writes(soba, outside, mode):
    edit = call("edit", path=str(outside), old="text", new="new")
    calls = [read(outside), read("../other"), read("../other/x"), write(outside), edit]
    text, listing, missing, *_ = soba.use(calls, overrides={"permissions": mode})
    assert (text, listing, outside.read_text()) == ("text", "file\n", "text")
    assert missing == f"../other/x does not exist. {outside.parent} holds: file"


@pytest.mark.parametrize(("mode", "backend"), [("ask", ""), ("auto", "none")])
def test_it_asks_where_a_command_would(soba, workspace, outside, monkeypatch, mode, backend):
    monkeypatch.setenv("SOBA_SANDBOX", backend)
    (workspace / "link").symlink_to(outside)
    (workspace / "own").write_text("own")
    asked, answers = [], [Decision(False), Decision(True), Decision(True, remember=True)]

    def approve(request):
        asked.append(request)
        return answers.pop(0)

    own, hidden, denied, missing, *together = soba.use(
        [read("own"), read("~/.ssh/id"), read("link")],
        read("../other/x"),
        [read(outside)] * 3,
        overrides={"permissions": mode},
        approve=approve,
    )
    assert (own, together, len(asked)) == ("own", ["text"] * 3, 3)
    assert "closed to tools" in hidden and "Denied" in denied and "holds" not in missing
    assert (asked[0].kind, json.loads(asked[0].subject)) == ("tool", {"path": str(outside)})
    assert asked[0].scope == "every read outside the workspace"


def test_a_link_made_during_the_question_is_not_followed(soba, home, outside):
    (home / ".netrc").write_text("password")

    def approve(request):
        outside.unlink()
        outside.symlink_to(home / ".netrc")
        return True

    (result,) = soba.use(read(outside), overrides={"permissions": "ask"}, approve=approve)
    assert "not a regular file" in result


@pytest.mark.parametrize("options", [{"tools": [AppTool("bash")]}, {"access": "write"}])
def test_an_apps_own_shell_or_a_hub_keeps_a_run_inside(soba, server, outside, options):
    run_session(soba, [[read(outside), read("/etc/passwd")], "Done."], **options)
    beside, system = server.tool_results()
    # The sandbox of a hub's run has nothing of the real /tmp but the workspace.
    assert OUTSIDE in system and (OUTSIDE in beside or "does not exist" in beside)


@pytest.mark.parametrize("tools", ["read", "read, bash", ""])
def test_a_child_run_needs_a_shell_of_its_own(soba, server, outside, tools):
    seen = []

    def answer(body):
        seen.append(body["messages"][-1]["content"])
        return "Read."

    define("child", tools=tools)
    run_session(soba, [task(agent="child"), read(outside), answer, read(outside), "Done."])
    assert OUTSIDE in seen[0] if tools == "read" else seen == ["text"]
    assert server.tool_results()[-1] == "text"


@pytest.mark.parametrize(
    "options", [{}, {"overrides": {"permissions": "full"}}, {"add_dirs": ["/proc", "/dev"]}]
)
def test_system_folders_are_never_opened(soba, workspace, options):
    (workspace / "own").write_text("own")
    (workspace / "link").symlink_to("/proc/self")
    paths = ["/proc/self/status", "link/status", "/proc/self/cwd/own", "//usr/../proc", "/PROC"]
    paths += ["/sys/kernel", "/dev/null", "/dev/fd/0", "/dev/shm", "/run"]
    calls = [*map(read, paths), write("link/cwd/new"), write("/dev/null")]
    calls.append(call("edit", path="link/cwd/own", old="own", new="new"))
    results = soba.use(calls, **options)
    assert ["the file tools never open" in result for result in results] == [True] * len(calls)


def test_the_sessions_own_folders_are_open_even_in_a_system_folder(soba, monkeypatch):
    if not os.access("/dev/shm", os.W_OK):
        lacking("/dev/shm is not writable")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        (root := Path(name) / "project").mkdir()
        (root.parent / "beside").write_text("beside")
        monkeypatch.setattr(tempfile, "tempdir", name)
        paths = ["a", "$TMPDIR/b"]
        calls = [*map(write, paths), *map(read, paths), read("../beside"), read("..")]
        _, _, *texts, beside, above = soba.use(calls, workspace=root)
    assert texts == ["new", "new"] and "never open" in beside and "never open" in above


@pytest.mark.slow
def test_another_mount_of_proc_is_closed_too(soba, server, workspace):
    (mount := workspace / "a chroot").mkdir()
    server.play(read("a chroot/self/status"), "Done.")
    wrapper = ["bwrap", "--dev-bind", "/", "/", "--unshare-pid", "--proc", mount]
    command = [*wrapper, "soba", *soba.flags, "--permissions", "full", "Read it"]
    subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    assert "never open" in server.tool_results()[0]


def test_a_walk_leaves_out_what_is_closed(tmp_path, workspace, home):
    folders = Workspace(root=workspace, temp=tmp_path / "tmp", hidden=(home / ".ssh",))
    permissions = Permissions(folders, Settings(), has_shell=True)
    system = {Path(name) for name in ("proc", "sys", "dev", "run")}
    hidden = (home / ".ssh").relative_to("/")
    assert set(closed_below(Path("/"), permissions)) >= {*system, Path("tmp"), hidden}
    assert closed_below(home, permissions) == [Path(".ssh")]
    permissions.mode = "full"
    assert set(closed_below(Path("/"), permissions)) & {*system, Path("tmp"), hidden} == system


def test_away_from_closed_folders_a_path_resolves_as_realpath_does(tmp_path, workspace):
    (workspace / "a/b").mkdir(parents=True)
    (workspace / "file").touch()
    for name, target in {"up": "..", "a/up": "../a/b", "abs": workspace / "a", "no": "x/y"}.items():
        (workspace / name).symlink_to(target)
    (workspace / "loop").symlink_to("loop")
    permissions = Permissions(Workspace(workspace, tmp_path), Settings(permissions="full"))

    @given(st.lists(st.sampled_from(["a", "b", "file", "up", "abs", "no", "..", ".", ""])))
    def check(names):
        path = "/".join([".", *names])
        assert str(resolve_for_writing(path, permissions)) == os.path.realpath(workspace / path)

    check()
    with pytest.raises(ToolError, match="loop of symbolic links"):
        resolve_for_writing("loop/a", permissions)
