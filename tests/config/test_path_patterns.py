"""What the patterns of `denyPaths` cover, and which are refused."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from soba.config.loader import load
from soba.config.path_patterns import parse_pattern
from soba.core.errors import ConfigError, ToolError
from soba.sandbox import private_files
from soba.sandbox.private_files import PrivateFiles
from support.command import cli, configure, write_json
from support.private_files import git, write_files


def found(workspace, *patterns):
    paths = PrivateFiles(patterns, [workspace], [workspace]).find().paths
    return [os.path.relpath(path, workspace) for path in paths]


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        (" .env", "starts or ends with a space"),
        (".env\n*.pem", "control character"),
        ("# keys", "comment"),
        ("~ann/keys", "For your home folder write ~/"),
        ("$HOME/keys", "variable"),
        ("*.{pem,key}", "braces"),
        ("secrets\\key", "Put / between folders"),
        ("../.env", "`..`"),
        ("key[0-9", "[ with no ]"),
        ("[[:digit:]]", "character class"),
        ("**/*", "every file"),
        ("!", "no file"),
        ("~/", "every file"),
        ("/tmp/**", "write ./tmp/**"),
        ("a" * 2000, "over 1024"),
    ],
    ids=lambda value: value[:12],
)
def test_a_mistake_is_named(pattern, cause):
    file = configure(denyPaths=[".env", pattern])
    with pytest.raises(ConfigError) as raised:
        load()
    assert str(raised.value).startswith(f"{file}: `denyPaths[1]`") and cause in str(raised.value)


def test_only_the_user_sets_it_and_a_bad_value_is_not_saved():
    file = configure(denyPaths=[".env"])
    assert "braces" in cli("config", "set", "denyPaths", '["{a,b}"]').stderr
    assert json.loads(file.read_text()) == {"denyPaths": [".env"]}
    write_json(".soba/config.json", {"denyPaths": []})
    with pytest.raises(ConfigError, match="may set only"):
        load()


def test_patterns_outside_the_workspace_in_any_case_and_never_in_git(workspace, home, tmp_path):
    names = ["top", "sub/top", "A.PEM", "cafe\u0301", "#x", "a[1]", ".git/refs/heads/x.pem"]
    write_files(dict.fromkeys([*names, "../home/keys/a", "../real/x.key", "../real/y"], ""))
    (tmp_path / "link").symlink_to("real")
    patterns = ["/top", "*.pem", "CAF?", r"\#x", r"a\[1]", "~/keys/**", f"{tmp_path}/link/*.key"]
    expected = ["../home/keys", "../real/x.key", "#x", "A.PEM", "a[1]", "cafe\u0301", "top"]
    assert found(workspace, *patterns) == expected


def test_links_lead_to_what_is_hidden_but_never_to_the_workspace(workspace):
    write_files(dict.fromkeys(["../common/env", "real/db.yml", "real/other"], ""))
    links = {".env": "../common/env", "config": "real", "a.pem": ".", "b.pem": "/dev/null"}
    for name, target in (links | {"c.pem": "c.pem", "real/config": "."}).items():
        Path(name).symlink_to(target)
    assert found(workspace, ".env", "**/config/db.yml", "*.pem") == ["../common/env", "real/db.yml"]


def test_a_walk_lists_only_the_folders_that_changed_or_can_hold_a_match(workspace, monkeypatch):
    write_files(dict.fromkeys(["a/b/x", "c/x", "node_modules/p/.env"], ""))
    files = PrivateFiles([".env", "!node_modules/**"], [workspace], [])
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    assert files.find().paths == []
    (workspace / "a/b/.env").touch()  # within the tick of the file system's clock
    assert files.find().paths == [f"{workspace}/a/b/.env"]
    assert not any("node_modules" in path for path in listed)

    monkeypatch.setattr(private_files.time, "time_ns", lambda: 2**63)
    files.find()
    listed.clear()
    assert files.find().paths == [f"{workspace}/a/b/.env"] and listed == []
    monkeypatch.setattr(private_files, "MAX_FOLDERS", 3)
    with pytest.raises(ToolError, match="over 3 folders"):
        files.find()


@given(
    st.text("ab/*?[]!^\\-~. #{,}", max_size=12).filter(lambda t: not t.lstrip("!").startswith("/"))
)
def test_a_pattern_is_refused_or_usable(text):
    try:
        parse_pattern(text)
    except ValueError as error:
        assert str(error).startswith(("has ", "is ", "starts ", "would ", "names "))
    else:
        assert not PrivateFiles([text], [Path("/project")], []).covers("/elsewhere/a")


def test_the_files_are_those_that_git_would_ignore(workspace):
    names = ["x.k", "ab", "a/x.k", "a/ab", "a/a/b", "a/b/x.k", "a/b/a/ab", "b/a", "b/b/x.k"]
    write_files(dict.fromkeys(names, ""))
    git("init", "-q")
    parts = st.lists(
        st.sampled_from(["a", "b", "*", "**", "*.k", "a?", "[!a]"]), min_size=1, max_size=3
    )
    patterns = st.builds(
        "{}{}{}".format,
        st.sampled_from(["", "", "!", "/", "!/"]),
        parts.filter(lambda some: set(some) - {"*", "**"}).map("/".join),
        st.sampled_from(["", "", "/"]),
    )

    @settings(max_examples=150)
    @given(st.lists(patterns, min_size=1, max_size=4))
    def compare(chosen):
        command = ["git", "ls-files", "-oi", *(f"--exclude={pattern}" for pattern in chosen)]
        ignored = set(subprocess.check_output(command, text=True).split())
        # With ./ a pattern is anchored, and is not also an absolute path.
        own = [p.replace("/", "./", 1) if p.lstrip("!").startswith("/") else p for p in chosen]
        files = PrivateFiles(own, [workspace], [])
        assert {name for name in names if files.covers(workspace / name)} == ignored
        walked = tuple(f"{path}/" for path in files.find().paths)
        assert {name for name in names if f"{workspace}/{name}/".startswith(walked)} == ignored

    compare()
