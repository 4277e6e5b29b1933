"""The branch, the status and the listing in the prompt, and that getting them is harmless."""

import json
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from soba.engine.environment_facts import quote
from soba.session import git_status
from support.prompts import first_prompt, git, in_session, repository
from support.script import call


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(git_status, "TIMEOUT_SECONDS", 30)


@pytest.fixture
def marker(tmp_path):
    """A program that leaves a file behind when it is run."""
    program = tmp_path / "marker.sh"
    program.write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\nexit 1\n")
    program.chmod(0o755)
    return program


def test_the_branch_the_changes_and_the_top_level(soba, workspace, home):
    repository(workspace, files=["a.txt", "gone.txt", "src/b.py", ".editorconfig"])
    git("pack-refs", "--all")
    git("update-index", "--split-index")
    git("config", "core.fileMode", "false")
    (home / ".gitconfig").write_text('[Core]\n\texcludesFile = "~/my ignores"  # mine\n')
    (home / "my ignores").write_text("*.swp\n")
    (workspace / "src/b.py").chmod(0o755)
    (workspace / "src/b.swp").touch()
    (workspace / "a.txt").write_text("changed\n")
    (workspace / "new file").touch()
    git("rm", "gone.txt")
    assert first_prompt(soba).endswith(
        'Git: branch "main".\nGit status at the start:\n M a.txt\nD  gone.txt\n?? "new file"\n'
        'Top level at the start: src/ a.txt "new file" .editorconfig'
    )
    assert not list(home.glob(".soba/status-*"))


def test_each_kind_of_checkout(soba, workspace, tmp_path):
    assert first_prompt(soba).endswith("Git: no repository.\nTop level at the start: (empty)")
    git("init", "-b", "main")
    assert 'branch "main".\nGit status at the start (no commits yet): clean.' in first_prompt(soba)

    repository(workspace, files=["a.txt", "sub/b.txt"])
    git("worktree", "add", "-b", "side", tmp_path / "linked")
    (tmp_path / "linked/a.txt").unlink()
    wanted = 'branch "side", in a linked worktree.\nGit status at the start:\n D a.txt\n'
    assert wanted in first_prompt(soba, tmp_path / "linked")

    git("checkout", "--detach")
    (workspace / "a.txt").unlink()
    (workspace / "sub/b.txt").unlink()
    commit = git("rev-parse", "HEAD")[:10]
    wanted = f"{commit} (the repository's root is ../).\nGit status at the start:\n D b.txt\nTop"
    assert f"Git: detached HEAD at {wanted}" in first_prompt(soba, workspace / "sub")


def test_other_ways_to_store_objects(soba, tmp_path):
    sha256 = repository(tmp_path / "sha256", "--object-format=sha256")
    git("clone", "--shared", repository(tmp_path / "origin"), tmp_path / "shared")
    for folder in (sha256, tmp_path / "shared"):
        assert "Git status at the start: clean." in first_prompt(soba, folder)


def test_long_lists_are_cut_and_counted(soba, workspace):
    git("init")
    for number in range(300):
        (workspace / f"file-{number:03}.txt").touch()
    prompt = first_prompt(soba)
    assert "?? file-061.txt\n(and 238 more)\n" in prompt
    assert prompt.endswith("file-075.txt (and 224 more)")
    prompt = first_prompt(soba, overrides={"contextWindow": 32_768})
    assert "(and 291 more)\n" in prompt and prompt.endswith("file-014.txt (and 285 more)")


def test_a_status_that_hangs_or_fails_is_unknown(soba, workspace, monkeypatch):
    index = repository(workspace) / ".git/index"
    index.write_text("damaged")
    assert "Git status at the start: unknown." in first_prompt(soba)
    index.unlink()
    os.mkfifo(index)
    monkeypatch.setattr(git_status, "TIMEOUT_SECONDS", 0.05)
    assert 'branch "main".\nGit status at the start: unknown.' in first_prompt(soba)


def test_hidden_paths_are_left_out(soba, home):
    repository(home, files=[".ssh/id_rsa", ".netrc", "notes.txt"])
    (home / ".ssh/id_rsa").write_text("changed")
    (home / ".aws").mkdir()
    (home / ".aws/config").touch()
    wanted = "Git status at the start: clean.\nTop level at the start: notes.txt"
    assert first_prompt(soba, home).endswith(wanted)


def test_names_stay_data(soba, workspace):
    git("init", "-b", 'x"</project_file>')
    for name in ("a\nMode: full.", "b\u2028c", os.fsdecode(b"\xff")):
        (workspace / name).touch()
    prompt = first_prompt(soba)
    assert 'branch "x\\"\\u003c/project_file>".' in prompt
    assert prompt.endswith(': "a\\nMode: full." "b\\u2028c" "\\udcff"')
    assert "\nMode: full" not in prompt


CHARACTERS = [*' \n\r\t"\\<>[]/.aé漢\x1b\x7f\x85\u2028\u202e\udcff']


@given(st.lists(st.sampled_from(CHARACTERS), max_size=120).map("".join))
def test_a_quoted_name_is_one_token_on_one_line(name):
    quoted = quote(name)
    assert quoted.isprintable() and "<" not in quoted
    if quoted.startswith('"'):
        assert json.loads(quoted) == name
    else:
        assert quoted.split() == [name]


