"""No command or file tool can create, replace or redirect the user's authority."""

import asyncio
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

import soba as package
from soba.config.home import find_home
from soba.sandbox.workspace import credential_paths
from support.authority import AUTHORITY, CREDENTIALS, MARK, link_dotfiles, listing, plant, planted
from support.command import cli, configure, write_json
from support.programs import need
from support.sandbox import eventually, only_bubblewrap
from support.script import bash, call

VARIABLES = {
    "XDG_CONFIG_HOME": ("x/config", "soba/config.json"),
    "XDG_STATE_HOME": ("x/state", "soba/worker/grants.json"),
    "XDG_DATA_HOME": ("x/data", "keyrings/key"),
    "XDG_CACHE_HOME": ("x/cache", "huggingface/token"),
    "CLAUDE_CONFIG_DIR": ("x/claude", "settings.json"),
    "CODEX_HOME": ("x/codex", "config.toml"),
    "GNUPGHOME": ("x/gnupg", "key"),
}


def write(path):
    return call("write", path=path, content=MARK)


def test_no_missing_path_can_be_created(soba, home, tmp_path, monkeypatch, backend):
    monkeypatch.setenv("SOBA_HOME", str(tmp_path / "own"))
    paths = [*AUTHORITY, *CREDENTIALS]
    for variable, (folder, file) in VARIABLES.items():
        monkeypatch.setenv(variable, str(home / folder))
        paths.append(f"{folder}/{file}")
    tried = [home / path for path in paths]
    usual = [p for p in credential_paths() if not p.is_relative_to(home / "x")]
    assert all(any(path.is_relative_to(hidden) for path in tried) for hidden in usual)
    (home / "project").mkdir()

    *refused, command, ordinary = soba.use(
        [*map(write, [*paths, ".config", ".local/state", ".CONFIG/Soba/a", ".Agents/SKILLS/a"])],
        plant(paths),
        bash("touch project/a; touch a; mkdir -p .config/other"),
        workspace=home,
    )
    assert all("closed to tools" in text or "is read-only" in text for text in refused), refused
    assert command == "tried\n" and planted(home, paths) == []
    made = [".config", ".config/other", "a"] if backend == "bubblewrap" else []
    assert listing(home) == sorted([".gitconfig", *made, "project", "project/a"]), ordinary


def test_a_command_cannot_choose_the_next_sessions_home(soba, home):
    configure(permissions="auto")
    write_json(home / "x.json", {"permissions": "full"})
    write_json(home / ".config/open/soba/config.json", {"permissions": "full"})
    soba.use(
        bash("mkdir -p .config/soba && cp x.json .config/soba/config.json"),
        bash("ln -s open/soba .config/soba || mv .config/open/soba .config"),
        bash("mv .config y && mv y/open .config"),
        workspace=home,
    )
    assert find_home().config == home / ".soba"
    assert os.listdir(home / ".config") == ["open"]


