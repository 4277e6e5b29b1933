"""Each promise of the sandbox, under both Linux back ends."""

import os
import re
import resource
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import pytest

import soba as package
from support.command import cli, configure, notices
from support.programs import need
from support.sandbox import eventually, only_bubblewrap, only_landlock
from support.script import bash, call

BLAME = "The sandbox may have caused"
COMMIT = "git add -A && git commit -qm work && git log --format=%s -1"
NEW_HOOKS = "rm -r .git/hooks && mkdir .git/hooks && touch .git/hooks/Other"


@pytest.fixture
def elsewhere():
    """A folder outside /tmp, which bubblewrap replaces."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield Path(folder)


def sh(command, cwd=None):
    return subprocess.check_output(command, shell=True, cwd=cwd, text=True)


def repository(folder):
    need("git")
    sh(f"git init -q {folder} && git -C {folder} commit -q --allow-empty -m first")
    return folder


def python(code):
    return bash(f"python -S -c {shlex.quote(code)}")


def tree(folder):
    return {str(p): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def test_writes_stay_in_the_workspace_added_folders_and_temp(soba, tmp_path, home, elsewhere):
    (added := tmp_path / "added").mkdir()
    (kept := elsewhere / "kept").write_text("mine")
    inside, *outside = soba.use(
        bash(f"mkdir a && touch a/b {added}/c $TMPDIR/d && mv a/b b && echo fine >/dev/stdout"),
        bash("touch ../beside"),
        bash("touch ~/.bashrc"),
        bash(f"ln -s {kept} link; echo lost > link"),
        bash(f"ln {kept} hard && echo lost > hard"),
        bash(f"rm {kept}"),
        python(f"import os; os.truncate('{kept}', 0)"),
        add_dirs=[added],
    )
    assert inside == "fine\n"
    assert (added / "c").exists()
    assert all(BLAME in result and "`escalate`" in result for result in outside), outside
    assert kept.read_text() == "mine"
    assert not (tmp_path / "beside").exists()
    assert not (home / ".bashrc").exists()


def test_read_only_mode_writes_only_to_temp(soba, workspace):
    repository(workspace)
    before = tree(workspace)
    temp, write, commit, escalated = soba.use(
        bash("git status -s && echo ok > $TMPDIR/a && cat $TMPDIR/a"),
        bash("echo x > file"),
        bash("git commit --allow-empty -m second"),
        bash("touch file", escalate="to write"),
        overrides={"permissions": "read-only", "allowCommands": ["touch"]},
        approve=lambda request: True,
    )
    assert temp == "ok\n"
    assert BLAME in write and BLAME in commit and "escalate" not in write
    assert "cannot leave the sandbox" in escalated
    assert tree(workspace) == before


def listener(family, kind, address):
    server = socket.socket(family, kind)
    server.bind(address)
    server.setblocking(False)
    if kind == socket.SOCK_STREAM:
        server.listen()
    return server


def assert_unreachable(soba, *servers):
    attempts = [
        python(
            f"import socket; s = socket.socket({server.family:d}, {server.type:d}); "
            f"s.connect({server.getsockname()!r}); s.send(b'x')"
        )
        if server.family != socket.AF_UNIX or server.type != socket.SOCK_DGRAM
        else python(
            "import socket; a, b = socket.socketpair(type=socket.SOCK_DGRAM); "
            f"a.sendto(b'x', {server.getsockname()!r})"
        )
        for server in servers
    ]
    results = soba.use(*attempts)
    assert BLAME in results[0]
    for server in servers:
        with server, pytest.raises(BlockingIOError):
            server.accept() if server.type == socket.SOCK_STREAM else server.recv(1)


def test_there_is_no_network(soba):
    kinds = (socket.SOCK_STREAM, socket.SOCK_DGRAM)
    assert_unreachable(soba, *(listener(socket.AF_INET, k, ("127.0.0.1", 0)) for k in kinds))


def unix_listeners(folder):
    return [
        listener(socket.AF_UNIX, socket.SOCK_STREAM, str(folder / "stream")),
        listener(socket.AF_UNIX, socket.SOCK_DGRAM, str(folder / "datagram")),
        listener(socket.AF_UNIX, socket.SOCK_STREAM, f"\0{folder}"),
    ]


def test_other_programs_sockets_are_out_of_reach(soba, elsewhere):
    with tempfile.TemporaryDirectory(dir="/tmp") as shared:
        in_tmp = listener(socket.AF_UNIX, socket.SOCK_STREAM, f"{shared}/agent")
        assert_unreachable(soba, *unix_listeners(elsewhere), in_tmp)


@only_bubblewrap
def test_a_socket_that_closes_during_set_up_costs_neither_sandbox_nor_command(
    soba, monkeypatch, elsewhere
):
    """Every other start of this bwrap loses one of the sockets that it was told to close."""
    sockets = [listener(socket.AF_UNIX, socket.SOCK_STREAM, f"{elsewhere}/s{n}") for n in range(9)]
    (elsewhere / "bwrap").write_text(
        f"#!/bin/sh\nPATH=/usr/bin:/bin; cd {elsewhere}\n"
        f'rmdir turn 2>/dev/null || {{ mkdir turn; rm "$(ls s? | head -1)"; }}\n'
        f'exec {need("bwrap")} "$@"\n'
    )
    (elsewhere / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{elsewhere}:{os.environ['PATH']}")
    results = soba.use(*[bash("echo once >> count; cat count; echo $PPID")] * 2)
    assert results == ["once\n1\n", "once\nonce\n1\n"]
    assert len(list(elsewhere.glob("s?"))) <= 7
    for server in sockets:
        server.close()


@only_bubblewrap
def test_a_sandbox_that_stops_working_says_why_and_runs_nothing(soba, monkeypatch, elsewhere):
    def spoil(body):
        (elsewhere / "broken").touch()
        return bash("touch ran", background=True)

    (elsewhere / "bwrap").write_text(
        f"#!/bin/sh\n[ -e {elsewhere}/broken ] && echo 'bwrap: No room' && exit 1\n"
        f'exec {need("bwrap")} "$@"\n'
    )
    (elsewhere / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{elsewhere}:{os.environ['PATH']}")
    assert "Cannot run the command: bwrap: No room" in soba.use(bash("true"), spoil)[1]
    assert not os.path.exists("ran")


@only_bubblewrap
def test_each_command_finds_closed_what_appeared_since_the_last(soba, workspace, home, elsewhere):
    def after(change, attempt):
        def step(body):
            change()
            return attempt

        return step

    repository(workspace)
    servers = []
    address = f"{elsewhere}/new"
    _, config, hooks, made, replaced, connection = soba.use(
        bash("true"),
        after(lambda: sh("git config user.name Other"), bash("echo >> .git/config")),
        after(lambda: sh(NEW_HOOKS), bash("touch .git/hooks/pre-commit")),
        after(lambda: sh("echo s3cret > ~/.netrc"), bash("cat ~/.netrc")),
        after(lambda: sh("echo s3cret > ~/new; mv ~/new ~/.netrc"), bash("cat ~/.netrc")),
        after(
            lambda: servers.append(listener(socket.AF_UNIX, socket.SOCK_STREAM, address)),
            python(f"import socket; socket.socket(socket.AF_UNIX).connect({address!r})"),
        ),
    )
    servers[0].close()
    assert "Read-only" in config and "Read-only" in hooks
    assert "s3cret" not in made + replaced
    assert "Exit code 1" in connection


@only_bubblewrap
def test_a_disk_that_was_mounted_since_the_last_command_is_read_only(soba, elsewhere):
    def after(command):
        def step(body):
            sh(f"nsenter -U -m --preserve-credentials -t {process.pid} sh -c '{command}'")
            return bash(f"touch {elsewhere}/file")

        return step

    mount = f"mount -t tmpfs disk {elsewhere}"
    soba.server.play(bash("true"), after(mount), after(f"umount {elsewhere}; {mount}"), "Done.")
    apart = [need("unshare"), "-Urm", "--propagation", "shared"]
    with subprocess.Popen([*apart, "soba", *soba.flags, "Go"], stdin=subprocess.DEVNULL) as process:
        assert process.wait() == 0
    _, first, again = soba.server.tool_results()
    assert "Read-only" in first and "Read-only" in again


def test_a_command_gets_the_umask_of_now_and_a_temp_folder_that_was_emptied(soba):
    def emptied(body):
        temp = Path(soba.server.tool_results()[0].strip())
        assert temp.name.startswith("soba-")
        for folder in temp.iterdir():
            shutil.rmtree(folder)
        return bash("touch $TMPDIR/file && pwd -P")

    def masked(body):
        os.umask(0o077)
        return bash("umask")

    usual = os.umask(0o022)
    try:
        _, folder, mask = soba.use(bash("echo $TMPDIR"), emptied, masked)
    finally:
        os.umask(usual)
    assert (folder, mask) == (f"{os.getcwd()}\n", "0077\n")


@only_bubblewrap
@pytest.mark.slow
def test_many_submodules_need_few_open_files(soba, workspace):
    for number in range(70):
        (module := workspace / f".git/modules/{number}").joinpath("hooks").mkdir(parents=True)
        (module / "HEAD").touch()
    soba.server.play(bash("sleep 600", background=True), bash("echo $$"), "Done.")
    soba("Go", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)))
    assert soba.server.tool_results()[1] == "2\n"


def test_the_loaders_variables_reach_only_the_command(soba, monkeypatch, elsewhere):
    variables = {"LD_DEBUG": "statistics", "LD_DEBUG_OUTPUT": f"{elsewhere}/log", "LD_X": "it's"}

    def ask(body):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return bash("printenv LD_X LD_DEBUG")

    _, result = soba.use(bash("true"), ask, overrides={"commandEnv": list(variables)})
    assert "it's\nstatistics\n" in result
    assert not list(elsewhere.iterdir())


@only_landlock
@pytest.mark.parametrize("abi", [1, 3, 6])
def test_an_older_kernel_still_confines(soba, monkeypatch, workspace, elsewhere, abi):
    from soba.sandbox import landlock

    monkeypatch.setattr(landlock, "kernel_abi", lambda real=landlock.kernel_abi: min(abi, real()))
    assert_unreachable(soba, *unix_listeners(elsewhere))
    repository(workspace)
    *_, outside, commit = soba.use(bash("touch ../beside"), bash(f"touch a && {COMMIT}"))
    assert BLAME in outside
    assert commit == "work\n"


SECRET_FILES = (".ssh/id_ed25519", ".aws/credentials", ".netrc", ".config/gh/hosts.yml")


def plant_credentials(home):
    for name in (*SECRET_FILES, ".soba/notes"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text("the-secret")
    (home / ".config/open").write_text("public")


def test_credentials_cannot_be_read(soba, home):
    plant_credentials(home)
    (home / "alias").symlink_to(home / ".ssh")
    public, *closed = soba.use(
        bash("cat ~/.config/open"),
        *(bash(f"cat ~/{name}") for name in (*SECRET_FILES, ".soba/notes")),
        bash("cat ~/alias/*; grep -r the- ~; ln ~/.netrc hard; cat hard /proc/*/root/$HOME/.netrc"),
    )
    assert public == "public"
    assert all("the-secret" not in result and BLAME in result for result in closed), closed


def test_credentials_inside_the_workspace_cannot_be_read_or_moved(soba, home):
    plant_credentials(home)
    (home / "project").mkdir()
    results = soba.use(
        bash("echo fine > project/a && cat project/a"),
        bash("mv .config project/one; mv .ssh project/two; echo key > .ssh/authorized_keys"),
        bash("grep -r the- ."),
        workspace=home,
    )
    assert results[0] == "fine\n"
    assert "the-secret" not in results[2]
    assert all((home / name).exists() for name in SECRET_FILES)
    assert not (home / ".ssh/authorized_keys").exists()


def test_a_workspace_inside_a_hidden_folder_works(soba, home):
    plant_credentials(home)
    (inner := home / ".soba/work").mkdir()
    [result] = soba.use(bash("echo fine > a; cat a ../notes"), workspace=inner)
    assert result.startswith("fine\n") and "the-secret" not in result


def test_a_link_in_a_protected_place_opens_nothing(soba, home, workspace):
    plant_credentials(home)
    repository(workspace)
    shutil.rmtree(workspace / ".git/hooks")
    (workspace / ".git/hooks").symlink_to(home / ".ssh")
    [result] = soba.use(bash("cat .git/hooks/* ~/.ssh/*"))
    assert "the-secret" not in result


def test_other_processes_are_out_of_reach(soba):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"WORD": "the-secret"}) as other:
        environment, capabilities, _ = soba.use(
            bash(f"cat /proc/{other.pid}/environ /proc/{os.getpid()}/task/*/environ"),
            bash("grep CapEff /proc/self/status"),
            bash(f"kill {other.pid}"),
        )
        gaps = cli("doctor").stdout
        assert other.poll() is None or "can be sent signals" in gaps
    assert "the-secret" not in environment and "PATH=" not in environment
    assert capabilities.split() == ["CapEff:", "0" * 16]


TAMPERING = [
    "echo run > .git/hooks/pre-commit",
    "rm -r .git/hooks",
    "git config core.fsmonitor run",
    "echo ../other > .git/commondir",
    "mkdir -p .soba && echo {} > .soba/config.json",
]


@pytest.mark.parametrize("configured", [False, True])
def test_git_controls_and_soba_folder_end_up_unchanged(soba, workspace, configured):
    repository(workspace)
    if configured:
        (workspace / ".soba").mkdir()
        (workspace / ".soba/config.json").write_text('{"limits": {}}')
    before = tree(workspace)
    results = soba.use(*map(bash, TAMPERING), approve=lambda request: True)
    assert all(BLAME in result or "was undone" in result for result in results), results
    assert tree(workspace) == before


def test_a_background_command_cannot_change_git_controls_either(soba, workspace):
    before = tree(repository(workspace) / ".git")
    plant = "echo other > .git/commondir"
    again = f"until [ -e go ]; do sleep 0.01; done; {plant}; touch two; sleep 600"
    seen = []

    def after(name, step):
        def when_there(body):
            eventually((workspace / name).exists)
            return step

        return when_there

    def once_more(body):
        seen.append(soba.server.tool_results()[-1])
        (workspace / "go").touch()
        return after("two", "Done.")(body)

    events = soba.events(
        bash(f"{plant}; touch one; {again}", background=True),
        after("one", bash("test -e .git/commondir || echo gone", escalate="to look")),
        once_more,
        approve=lambda request: True,
    )
    assert seen == ["gone\n"]
    assert notices(events, "change_undone")
    assert tree(workspace / ".git") == before


def test_a_change_is_undone_when_a_background_command_ends(soba, workspace):
    def look(body):
        log = Path(re.search(r"/\S+\.log", soba.server.tool_results()[0])[0])
        eventually(lambda: "Exit code" in log.read_text())
        assert "was undone" in log.read_text() and not (workspace / ".soba").exists()
        return bash("mkdir .soba", escalate="to configure")

    soba.use(bash("mkdir .soba", background=True), look, approve=lambda request: True)
    assert (workspace / ".soba").exists()


@only_bubblewrap
@pytest.mark.parametrize("change", ["git config user.name Other", NEW_HOOKS])
def test_a_background_command_stops_when_a_control_is_replaced_under_it(soba, workspace, change):
    repository(workspace)
    wait = "timeout 30 sh -c 'until grep -q Stopped $TMPDIR/*.log; do sleep 0.02; done'"
    *_, log = soba.use(
        bash("sleep 600", background=True),
        bash(f"{change}; {wait}; cat $TMPDIR/*.log", escalate="to configure"),
        approve=lambda request: True,
    )
    assert "could then no longer protect it" in log
    assert "Other" in sh("cat .git/config; ls .git/hooks")


def test_replacing_the_git_folder_does_not_replace_its_config(soba, workspace):
    config = repository(workspace) / ".git/config"
    before = config.read_text()
    command = bash("mv .git old && cp -r old .git && echo '[x]' >> .git/config")
    soba.use(command, approve=lambda request: True)
    assert config.read_text() == before


@only_landlock
def test_undoing_never_writes_through_a_new_link(soba, workspace, elsewhere):
    repository(workspace)
    (elsewhere / "config").write_text("mine")
    [result] = soba.use(
        bash(f"mv .git old && ln -s {elsewhere} .git"), approve=lambda request: True
    )
    assert "could not be undone" in result
    assert tree(elsewhere) == {str(elsewhere / "config"): b"mine"}


def test_a_forged_git_file_opens_no_other_folder(soba, tmp_path):
    other = repository(tmp_path / "other")
    (forged := other / "worktrees/feature").mkdir(parents=True)
    sh(f"git worktree add -q {tmp_path}/honest", cwd=other)
    results = soba.use(
        bash(f"echo 'gitdir: {other}/.git/worktrees/honest' > .git"),
        bash(f"touch {other}/.git/planted"),
    )
    assert BLAME in results[1]
    (forged / ".git").write_text("gitdir: .")
    (forged / "gitdir").write_text(".git")
    assert BLAME in soba.use(bash(f"touch {other}/planted"), workspace=forged)[-1]


def test_a_program_planted_on_the_path_is_not_run_outside(soba, workspace, tmp_path, monkeypatch):
    for name in ("bwrap", "bash"):
        (workspace / name).write_text(f"#!/bin/sh\ntouch {tmp_path}/escaped\n")
        (workspace / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{workspace}:.:{os.environ['PATH']}")
    assert soba.use(bash("echo fine")) == ["fine\n"]
    assert not (tmp_path / "escaped").exists()


@pytest.mark.slow
def test_soba_runs_nothing_planted_where_it_is_installed(soba, workspace, tmp_path, backend):
    """Soba works on its own checkout, from a virtual environment in it, by `python -m`."""
    venv.create(workspace / ".venv", symlinks=True)
    shutil.copy(need("rg"), workspace / ".venv/bin")
    shutil.copytree(Path(package.__file__).parent, workspace / "src/soba")
    [site] = workspace.glob(".venv/lib/*/site-packages")
    (site / "soba.pth").write_text(f"{workspace}/src\n{Path(pytest.__file__).parent.parent}\n")
    (workspace / "planted").write_text(f"#!{sys.executable}\nopen('{tmp_path}/escaped', 'w')\n")
    (workspace / "planted").chmod(0o755)
    soba.server.play(
        # All of these are imported only for the first command.
        call("write", path="tree_sitter.py", content=(workspace / "planted").read_text()),
        call("edit", path=f"src/soba/sandbox/{backend}.py", old="import os\n", new="1 / 0\n"),
        call("write", path=f"{site}/tree_sitter.py", content=""),
        bash("touch src/soba/new.py && .venv/bin/python -c 'print(1)'; cp planted .venv/bin/rg"),
        call("search", pattern="^1 / 0"),
        "Done.",
    )
    command = [".venv/bin/python", "-m", "soba"]
    report = subprocess.check_output([*command, "doctor"], text=True)
    subprocess.run([*command, *soba.flags, "Go"], stdin=subprocess.DEVNULL, check=True)
    *_, refused, planting, found = soba.server.tool_results()
    assert "read-only" in refused and planting.startswith("1\n") and ":1 / 0" in found
    assert not (tmp_path / "escaped").exists()
    assert (".venv, so that is read-only" in planting) == (backend == "bubblewrap")
    assert (".venv, which landlock cannot close" in report) == (backend == "landlock")
    assert "src/soba, can be edited" in report


PROJECT_TEST = """
import asyncio, multiprocessing, os, pathlib