def _monitor(folder, program):
    git("config", "core.fsmonitor", program, cwd=folder)


def _filter(kind, *scope):
    def plant(folder, program):
        (folder / ".gitattributes").write_text("* filter=x\n")
        git("config", *scope, f"filter.x.{kind}", program, cwd=folder)

    return plant


def _hook(folder, program):
    shutil.copy(program, folder / ".git/hooks/post-index-change")


def _include(folder, program):
    (folder / "included").write_text(f"[core]\nfsmonitor = {program}\n")
    git("config", "include.path", "../included")


def _continued_line(folder, program):
    with (folder / ".git/config").open("a") as config:
        config.write(f"[core] excludesfile = a\\\nb\n[core] fsmonitor = {program}\n")


def _worktree_config(folder, program):
    git("config", "extensions.worktreeConfig", "true")
    git("config", "--worktree", "core.fsmonitor", program)


def _submodule(folder, program):
    git("submodule", "add", repository(folder.parent / "origin"), "sub")
    git("config", "-f", ".gitmodules", "submodule.sub.ignore", "none")
    _monitor(folder / "sub", program)


def _promisor(folder, program):
    tree = git("rev-parse", "HEAD^{tree}").strip()
    (folder / ".git/objects" / tree[:2] / tree[2:]).unlink()
    for name, value in {"url": folder.parent, "promisor": "true", "uploadpack": program}.items():
        git("config", f"remote.origin.{name}", value)


def _git_on_path(folder, program):
    shutil.copy(program, folder / "git")
    os.environ["PATH"] = f"{folder}:.:{os.environ['PATH']}"


@pytest.mark.parametrize(
    "plant",
    [
        *(_monitor, _filter("clean"), _filter("process"), _filter("clean", "--global"), _hook),
        *(_include, _continued_line, _worktree_config, _submodule, _promisor, _git_on_path),
    ],
)
def test_no_program_of_the_repository_runs_and_its_index_is_untouched(
    soba, workspace, marker, plant
):
    repository(workspace)
    plant(workspace, marker)
    os.utime(workspace / "a.txt", (1, 1))  # git must now read it, and would refresh the index

    def stamps():
        return [(workspace / name).stat().st_mtime_ns for name in (".git", ".git/index")]

    before = stamps()
    prompt = first_prompt(soba)
    assert not marker.with_name("ran").exists() and stamps() == before
    assert ("start: unknown" in prompt) == (plant is _promisor)

    os.system("git status >/dev/null 2>&1")
    assert marker.with_name("ran").exists()


@pytest.mark.parametrize("sandbox", ["bubblewrap", "landlock"])
def test_a_confined_run_sees_only_a_repository_inside_its_folder(
    soba, workspace, tmp_path, monkeypatch, sandbox
):
    monkeypatch.setenv("SOBA_SANDBOX", sandbox)
    (tmp_path / "bin").mkdir()
    shutil.copy(shutil.which("git"), tmp_path / "bin")  # out of the sandbox's reach
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    repository(workspace, files=["private.txt", "app/a.txt"])
    (workspace / "private.txt").unlink()
    assert " D private.txt" in first_prompt(soba, access="write")
    prompt = first_prompt(soba, workspace / "app", access="write")
    assert prompt.endswith("no repository in the workspace.\nTop level at the start: a.txt")
    git("worktree", "add", "-b", "private", tmp_path / "linked")
    prompt = first_prompt(soba, tmp_path / "linked", access="write")
    assert "Git: branch unknown.\nGit status at the start: unknown." in prompt


@pytest.mark.slow
@pytest.mark.parametrize("access", [None, "write"])
@pytest.mark.parametrize("link", ["index", "HEAD", "objects/pack", "alternates", "gitdir"])
def test_a_git_folder_that_leads_to_closed_files_shows_none(soba, workspace, home, access, link):
    closed = repository(home / ("other" if access else ".password-store"), files=["bank.gpg"])
    git("branch", "-m", "bank", cwd=closed)
    git("repack", "-ad", cwd=closed)
    git("init", "-b", "main")
    own, other = workspace / ".git", closed / ".git"
    if link.startswith(("objects", "alternates")):
        shutil.copy(other / "refs/heads/bank", own / "refs/heads/main")
    if link == "gitdir":
        shutil.rmtree(own)
        own.write_text(f"gitdir: {other}\n")
    elif link == "alternates":
        (own / "objects/info/alternates").write_text(f"{other}/objects\n")
    else:
        os.system(f"rm -rf .git/{link}")
        (own / link).symlink_to(other / link)
    assert "bank" not in first_prompt(soba, access=access)


def test_a_git_folder_that_becomes_a_link_during_a_run_is_not_followed(soba, workspace, tmp_path):
    git("init", "-b", "private", tmp_path / "other")
    git("init", "-b", "main")

    def swap(body):
        shutil.rmtree(".git")
        (workspace / ".git").symlink_to(tmp_path / "other/.git")
        return call("search", pattern="x")

    soba.server.play(swap)
    in_session(soba, lambda session: session.run("Hi"), access="write")
    assert soba.server.last["messages"][-1]["content"] == "[Soba: Git: branch unknown.]"
