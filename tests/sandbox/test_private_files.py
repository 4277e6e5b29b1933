"""`denyPaths` under Soba's own loop: the file tools, commands, git, the prompt and undo."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from soba.core.errors import ConfigError
from support.command import Soba, cli, configure, defining, notices
from support.hub import Hub, Machine
from support.private_files import (
    PATTERNS,
    PRIVATE,
    SECRET,
    assert_intact,
    commit_all,
    git,
    make_project,
    write_files,
)
from support.programs import need
from support.sandbox import eventually, only_bubblewrap, only_landlock
from support.script import bash, call
from support.server import ModelServer

NOTE = "The user's denyPaths keeps"


@pytest.fixture(autouse=True)
def project(workspace, home):
    configure(denyPaths=PATTERNS)
    make_project(workspace)


def sent(soba):
    return json.dumps(soba.server.requests)


def after(action, step):
    """A step before which the user does something."""
    return lambda body: (action(), step)[1]


@only_bubblewrap
@pytest.mark.parametrize("mode", ["auto", "full"])
def test_file_tools_refuse_them_by_any_name(soba, mode, tmp_path):
    make_project(tmp_path / "added")
    write_files({"vault/real": f"KEY={SECRET}", ".gitignore": ".env.local\n"})
    for name, target in {"alias": ".env", "folder": "secrets", "key.pem": "vault/real"}.items():
        Path(name).symlink_to(target)
    names = [*PRIVATE, ".ENV", "alias", "folder/a.txt", "key.pem", "vault/real", "../added/.env"]
    refused = [call("read", path=name) for name in (*names, "secrets", "missing/.env")]
    refused += [call("write", path=name, content="x") for name in ("alias", "secrets/new", "a.pem")]
    refused += [call("edit", path=".env", old="KEY", new="X"), call("search", path="secrets")]
    searches = [
        call("search", pattern="KEY"),
        call("search", pattern="KEY", path="../added"),
        call("search", pattern="^KEY", path=".."),
        call("search", pattern="KEY", glob=".env.local"),
        call("search", pattern="s3cr3t", files_only=True),
        call("search"),
        call("read", path="."),
        call("read", path="app/missing"),
    ]
    results = soba.use(
        refused, searches, overrides={"permissions": mode}, add_dirs=[tmp_path / "added"]
    )
    assert all("is private" in result for result in results[: len(refused)]), results
    found = results[len(refused) :]
    assert all("KEY=public" in text and "KEY=example" in text for text in found[:3]), found
    assert not any(word in "".join(found) for word in (".local", ".pem", "secrets", "real")), found
    assert SECRET not in sent(soba)
    assert_intact()


@only_bubblewrap
def test_a_patch_cannot_touch_them(soba):
    patches = [
        "*** Delete File: .env",
        "*** Add File: secrets/new\n+x",
        "*** Update File: app/main.py\n*** Move to: .env\n@@\n-KEY=public\n+x",
    ]
    calls = [call("apply_patch", patch=f"*** Begin Patch\n{p}\n*** End Patch") for p in patches]
    results = soba.use(calls, overrides=defining(soba.server.provider(editTool="apply_patch")))
    assert all("is private" in result for result in results), results
    assert_intact()


@only_bubblewrap
def test_the_prompt_leaves_them_out(soba):
    configure(denyPaths=[*PATTERNS, "CLAUDE.md", ".agents/skills/closed"])
    commit_all()
    skill = "---\ndescription: {}\n---\n"
    write_files(
        {
            "CLAUDE.md": SECRET,
            ".env": "changed",
            "new.pem": "",
            "app/main.py": "changed",
            ".agents/skills/closed/SKILL.md": skill.format(SECRET),
            ".agents/skills/open/SKILL.md": skill.format("OPEN SKILL"),
        }
    )
    soba.run("Done.")
    assert "OPEN SKILL" in sent(soba) and " M app/main.py" in sent(soba)
    assert not any(word in sent(soba) for word in (SECRET, " M .env", "new.pem", "secrets/"))
    Path("app/AGENTS.md").symlink_to("../.env")
    Path(".env").write_text(SECRET)
    events = soba.events("Done.", workspace="app")
    assert SECRET not in sent(soba) and len(notices(events, "instructions")) == 2


def test_commands_cannot_read_change_or_move_them(soba, home, tmp_path):
    configure(denyPaths=[*PATTERNS, "~/notes/**", f"{tmp_path}/token"])
    write_files(dict.fromkeys(["../home/notes/a", "../token", "../added/x/.env"], SECRET))
    attempts = [
        "grep -r s3cr3t . ../added ~/notes ../token; ln -s .env l; cat l; ln .env h; cat h",
        *(
            f"echo x > {name}; rm -f {name}; mv {name} moved; cp app/main.py {name}"
            for name in PRIVATE
        ),
        "mv app/deep app/d; mv app b; mv secrets s; touch secrets/new; mv ../added/x ../added/y",
        "grep -r s3cr3t . ../added",
    ]
    script = "\n".join(attempts).replace("mv ", "mv -T ")
    soba.use(
        bash(script), bash(f"{attempts[-1]}; rm -rf app secrets"), add_dirs=[tmp_path / "added"]
    )
    assert SECRET not in sent(soba)
    assert_intact()
    assert not Path("secrets/new").exists() and (tmp_path / "added/x/.env").exists()


@only_bubblewrap
def test_other_files_beside_them_can_be_created_and_renamed(soba):
    commit_all()
    [result] = soba.use(
        bash("git mv app/main.py app/deep/ && git mv app/deep/main.py . && echo ok")
    )
    assert result == "ok\n"


@only_bubblewrap
def test_a_private_link_is_put_back_and_its_target_stays_hidden(soba):
    write_files({"vault/real": SECRET})
    Path("key.pem").symlink_to("vault/real")
    soba.use(bash("cat key.pem; rm key.pem; cat vault/real"), bash("cat vault/real key.pem"))
    assert SECRET not in sent(soba) and Path("key.pem").read_text() == SECRET


@only_bubblewrap
def test_files_that_appear_or_are_replaced_are_hidden_from_the_next_command(soba):
    def edit():
        write_files({"new/.env": SECRET, "saved": SECRET, "secrets/c": SECRET})
        os.replace("saved", ".env")

    results = soba.use(bash("true"), after(edit, bash("cat new/.env .env secrets/c")))
    assert SECRET not in sent(soba) and results[1].count("Permission denied") == 2


@only_bubblewrap
def test_a_job_is_stopped_when_an_editor_replaces_one(soba):
    events = []

    def edit():
        Path("saved").write_text("new")
        os.replace("saved", ".env")
        eventually(lambda: notices(events, "command_stopped"))

    soba.use(bash("sleep 600", background=True), after(edit, bash("true")), on_event=events.append)
    [stopped] = notices(events, "command_stopped")
    assert "the private file .env was changed" in stopped


@only_bubblewrap
def test_a_job_that_is_older_than_one_gets_no_input(soba):
    send = call("jobs", action="send", id=1, input="cat late.pem", eof=True)
    results = soba.use(
        bash("bash", background=True), after(lambda: write_files({"late.pem": SECRET}), send)
    )
    assert "Not sent: late.pem is private" in results[1] and SECRET not in sent(soba)


@only_bubblewrap
def test_a_jobs_failure_is_explained_without_suggesting_escalation(soba):
    results = soba.use(bash("cat .env", background=True), call("jobs", action="wait", id=1))
    assert f"{NOTE} .env" in "".join(results) and "escalate" not in "".join(results)


@only_bubblewrap
def test_a_folder_that_soba_cannot_list_is_hidden(soba, monkeypatch):
    scandir = os.scandir

    def refuse(path):  # as for any user but root, once a command has run `chmod 000`
        if str(path).endswith("app/deep"):
            raise PermissionError
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refuse)
    [result] = soba.use(bash("chmod 755 app/deep; cat app/deep/server.pem"))
    assert "No such file" in result and SECRET not in result


EVERYDAY_GIT = """
echo more >> app/main.py; git status -s; git diff --name-only; git add -A; git commit -qm Second
echo more >> app/main.py; git commit -qam Third
echo more >> app/main.py; touch app/new; git stash -qu; git stash pop -q
git checkout -q -- .; git reset -q --hard; git clean -qfd; git switch -qc other; git status -s
"""


@only_bubblewrap
@pytest.mark.parametrize("state", ["tracked", "changed", "untracked", "ignored"])
def test_everyday_git_passes_over_them(soba, state, home):
    write_files({".config/git/ignore": "*.swp"}, home)
    write_files({"a.swp": "", ".gitignore": "\n".join(PATTERNS) if state == "ignored" else ""})
    if state == "changed":
        write_files(dict.fromkeys(PRIVATE, "older"))
    commit_all()
    make_project()
    if state == "untracked":
        git("rm", "-q", "--cached", *PRIVATE)
        git("commit", "-qm", "Untrack")
    first, status = git("rev-parse", "HEAD").strip(), git("status", "-s")
    everyday, _ = soba.use(
        bash(f"set -e{EVERYDAY_GIT}"),
        bash(
            "git clean -fdx; git stash -a; git rm -r secrets .env\n"
            "git add -f app/.env.local; git commit -am X"
        ),
        approve=lambda request: True,
    )
    assert everyday == " M app/main.py\napp/main.py\n"
    assert git("diff", "--name-only", first, "HEAD") == "app/main.py\n"
    assert git("status", "-s") == status and "S " not in git("ls-files", "-t")
    assert_intact()


@only_bubblewrap
def test_git_refuses_a_checkout_that_would_change_them(soba):
    write_files(dict.fromkeys([".env", "secrets/a.txt", "app/main.py"], "older"))
    commit_all("--object-format=sha256")
    make_project()
    git("commit", "-qam", "Second")
    git("update-index", "--skip-worktree", ".env")
    [result] = soba.use(bash("git checkout -q HEAD~"))
    assert f"{NOTE} .env, secrets private" in result and "escalate" not in result
    assert git("status", "-sb") == "## main\n"
    assert [line for line in git("ls-files", "-t").splitlines() if line[0] == "S"] == ["S .env"]
    assert_intact()


@only_bubblewrap
@pytest.mark.parametrize("count", [2, 150])
def test_a_job_never_commits_them_as_deleted(soba, count):
    write_files({f"secrets/{number}": SECRET for number in range(count)})
    configure(denyPaths=["secrets/"])
    commit_all()
    wait = after(lambda: eventually(Path("done").exists), bash("git status -s"))
    Path(".git/job.sh").write_text("git add -A; git commit -am X; touch done")
    job = bash("sh .git/job.sh", background=True)
    assert soba.use(job, wait)[1] == "?? done\n"
    assert git("rev-list", "--count", "HEAD") == "1\n"


UNTRACK_AND_COMMIT = (
    "git rm -rq --cached .; echo more >> app/main.py; git add .\n"
    "git -c user.name=A -c user.email=a@example.com commit -qam Second"
)


def marked():
    return [line[2:] for line in git("ls-files", "-t").splitlines() if line[0] == "S"]


@only_bubblewrap
@pytest.mark.parametrize("as_input", [False, True])
def test_git_passes_over_them_in_a_job(soba, as_input):
    commit_all()
    steps = [bash(UNTRACK_AND_COMMIT, background=True)]
    if as_input:
        send = call("jobs", action="send", id=1, input=UNTRACK_AND_COMMIT, eof=True)
        steps = [bash("bash", background=True), after(lambda: before.extend(marked()), send)]
    before = []
    soba.use(*steps, call("jobs", action="wait", id=1), approve=lambda request: True)
    assert git("diff", "--name-only", "HEAD~") == "app/main.py\n"
    assert before == marked() == []


@only_bubblewrap
def test_a_split_index_stays_whole(soba):
    commit_all()
    git("update-index", "--split-index")
    git("config", "splitIndex.maxPercentChange", "100")
    write_files({f"new/{number}": "" for number in range(10)})
    git("add", "new")
    status = git("status", "-s")
    again = "git update-index --split-index; touch a b c d e f; git add -A; git reset -q -- ?; rm ?"
    assert soba.use(bash(f"git status -s; {again}"), approve=lambda request: True) == [status]
    assert git("status", "-s") == status and marked() == []


@only_bubblewrap
@pytest.mark.slow
def test_marks_stay_until_the_last_session_is_done_with_them(soba):
    commit_all()
    git("update-index", "--skip-worktree", ".env")
    seen = []

    def end_the_other():
        Path("finish").touch()
        other.wait(60)
        seen.extend(marked())

    with ModelServer() as server:
        server.play(bash("touch started; until [ -e finish ]; do sleep 0.02; done"), "Done.")
        command = ["soba", *Soba(server).flags, "Go"]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as other:
            try:
                eventually(Path("started").exists)
                job = bash("git status; sleep 600", background=True)
                soba.use(job, after(end_the_other, bash("true")))
            finally:
                other.kill()
    assert seen == list(PRIVATE) and marked() == [".env"]


@only_bubblewrap
def test_a_new_repository_and_a_nested_one_ignore_them_and_run_no_hook(soba, tmp_path):
    git("-C", "app", "init", "-q")
    git("-C", "app", "add", "deep")
    hook = Path("app/.git/hooks/post-index-change")
    hook.write_text(f"#!/bin/sh\ntouch {tmp_path}/escaped 2>/dev/null\n")
    hook.chmod(0o755)
    git("-C", "app", "config", "core.excludesFile", "../.env")
    command = "git init -q; git add -A ':!app'; git ls-files; cd app; git add -A; git ls-files"
    [result] = soba.use(bash(f"{command}; cat $TMPDIR/.git-* | grep s3cr3t; true"))
    assert result == ".env.example\ndeep/server.pem\nmain.py\n"
    assert not (tmp_path / "escaped").exists()


@only_bubblewrap
def test_the_index_is_as_it_was_after_soba_is_killed(soba):
    commit_all()
    soba.server.play(bash("touch started; sleep 600"))
    with subprocess.Popen(["soba", *soba.flags, "Go"], stdin=subprocess.DEVNULL) as process:
        try:
            eventually(Path("started").exists)
            assert "S .env" in git("ls-files", "-t")
        finally:
            process.kill()
    eventually(lambda: "S " not in git("ls-files", "-t"))


@only_bubblewrap
@pytest.mark.slow
def test_marks_that_cannot_be_removed_are_reported_and_removed_later(soba):
    commit_all()
    events = soba.events(bash("git update-index --force-remove .env"), "Done.")
    assert "S " not in git("ls-files", "-t") and not notices(events, "private_files")
    events = soba.events(bash("touch .git/index.lock"), "Done.")
    assert "--no-skip-worktree" in notices(events, "private_files")[0]
    Path(".git/index.lock").unlink()
    soba.use(bash("true"))
    assert marked() == []


@only_bubblewrap
def test_a_failure_is_explained_without_suggesting_escalation(soba):
    optional = "import os; os.path.isfile('.env') and open('.env'); os.environ['API_KEY']"
    *explained, unrelated = soba.use(
        bash("cat .env"),
        bash("set -e; . ./.env"),
        bash(f"{sys.executable} -c \"open('.env')\""),
        bash(f'{sys.executable} -c "{optional}"'),
        bash(f"{need('node')} -e \"require('fs').readFileSync('.env')\""),
        bash("cat .env.missing"),
    )
    assert all(f"{NOTE} .env" in text and "escalate" not in text for text in explained), explained
    assert NOTE not in unrelated


@only_bubblewrap
def test_a_folder_that_cannot_be_moved_is_explained(soba):
    commit_all()
    for text in soba.use(bash("mv app/deep other"), bash("git mv app/deep other")):
        assert f"{NOTE} app/deep/server.pem" in text and "escalate" not in text, text


@only_bubblewrap
def test_the_user_is_told_what_exposes_them(soba):
    asked = []
    soba.use(
        bash("cat .env", escalate="To read it"),
        approve=lambda request: asked.append(request) or False,
    )
    assert "can read and change the private files" in asked[0].reason
    assert not notices(soba.events(bash("true"), "Done."), "private_files")
    [warning] = notices(soba.events("Done.", overrides={"permissions": "full"}), "private_files")
    assert "In full mode commands have no sandbox" in warning


@only_landlock
def test_landlock_names_its_side_effects(soba):
    events = soba.events(bash("touch new"), bash("echo x >> app/main.py"), "Done.")
    [warning] = notices(events, "private_files")
    assert "cannot create" in warning and not Path("new").exists()
    assert Path("app/main.py").read_text().endswith("x\n")


def test_doctor_lists_them_and_the_gaps(backend):
    configure(denyPaths=PATTERNS, mcpServers={"files": {"command": "true"}})
    report = cli("doctor").stdout
    assert "Hidden now: .env, app/.env.local, app/deep/server.pem, secrets\n" in report
    assert all(word in report for word in ("Claude Code runs", "Codex's", "MCP servers (files)"))
    assert ("Landlock hides" in report) == (backend == "landlock")


@only_bubblewrap
def test_too_many_files_stop_commands_but_not_the_file_tools(soba):
    write_files({f"certs/{number}.pem": SECRET for number in range(1001)})
    command, search = soba.use(bash("touch ran"), call("search", pattern="s3cr3t|public"))
    assert "at most 1,000 can be hidden" in command and not Path("ran").exists()
    assert "app/main.py" in search and SECRET not in search


@only_bubblewrap
def test_a_private_folder_cannot_be_worked_in(soba, tmp_path):
    with pytest.raises(ConfigError, match=r"`denyPaths` covers .*/secrets/in, which"):
        soba.run(add_dirs=["secrets/in"])
    assert os.listdir(tmp_path / "tmp") == []


@only_bubblewrap
def test_undo_neither_stores_nor_reverts_them(soba, home):
    edit = after(lambda: write_files({".env": "edited", "made/.env": SECRET}), bash("touch b"))
    result = soba.run(
        bash("mkdir made; touch made/a"),
        edit,
        bash("echo other > app/.env.local", escalate="To change it"),
        "Done.",
        approve=lambda request: True,
    )
    assert result.changed == ("made/a", "b")
    assert ".env" not in cli("runs", "diff").stdout
    assert cli("undo").returncode == 0
    assert not Path("b").exists() and os.listdir("made") == [".env"]
    assert (Path(".env").read_text(), Path("app/.env.local").read_text()) == ("edited", "other\n")
    [store] = home.glob(".soba/snapshots/*/git")
    stored = git(f"--git-dir={store}", "cat-file", "--batch-all-objects", "--batch-check")
    assert git("hash-object", "app/main.py").strip() in stored
    assert not any(git("hash-object", name).strip() in stored for name in (*PRIVATE, "made/.env"))


@only_bubblewrap
@pytest.mark.slow
def test_a_run_from_a_hub_inherits_the_owners_list(tmp_path, workspace):
    commit_all()
    owner = Machine(tmp_path / "machine", denyPaths=PATTERNS)
    with Hub(tmp_path / "hub") as hub, owner as machine:
        app = hub.start().app()
        machine.pair(app, "--dir", workspace)
        command = "grep -rhs KEY= . --exclude-dir=.git; rm .env; mv -T app b; git status -s"
        machine.server.play([call("read", path=".env"), bash(command)], "Done.")
        assert app.run().status == "completed"
    read, output = machine.server.tool_results()
    assert "is private" in read and "KEY=public" in output and SECRET not in output
    assert " M " not in output and " D " not in output
    assert_intact()


@only_bubblewrap
@pytest.mark.slow
def test_a_run_from_a_hub_in_a_subfolder_follows_the_repository_and_workspaces(tmp_path, workspace):
    commit_all()
    entries = {str(workspace / "app"): {"denyPaths": ["*.pem"]}}
    owner = Machine(tmp_path / "machine", denyPaths=["app/.env.local"], workspaces=entries)
    with Hub(tmp_path / "hub") as hub, owner as machine:
        app = hub.start().app()
        machine.pair(app, "--dir", workspace / "app")
        machine.server.play([call("read", path=".env.local"), bash("grep -rhs KEY= .")], "Done.")
        assert app.run().status == "completed"
    read, output = machine.server.tool_results()
    assert "is private" in read and "KEY=public" in output and SECRET not in output


@only_bubblewrap
@pytest.mark.slow
def test_a_session_as_an_unprivileged_user(soba):
    commit_all()
    soba.server.play(
        bash("id -u; chmod 000 app/deep"),
        bash("chmod 755 app/deep; grep -rs s3cr3t ."),
        after(lambda: os.chmod("app/deep", 0o755), call("search", pattern="KEY")),
        bash(f"grep -rs s3cr3t .; rm -rf secrets; mv app b; {UNTRACK_AND_COMMIT}"),
        "Done.",
    )
    unprivileged = [need("unshare"), "--map-user=4242", "--map-group=4242"]
    subprocess.run([*unprivileged, "soba", *soba.flags, "Go"], input="", check=True)
    assert soba.server.tool_results()[0] == "4242\n" and SECRET not in sent(soba)
    assert git("diff", "--name-only", "HEAD~") == "app/main.py\n" and marked() == []
    assert_intact()
