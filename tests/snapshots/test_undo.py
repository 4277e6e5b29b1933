import asyncio
import json
import os
import stat
import subprocess
import time
from pathlib import Path

import pytest

from soba import SobaError, open_session
from soba.config.loader import load
from soba.sandbox.workspace import Workspace
from soba.snapshots import scanner
from soba.snapshots.patch import diff
from soba.snapshots.repository import snapshot_repository
from soba.snapshots.tracker import ChangeTracker
from soba.snapshots.undo import undo as undo_run
from support.command import cli, full_disk, notices, write_json
from support.programs import need
from support.script import bash, call


def git(*arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    return subprocess.check_output([need("git"), *identity, *arguments], text=True)


def state(folder):
    """Every file and link, with its bytes and its mode."""
    return {
        str(path.relative_to(folder)): os.readlink(path)
        if path.is_symlink()
        else (path.read_bytes(), stat.S_IMODE(path.stat().st_mode))
        for path in folder.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def write(path, content="new"):
    return [call("read", path=path), call("write", path=path, content=content)]


def undo(**options):
    return asyncio.run(undo_run(snapshot_repository(load(Path.cwd())), **options))


def sh(script):
    """Set a scene, long enough ago for a file system's clock to tell."""
    subprocess.run(["bash", "-ec", script], check=True)
    time.sleep(0.05)


def kill_during(soba, script, *flags):
    soba.server.play(bash(f"{script}; echo begun; sleep 100"))
    command = ["soba", *soba.flags, *flags, "--json", "task"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        while json.loads(process.stdout.readline())["type"] != "tool_output":
            pass
        process.kill()


@pytest.fixture
def project(workspace):
    (workspace / "src/deep").mkdir(parents=True)
    for name in ("a.txt", "b.txt", "src/deep/c.txt", "run.sh", "naïve *.txt", "private"):
        (workspace / name).write_bytes(f"{name}\r\nline\n".encode())
    (workspace / "run.sh").chmod(0o755)
    (workspace / "private").chmod(0o600)
    (workspace / "link").symlink_to("a.txt")
    (workspace / ".gitattributes").write_text("* text=auto eol=lf\n")
    (workspace / ".gitignore").write_text(".env\nbuild/\n")
    (workspace / ".env").write_text("SECRET=1")
    return workspace


@pytest.mark.parametrize("repository", [False, True])
def test_undo_puts_back_what_the_tools_and_the_shell_did(soba, project, repository):
    if repository:
        git("init", "-q")
        git("add", "a.txt")
        git("commit", "-qm", "First")
        git("add", "b.txt")
    before = state(project)
    result = soba.run(
        write("a.txt"),
        write("new/inner/file.txt"),
        bash("rm -r src link naïve*; mv b.txt moved.txt; chmod -x run.sh; echo x >> private"),
        bash(r"printf x > $(printf 'bad\377name'); ln -s /etc src"),
        "Done.",
    )
    assert len(result.changed) == 11 and "src/deep/c.txt" in result.changed
    assert "+new" in cli("runs", "diff", errors="replace").stdout
    done = cli("undo")
    assert done.returncode == 0, done.stderr
    assert state(project) == before  # the repository's own files among them
    assert not (project / "new").exists()
    assert "No run has changes left" in cli("undo").stderr


def test_a_file_and_a_folder_that_changed_places(soba, project):
    before = state(project)
    soba.use(bash("rm a.txt; mkdir a.txt; echo x > a.txt/in; rm -r src; echo x > src"))
    assert cli("undo").returncode == 0
    assert state(project) == before


def test_a_nested_repository_is_covered(soba, project):
    git("init", "-q", "src")
    git("-C", "src", "add", ".")
    git("-C", "src", "commit", "-qm", "First")
    before = state(project)
    assert soba.run(bash("echo x > src/deep/c.txt"), "Done.").changed == ("src/deep/c.txt",)
    cli("undo")
    assert state(project) == before


def test_runs_are_undone_one_by_one_and_the_model_is_told(soba, server, project):
    first = soba.run(write("a.txt", "one"), "Done.")
    soba.run(write("a.txt", "two"), "Done.", session=first.session_id)
    soba.run(bash("ls"), "Nothing to do.")
    cli("undo")
    assert (project / "a.txt").read_text() == "one"
    cli("undo")
    assert (project / "a.txt").read_text().startswith("a.txt")
    soba.run("Ok.", session=first.session_id)
    assert "has undone" in server.last["messages"][-2]["content"]


def test_an_open_session_is_told_once_and_a_run_at_work_is_not_undone(soba, server, project):
    refused = []

    def midway(event):
        if event.type == "tool_finished" and event.name == "write":
            refused.append(cli("undo").stderr)

    async def converse():
        async with open_session(**soba.options()) as session:
            server.play(write("a.txt"), "Done.", "Ok.", "Ok.")
            await session.run("Write", on_event=midway)
            assert "a run is at work" in refused[0] and (project / "a.txt").read_text() == "new"
            assert cli("undo").returncode == 0
            await session.run("Next")
            await session.run("Last")

    asyncio.run(converse())
    said = [one["content"] for one in server.last["messages"] if one["role"] == "user"]
    note = "[The user has undone an earlier run's changes to: a.txt.]"
    assert said == ["Write", note, "Next", "Last"]


def test_the_session_that_undoes_anothers_run_is_told_too(soba, server, project):
    soba.run(write("a.txt"), "Done.")
    other = soba.run("Seen.")
    undo(by=other.session_id)
    soba.run("Ok.", session=other.session_id)
    assert "has undone" in server.last["messages"][-2]["content"]


def test_a_subfolder_of_a_linked_work_tree_ignores_what_git_does(soba, project, tmp_path):
    (project / ".gitignore").write_text("src/dist/\n/*/gen.*\n!/src/gen.kept\n/top\nsrc/**/*.o\n")
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "First")
    git("worktree", "add", "-q", tmp_path / "linked")
    (project / ".git/info/exclude").write_text("*.mine\n")
    script = "mkdir dist; touch dist/a gen.c gen.kept top deep/a.o deep/gen.c a.mine"
    result = soba.run(bash(script), "Done.", workspace=tmp_path / "linked/src")
    assert sorted(result.changed) == ["deep/gen.c", "gen.kept", "top"]


def test_a_later_edit_is_not_overwritten_and_force_keeps_a_copy(soba, project, home):
    soba.use(write("a.txt"), write("b.txt"))
    (project / "a.txt").write_text("the user's")
    edited = state(project)
    refused = cli("undo")
    assert refused.returncode == 1 and "a.txt" in refused.stderr and state(project) == edited
    assert cli("undo", "--force").returncode == 0
    assert (project / "a.txt").read_text().startswith("a.txt")
    assert [p.read_text() for p in (home / ".soba").rglob("a.txt")] == ["the user's"]


def test_what_the_user_edits_during_a_run_is_not_the_runs(soba, project):
    def meanwhile(body):
        (project / "b.txt").write_text("between steps")
        return bash("echo x > a.txt")

    def approve(request):
        (project / "mine.txt").write_text(request.subject)
        return True

    result = soba.run(
        write("new.txt"), meanwhile, "Done.", overrides={"permissions": "ask"}, approve=approve
    )
    assert result.changed == ("new.txt", "a.txt")
    cli("undo")
    assert (project / "b.txt").read_text() == "between steps" and (project / "mine.txt").exists()


def test_an_edit_between_two_of_the_runs_own_is_not_lost_silently(soba, project):
    def meanwhile(body):
        (project / "a.txt").write_text("the user's\n")
        return bash("echo more >> a.txt")

    soba.use(write("a.txt"), meanwhile)
    assert cli("undo").returncode == 1


def test_ignored_and_large_files_are_outside_the_snapshot(soba, project):
    with (project / "large").open("wb") as large:
        large.truncate(17 << 20)
    result = soba.run(
        bash("mkdir build __pycache__; touch build/x __pycache__/y; sleep 0.05"),
        bash("rm .gitignore; echo small > large"),
        "Done.",
    )
    assert result.changed == (".gitignore", "large")
    assert "Not put back, as outside the snapshot: large." in cli("undo").stdout
    assert (project / ".env").read_text() == "SECRET=1" and (project / "large").exists()


def test_a_run_that_only_looks_takes_no_snapshot(soba, project, home):
    soba.use(
        call("read", path="a.txt"), bash("ls -la && git status | head; grep -r x . 2>/dev/null")
    )
    assert not (home / ".soba/snapshots").exists()


@pytest.mark.parametrize(
    "command", ["echo x > a.txt", "find . -name a.txt -delete", "ls $(rm a.txt)"]
)
def test_a_command_that_seems_to_look_is_still_covered(soba, project, command):
    assert soba.run(bash(command), "Done.").changed == ("a.txt",)


def test_the_receipt_counts_only_commands_after_the_last_lasting_change(soba, server, project):
    result = soba.run(
        bash("exit 1"),
        bash("sed -i s/line/LINE/ a.txt"),
        bash("grep -q LINE a.txt"),
        write("scratch.py"),
        bash("rm scratch.py"),
        "Done.",
    )
    assert result.changed == ("a.txt",)
    assert [check.command for check in result.checks] == ["grep -q LINE a.txt", "rm scratch.py"]
    server.play(bash("touch made"), "All tests pass.")
    assert "Not checked" in soba("task").stderr


def test_an_interrupted_or_background_command_is_covered(soba, project):
    before = state(project)
    result = soba.run(bash("rm a.txt; sleep 100"), overrides={"maxRunMinutes": 0.03})
    assert (result.status, result.changed) == ("limit", ("a.txt",))
    wait = bash("until test -e late; do sleep 0.05; done")
    assert soba.run(bash("sleep 0.2; touch late", background=True), wait, "Done.").changed == (
        "late",
    )
    undo(force=True)
    undo()
    assert state(project) == before


def test_after_a_kill_undo_needs_force(soba, project):
    before = state(project)
    kill_during(soba, "rm a.txt")
    assert cli("undo").returncode == 1
    assert cli("undo", "--force").returncode == 0 and state(project) == before


def test_undo_never_writes_through_a_link(soba, project, home):
    soba.use(bash("rm -r src"))
    (project / "src").symlink_to(home)
    assert cli("undo", "--force").returncode == 1
    assert not (home / "deep").exists()


def test_the_repositorys_own_git_configuration_is_not_obeyed(soba, project):
    git("init", "-q")
    git("config", "core.fsmonitor", "touch ran")
    git("config", "filter.x.clean", "touch ran")
    (project / ".gitattributes").write_text("* filter=x\n")
    soba.use(write("a.txt"))
    assert not (project / "ran").exists()


def test_a_home_inside_the_workspace_is_not_copied(soba, home):
    (home / ".ssh").mkdir()
    assert soba.run(bash("touch a"), bash("touch b"), "Done.", workspace=home).changed == ("a", "b")


def test_with_nowhere_for_snapshots_the_run_continues(soba, home):
    (home / ".soba").mkdir()
    (home / ".soba/snapshots").touch()
    events = soba.events(write("a"), write("b"), "Done.")
    assert len(notices(events, "no_snapshot")) == 1 and events[-1].result.changed == ("a", "b")


def test_after_a_kill_what_the_run_hid_stays_hidden(soba, home, monkeypatch):
    monkeypatch.chdir(home)
    sh("mkdir .ssh; echo PRIVATE > .ssh/id; echo PRIVATE > .netrc; echo a > a")
    write_json("my.json", {"apiKey": "sk-PRIVATE-12345678"})
    kill_during(soba, "echo b > a", "--config", "my.json")
    sh("echo ' ' >> my.json; echo PRIVATE > .pgpass")
    patch = cli("runs", "diff").stdout
    assert "+b" in patch and "PRIVATE" not in patch
    undone = undo(force=True)
    assert (undone.restored, undone.removed, undone.run.caveat) == (["a"], [], "")


@pytest.mark.parametrize(
    ("command", "stays", "left"),
    [
        ("echo '*.log' > .gitignore; touch data/README", "data/a.db", ""),
        ("rm .gitignore; sed -i s/1/2/ .env", ".env", ".env"),
        ("rm .gitignore; sed -i s/1/2/ build/in/x", "build/in/x", "build/in/x"),
        ("mv .env .env.local", ".env.local", ".env, .env.local"),
        ("mv build/in/x x", "x", "x"),
        ("mv build dist", "dist/in/x", "build, dist/in/x"),
    ],
)
def test_what_was_there_before_is_never_removed(soba, project, command, stays, left):
    sh("mkdir -p data build/in; echo 1 | tee data/a.db > build/in/x; echo '*.db' >> .gitignore")
    soba.use(bash(f"{command}; echo new > new"))
    undone = undo()
    assert set(undone.removed) - {"data/README"} == {"new"} and (project / stays).exists()
    assert not (project / "data/README").exists()
    assert undone.run.caveat == (left and f"Not put back, as outside the snapshot: {left}.")


def test_a_renamed_file_goes_back_with_its_mode_even_if_edited(soba, project):
    sh("true")
    before = state(project)
    soba.use(bash("mv private public; mv a.txt z.txt; echo more >> z.txt; ln b.txt hard"))
    assert not undo().run.caveat and state(project) == before


@pytest.mark.parametrize("step", [write(".env"), bash("echo x > .env"), bash("rm .env")])
def test_undo_stops_at_a_run_that_changed_only_ignored_files(soba, project, step):
    soba.use(write("feature.py"))
    soba.use(step)
    soba.use(bash("mkdir __pycache__; echo x > .coverage"))
    with pytest.raises(SobaError, match=r"only what is outside the snapshot: \.env\. Undo again"):
        undo(force=True)
    assert (project / "feature.py").exists()
    assert undo().removed == ["feature.py"]


@pytest.mark.parametrize(
    "setup",
    [
        "git init -q; git add -f .",
        "git init -q; git add -f .; git update-index --index-version 4",
        "git init -q; git add -f .; git update-index --split-index",
        "git init -q --object-format=sha256; git add -fN .",
        "git init -q --separate-git-dir ../elsewhere; git add -f .",
        "git init -q ..; git add -f .",
        "git init -q src; git -C src add -f .",
    ],
)
def test_a_file_that_git_tracks_is_not_ignored(soba, project, setup):
    sh(f"echo deep/ >> .gitignore; {setup}; echo 1 > src/deep/untracked")
    before = state(project)
    result = soba.run(bash("rm src/deep/c.txt; echo 2 > src/deep/untracked"), "Done.")
    assert result.changed == ("src/deep/c.txt",)
    assert "src/deep/untracked" in undo().run.caveat
    assert state(project)["src/deep/c.txt"] == before["src/deep/c.txt"]


@pytest.mark.parametrize("killed", [False, True])
def test_a_step_too_large_to_store_spoils_nothing_else(soba, project, killed):
    count = scanner.MAX_NEW_BYTES // scanner.MAX_FILE_BYTES + 1
    large = f"rm b.txt; mkdir out; cd out; truncate -s 16M $(seq {count})"
    soba.use(bash("rm a.txt"))
    if killed:
        kill_during(soba, large)
    else:
        result = soba.run(bash("rm run.sh"), bash("true"), bash(large), "Done.")
        assert (result.changed, result.checks) == (("run.sh", "b.txt", "."), ())
        soba.use(bash("rm private"))
        with pytest.raises(SobaError, match="no snapshot could be taken"):
            undo()
    assert "-b.txt" in asyncio.run(diff(snapshot_repository(load(project))))
    undone = undo(force=killed)
    assert "b.txt" in undone.restored and "no snapshot could be taken" in undone.run.caveat
    assert undo().restored == ["a.txt"]


def test_what_changes_beside_a_background_command_needs_force(soba, project):
    def meanwhile(body):
        (project / "b.txt").write_text("the user's")
        return write("a.txt")

    soba.use(bash("sh -c 'sleep 100'", background=True), meanwhile)
    with pytest.raises(SobaError, match=r"not the run's: b\.txt\. "):
        undo()


def test_after_a_background_command_has_ended_edits_are_the_users(soba, project):
    def meanwhile(body):
        time.sleep(1.5)
        (project / "b.txt").write_text("the user's")
        return write("a.txt")

    brief = bash("sh -c 'sleep 0.3'", background=True)
    assert soba.run(brief, meanwhile, "Done.").changed == ("a.txt",)
    assert undo().restored == ["a.txt"]


def test_all_that_changes_under_an_outside_agent_is_the_runs(project, tmp_path):
    async def run():
        tracker = ChangeTracker(load(project), Workspace(project, tmp_path / "tmp"), print)
        tracker.begin("run", "session")
        tracker.counts_all_changes = True
        await tracker.before_step()
        for name in ("a.txt", "new", "a.txt"):
            sh(f"echo more >> {name}")
            assert (await tracker.after_step()).changed == (name,)
        sh("rm b.txt")
        assert (await tracker.end()).changed == ("b.txt",)

    before = state(project)
    asyncio.run(run())
    assert not undo().run.caveat and state(project) == before


def test_an_undo_that_fails_changes_nothing(soba, project, home):
    (project / "big").write_bytes(os.urandom(300_000))
    before = state(project)
    soba.use(bash("echo x | tee big a.txt new; rm -r src"))
    after, paths = state(project), set(project.rglob("*"))
    full = cli("undo", **full_disk(10**5))
    assert full.returncode == 1 and state(project) == after
    # With nowhere to keep the copies, it fails after the last file is in place.
    obstacle = next(home.glob(".soba/snapshots/*")) / "undone"
    obstacle.touch()
    with pytest.raises(SobaError, match="failed"):
        undo()
    assert state(project) == after and set(project.rglob("*")) == paths
    obstacle.unlink()
    undo()
    assert state(project) == before


def test_folders_and_owners_stay_as_they_were(soba, project):
    def statuses():
        return {p: (p.lstat().st_mode, p.lstat().st_uid) for p in project.rglob("*")}

    sh("mkdir -m 700 own; mkdir -p logs/old was; echo a | tee own/only > was/here")
    if os.geteuid() == 0:
        sh("chown -R 1234 own")
    soba.use(bash("touch b.txt"))
    sh("rm was/here")
    before, full = statuses(), {"permissions": "full"}
    made = bash("touch was/x; mkdir -p empty/too logs/new")
    soba.use(write("own/only"), write("logs/old/x"), write("new/in/x"), made, overrides=full)
    soba.use(bash("mkdir alone"), overrides=full)
    assert undo().removed == ["alone/"]
    undo()
    assert statuses() == before


def test_a_piped_diff_applies_whatever_the_bytes(soba, project):
    sh(r"rm .gitattributes; printf 'caf\351\nx\n' > latin; printf 'a\0b' > binary")
    before = state(project)
    soba.use(bash("echo y | tee -a latin binary a.txt ':(odd)' git~1"))
    sh("soba runs diff | git -c core.protectNTFS=false apply -R")
    assert state(project) == before