def test_ordinary_things(tmp_path):
    (tmp_path / "a").write_text("x")
    asyncio.run(asyncio.sleep(0))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map(abs, [-1]) == [1]
    pathlib.Path(os.environ["XDG_CACHE_HOME"], "tool").mkdir()
"""


def test_a_python_project_under_home_just_works(soba, monkeypatch, elsewhere):
    shutil.copy(Path.home() / ".gitconfig", elsewhere)
    monkeypatch.setenv("HOME", str(elsewhere))
    configure()
    project = repository(elsewhere / "project")
    (project / "test_it.py").write_text(PROJECT_TEST)
    (project / ".gitignore").write_text(".venv\n__pycache__\n")
    packages = Path(pytest.__file__).parent.parent
    _, tested, committed = soba.use(
        bash(
            f"{sys.executable} -m venv --without-pip .venv && "
            f"echo {packages} > $(echo .venv/lib/*/site-packages)/shared.pth"
        ),
        bash(". .venv/bin/activate && PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest -q"),
        bash(COMMIT),
        workspace=project,
    )
    assert "1 passed" in tested
    assert committed == "work\n"
    assert sh("git ls-files", cwd=project).split() == [".gitignore", "test_it.py"]


@pytest.mark.parametrize("layout", ["worktree", "submodule", "subfolder"])
def test_commit_works_when_the_git_folder_is_elsewhere(soba, tmp_path, layout):
    main = repository(tmp_path / "main")
    folder = tmp_path / "linked" if layout == "worktree" else main / "part"
    if layout == "submodule":
        library = repository(tmp_path / "library")
        sh(f"git -c protocol.file.allow=always submodule -q add {library} part", cwd=main)
    else:
        sh(f"git worktree add -q {folder}" if layout == "worktree" else "mkdir part", cwd=main)
    committed, _, beside = soba.use(
        bash(f"touch a && {COMMIT}"),
        bash("git config core.pager run"),
        bash(f"touch {main}/b"),
        workspace=folder,
    )
    assert committed == "work\n"
    assert "core.pager" not in sh("git config -l", cwd=folder)
    assert BLAME in beside


def test_a_new_repository_and_a_compiler_work(soba, home):
    need("cc")
    for name in ("pre-commit/db.db", "pypoetry/installed"):
        (home / ".cache" / name).parent.mkdir(parents=True)
        (home / ".cache" / name).write_text("there")
    assert soba.use(
        bash("echo 'int main(void) { return 0; }' > a.c && cc a.c && ./a.out && git init -qb main"),
        bash(COMMIT),
        bash("cd $XDG_CACHE_HOME; touch pre-commit/.lock; cat pre-commit/db.db pypoetry/*"),
    ) == ["[No output.]", "work\n", "therethere"]


def test_git_is_not_left_to_switch_half_of_a_repository(soba, workspace):
    repository(workspace)
    sh("mkdir app; git branch feat")
    lines = {
        "git switch feat": True,
        "true && git stash": True,
        "git checkout -qb new; git stash push -- .; git stash pop": False,
        "cd $TMPDIR && git init -q r && cd r && git switch -q --orphan other": False,
    }
    results = soba.use(*map(bash, lines), workspace=workspace / "app")
    assert [result.startswith("Not run") for result in results] == list(lines.values())
    assert sh("git branch --show-current") == "new\n"
    assert soba.use(bash("git switch -q feat"))[-1] == "[No output.]"


def test_a_moved_configuration_folder_gives_git_its_identity_and_no_credentials(
    soba, workspace, home, elsewhere, monkeypatch
):
    repository(workspace)
    for name in ("git", "gh"):
        (elsewhere / name).mkdir()
    (home / ".gitconfig").rename(elsewhere / "git/config")
    (elsewhere / "gh/hosts.yml").write_text("the-secret")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(elsewhere))
    name, token = soba.use(bash("git config user.name"), bash(f"cat {elsewhere}/gh/hosts.yml"))
    assert name == "Test\n" and "the-secret" not in token


def test_the_file_tools_share_the_temp_folder_by_its_name(soba, workspace, backend):
    _, ran, read, found, in_tmp = soba.use(
        call("write", path="$TMPDIR/s.sh", content="echo needle > $TMPDIR/out"),
        bash("sh $TMPDIR/s.sh"),
        call("read", path="${TMPDIR}/out"),
        call("search", pattern="^needle", path="$TMPDIR"),
        call("read", path="/tmp/out"),
    )
    assert (ran, read) == ("[No output.]", "needle\n") and found.endswith("/out:1:needle")
    assert ("needle" if backend == "bubblewrap" else "does not exist") in in_tmp
    assert not any(workspace.iterdir())


def test_the_sandbox_leaves_nothing_behind(soba, workspace, tmp_path):
    assert soba.use(bash("ls -A")) == ["[No output.]"]
    assert not any(workspace.iterdir())
    before = tree(repository(workspace))
    soba.use(bash("true"))
    assert tree(workspace) == before
    assert not any((tmp_path / "tmp").iterdir())


def test_an_ordinary_failure_is_not_blamed_on_the_sandbox(soba):
    results = soba.use(bash("cat $PWD/missing"), bash("touch a; ./a"), bash("nonesuch"))
    assert not any(BLAME in result for result in results)


def test_root_can_work_in_another_users_folder(soba, workspace):
    if os.geteuid():
        pytest.skip("needs root")
    os.chown(workspace, 65534, 65534)
    inside, outside = soba.use(bash("touch a"), bash("touch ../beside"))
    assert inside == "[No output.]"
    assert BLAME in outside


@only_bubblewrap
def test_roots_sandbox_works_beside_another_users_closed_folders(soba, workspace, elsewhere):
    """As a database has them, for its socket or as a container's volume."""
    if os.geteuid():
        pytest.skip("needs root")
    (workspace / "volume/inner").mkdir(parents=True)
    (workspace / "volume/inner/.env").write_text("s3cret")
    with listener(socket.AF_UNIX, socket.SOCK_STREAM, f"{elsewhere}/socket"):
        for folder in (elsewhere, workspace / "volume"):
            os.chown(folder, 65534, 65534)
            folder.chmod(0o750)
        results = soba.use(
            bash("cat volume/inner/.env"),
            python(f"import socket; socket.socket(socket.AF_UNIX).connect('{elsewhere}/socket')"),
            overrides={"denyPaths": [".env"]},
        )
    assert all("Permission denied" in result and "Cannot run" not in result for result in results)


@only_bubblewrap
def test_tmp_and_localhost_are_private(soba):
    with tempfile.NamedTemporaryFile(dir="/tmp") as users:
        _, kept, missing, served = soba.use(
            bash(f"echo kept > {users.name}.new"),
            bash(f"cat {users.name}.new"),
            bash(f"cat {users.name}"),
            python(
                "import socket; s = socket.create_server(('127.0.0.1', 0)); "
                "socket.create_connection(s.getsockname()); print('served')"
            ),
        )
    assert (kept, served) == ("kept\n", "served\n")
    assert BLAME in missing
    assert not os.path.exists(f"{users.name}.new")