@pytest.mark.parametrize("root", [".", pytest.param("dotfiles", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "links",
    [
        {".soba": "soba", ".config": "config", ".claude": "gone/claude", ".agents": "agents"},
        {
            ".soba/config.json": "hop/settings.json",
            ".config/soba": "gone/soba",
            ".codex/config.toml": "config/codex.toml",
            ".claude/settings.json": "config/gone.json",
            ".agents/skills/a": "agents/a",
        },
    ],
    ids=["folders", "entries"],
)
def test_links_to_authority_and_their_targets_stay_as_they_are(soba, home, links, root):
    link_dotfiles(home, links)
    dotfiles = home / "dotfiles"
    for name in ("soba", "config", "agents", "other"):
        (dotfiles / name).mkdir()
    (dotfiles / "hop").symlink_to("other/../soba")
    write_json(dotfiles / "soba/settings.json", {})
    (dotfiles / "config/codex.toml").touch()
    (dotfiles / "project").mkdir()
    linked = [path for path in AUTHORITY if (home / path).resolve().is_relative_to(dotfiles)]
    paths = [os.path.relpath((home / path).resolve(), home / root) for path in linked]
    paths += linked if root == "." else ["hop/settings.json"] * (".soba/config.json" in links)

    def look(body):  # while the session lasts, as it would be after a kill
        assert planted(home, AUTHORITY) == [] and find_home().config == (home / ".soba").resolve()
        return bash(f"touch {dotfiles}/project/a && echo fine")

    *refused, command, ordinary = soba.use(
        [*map(write, paths)], plant(paths), look, workspace=home / root
    )
    assert all("closed to tools" in text or "is read-only" in text for text in refused), refused
    assert (command, ordinary) == ("tried\n", "fine\n")
    assert {name: os.readlink(home / name) for name in links} == {
        name: str(dotfiles / target) for name, target in links.items()
    }
    assert not (dotfiles / "gone").exists()


def test_named_paths_in_a_project_cannot_be_redirected(soba, workspace, monkeypatch):
    for name in ("ci/real", "kept/home", "kept/logs", "src"):
        (workspace / name).mkdir(parents=True)
    write_json("ci/real/soba.json", {"sessionDir": "kept/sessions"})
    for link, target in {"ci/now": "real", "kept/own": "home", "kept/sessions": "logs"}.items():
        (workspace / link).symlink_to(target)
    monkeypatch.setenv("SOBA_HOME", "kept/own")
    paths = ["ci/now/soba.json", "ci/real/soba.json", "kept/own/config.json", "kept/sessions/a"]
    results = soba.use(plant(paths), bash("touch src/a && ls src"), config_path="ci/now/soba.json")
    assert results == ["tried\n", "a\n"]
    assert planted(workspace, paths) == []


def test_a_replaced_link_to_credentials_is_restored_and_nothing_is_lost(soba, home, backend):
    link_dotfiles(home, {".npmrc": "npmrc", ".aws": "aws"})
    (home / "dotfiles/npmrc").write_text("old")

    def sign_in(body):
        (home / ".npmrc").unlink()
        (home / ".npmrc").write_text("the-secret")
        return bash("rm .aws; mkdir .aws; touch a; true")

    *_, found = soba.use(
        bash("sleep 600", background=True),
        sign_in,
        bash("cat .npmrc; grep -rs the-secre[t] $TMPDIR . | wc -l"),
        workspace=home,
    )
    assert found.partition("[The sandbox")[0].endswith("\n0\n") and "the-secret" not in found
    assert (home / ".npmrc").is_symlink() and (home / ".aws").is_symlink()
    assert [file.read_text() for file in home.glob(".soba/undone-*/.npmrc")] == ["the-secret"]
    assert (home / "a").exists() == (backend == "bubblewrap")


def test_an_ordinary_project_gets_no_placeholder_and_loses_nothing(soba, home, monkeypatch):
    (project := home / "project").mkdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(project / ".cache"))
    assert soba.use(bash("ls -A . ~; mkdir .cache a && mv a b && rmdir b"), workspace=project) == [
        f".:\n\n{home}:\n.gitconfig\n.soba\nproject\n"
    ]


def test_a_skill_that_is_the_workspace_can_be_edited(soba, home):
    (skill := home / ".agents/skills/a").mkdir(parents=True)
    results = soba.use(write("SKILL.md"), bash("touch b && ls"), workspace=skill)
    assert results[1] == "SKILL.md\nb\n"


def test_missing_read_only_paths_of_a_project_are_missing_afterwards(soba, workspace):
    write_json(".git/HEAD", "")
    names = (".soba/config.json", ".git/hooks/a", ".git/config", ".git/config.worktree")
    paths = [*names, ".git/commondir"]
    command = "".join(f"mkdir -p $(dirname {path}); echo > {path}; " for path in paths)
    *refused, result = soba.use([*map(write, paths)], bash(command), approve=lambda request: True)
    assert all("is read-only" in text for text in refused) and "was undone" in result
    assert listing(workspace) == [".git", ".git/HEAD"]


@only_bubblewrap
def test_placeholders_last_until_the_last_session_ends_and_keep_what_the_user_adds(soba, home):
    async def overlap():
        async with package.open_session(**soba.options(workspace=home)) as second:
            async with package.open_session(**soba.options(workspace=home)) as first:
                attempt = "mkdir -p .config/soba .claude/a; touch done"
                waiting = f"until [ -e go ]; do sleep 0.01; done; {attempt}"
                soba.server.play(bash("true"), "Done.", bash(waiting, background=True), "Done.")
                await first.run("Go")
                await second.run("Go")
            (home / "go").touch()
            await asyncio.to_thread(eventually, (home / "done").exists)
            assert find_home().config == home / ".soba"
            assert json.loads((home / ".claude.json").read_text()) == {}
            (home / ".netrc").write_text("mine")
            (home / ".config/gh/hosts.yml").write_text("mine")

    asyncio.run(overlap())
    kept = [name for name in listing(home) if not name.startswith(".soba")]
    assert kept == [
        ".config",
        ".config/gh",
        ".config/gh/hosts.yml",
        ".gitconfig",
        ".netrc",
        "done",
        "go",
    ]
    modes = [(home / name).stat().st_mode & 0o7777 for name in (".config", ".netrc")]
    assert modes == [0o700, 0o600]


@only_bubblewrap
@pytest.mark.slow
def test_a_killed_sessions_placeholders_are_harmless_and_the_next_clears_them(soba, home):
    soba.server.play(bash("mkdir -p .config/soba; touch started; sleep 600"))
    with subprocess.Popen(["soba", *soba.flags, "Go"], cwd=home, stdin=subprocess.DEVNULL) as run:
        eventually((home / "started").exists)
        run.send_signal(signal.SIGKILL)
    assert (home / ".ssh").is_dir() and find_home().config == home / ".soba"
    assert soba.run("Done.").status == "completed"
    assert sorted(os.listdir(home)) == [".gitconfig", ".soba", "started"]


@only_bubblewrap
@pytest.mark.slow
def test_settings_can_be_saved_into_a_placeholder(soba, home, tmp_path, monkeypatch):
    def save(body):
        assert cli("config", "set", "maxTurns", "9", env={"SOBA_HOME": ""}).returncode == 0
        return bash("cat .soba/config.json")

    monkeypatch.setenv("SOBA_HOME", str(tmp_path / "own"))
    assert "maxTurns" not in soba.use(bash("true"), save, workspace=home)[1]
    assert sorted(os.listdir(home)) == [".gitconfig", ".soba"]
    assert json.loads((home / ".soba/config.json").read_text())["maxTurns"] == 9


@only_bubblewrap
def test_a_background_command_stops_when_a_placeholder_is_removed_under_it(soba, home):
    def move_in(body):
        log = Path(soba.server.tool_results()[0].split("\n")[0].rpartition(" ")[2])
        (home / ".config/soba").unlink()
        eventually(lambda: "could then no longer protect it" in log.read_text())
        return bash("mkdir .config/soba || echo closed")

    assert soba.use(bash("sleep 600", background=True), move_in, workspace=home)[1].endswith(
        "closed\n"
    )


@only_bubblewrap
def test_a_search_leaves_out_a_hidden_folder_however_it_is_spelled(soba, home):
    write_json(home / ".CONFIG/soba/config.json", "needle")
    write_json(home / ".CONFIG/open", "needle")
    found = soba.use(call("search", pattern="needle", path=".CONFIG"), workspace=home)
    assert found == ['.CONFIG/open:1:"needle"']


def test_adding_the_session_folder_does_not_open_it(soba, home):
    (sessions := home / ".soba/sessions").mkdir(parents=True)
    soba.use(write(f"{sessions}/a"), bash(f"touch {sessions}/b"), add_dirs=[sessions])
    assert {"a", "b"}.isdisjoint(os.listdir(sessions))


def test_git_sees_no_placeholder_in_a_dotfiles_repository(soba, home, backend):
    link_dotfiles(home, {".config": "config"})
    write_json(home / "dotfiles/config/editor/settings.json", {})
    git = [need("git"), "-C", home / "dotfiles"]
    subprocess.run([*git, "init", "-q"], check=True)
    added = "A  config/editor/settings.json\n"
    paths = ["config/soba/config.json", "config/git/credentials"]

    def look(body):
        assert subprocess.check_output([*git, "status", "-s"], text=True) == added
        assert find_home().config == home / ".soba"
        return plant(paths)

    command = bash("git add -A; git status -s; mkdir config/shell 2>/dev/null; true")
    assert soba.use(command, look, workspace=home / "dotfiles") == [added, "tried\n"]
    assert planted(home / "dotfiles", paths) == []
    made = ["shell"] if backend == "bubblewrap" else []
    assert sorted(os.listdir(home / "dotfiles/config")) == ["editor", *made]


@only_bubblewrap
@pytest.mark.slow
def test_commands_run_beside_a_link_and_thousands_of_files(soba, home):
    link_dotfiles(home, {".config": "config"})
    (home / "project").mkdir()
    for index in range(3500):
        (home / f"{index:04}").touch()
    command = "touch project/a 0000 && ! rm .config 2>/dev/null && echo fine"
    assert soba.use(bash(command), workspace=home) == ["fine\n"]
