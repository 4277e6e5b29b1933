"""A real match is shown, or the result says why it is not."""

import os
import random
import subprocess
import sys
from functools import partial
from unicodedata import normalize

import pytest

from soba.tools.search import files
from support.programs import need
from support.search import check, create, search

only_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's behaviour")


def ignored(names):
    return f"[Ignored files match: {names}. Give a file or folder as `path`.]"


def test_a_long_line_is_shown_around_its_match(soba, workspace):
    rng, expected = random.Random(16), []
    sizes = [0, 99, 100, 101, 294, 295, 300, 1203, 1205, 70_000]
    for number in range(30):
        left, right = (rng.choice("xé字😀") * rng.choice(sizes) for _ in range(2))
        line = f"{left}needle{right}"
        create(workspace, {f"{number:02}": line + rng.choice(["", "\n", "\r\n"])})
        start = max(0, min(len(left) - 100, len(line) - 300))
        shown = "[...] " * (start > 0) + line[start : start + 300]
        expected.append(f"{number:02}:1:{shown}" + " [...]" * (start + 300 < len(line)))
    check(soba, (search(pattern="needle"), "\n".join(expected)))


def test_a_match_across_long_lines_shows_both_of_its_ends(soba, workspace):
    create(workspace, {"a": "x" * 1000 + "start\nend" + "z" * 3000})
    first, second = soba.use(search(pattern=r"start\nend"))[0].split("\n")
    assert first.endswith("xstart") and second.startswith("a:2:endz") and len(second) < 450


def test_ignored_files_are_searched_when_named_and_pointed_out_when_nothing_else_matches(
    soba, workspace
):
    names = ["deps/p/a.js", "deps/p/dist/b.js", "dist/c.js", "out/d.js", "e.log", "venv/f.py"]
    create(workspace, dict.fromkeys(names, "hit") | {"main.js": "other", ".git/HEAD": "ref"})
    create(workspace, {".gitignore": "deps/\ndist/\nout/*\n*.log\n", "venv/.gitignore": "*"})
    find = partial(search, pattern="hit", files_only=True)
    check(
        soba,
        (find(), "No matches.\n" + ignored("e.log, dist/c.js, out/d.js and 3 more")),
        (search(glob="*.log"), "No files.\n" + ignored("e.log")),
        (find(pattern="absent"), "No matches."),
        (find(pattern="hit|other"), "main.js"),
        (find(path="deps/p"), "deps/p/a.js\ndeps/p/dist/b.js"),
        (find(path="out"), "out/d.js"),
        (find(path="venv"), "venv/f.py"),
        (find(path="e.log"), "e.log"),
        (search(glob="dist/**,e.log,main.*"), "dist/c.js\ne.log\nmain.js"),
        (find(pattern="ref", glob=".git/*"), ".git/HEAD"),
    )


def test_tracked_files_and_nested_repositories(soba, workspace):
    names = ["a.gen", "build/kept", "build/made", "lock", "inner/b.gen", "clone/c"]
    create(workspace, dict.fromkeys(names, "hit") | {".ignore": "lock", "clone/d": "only"})
    create(workspace, {".gitignore": "build/\n*.gen\nclone/"})
    for command in ("init", "init inner", "init clone", "add -f a.gen build/kept lock"):
        subprocess.run([need("git"), *command.split()], cwd=workspace, check=True)
    check(
        soba,
        (search(pattern="hit", files_only=True), "a.gen\nbuild/kept\ninner/b.gen"),
        (search(pattern="only"), "No matches.\n" + ignored("clone/d")),
    )


def test_binary_files_and_a_late_nul(soba, workspace):
    late = "hit 1\n" + "hay\n" * 50_000 + "a\0b\nhit\0 2\n"
    create(workspace, {"early": "\0\0\nhit", "late": late, "none": "\0"})
    lines = "late:1:hit 1\nlate:50003:hit\N{SYMBOL FOR NULL} 2"
    check(
        soba,
        (search(pattern="hit"), f"{lines}\n[Binary files match: early. Give one as `path`.]"),
        (search(pattern=" 2", files_only=True), "late"),
        (search(pattern="hit", path="early"), "early:2:hit"),
        (search(pattern=r"a\x00b"), "late:50002:a\N{SYMBOL FOR NULL}b"),
    )


def test_other_encodings(soba, workspace):
    for codec in ("utf-16", "utf-8-sig", "latin-1"):
        create(workspace, {f"text/{codec}": 'say "café" now\r\n'.encode(codec)})
    for codec in ("utf-16-le", "utf-16-be", "utf-32"):
        create(workspace, {f"wide/{codec}": "a Wide one\n".encode(codec)})
    unicode = 'text/utf-16:1:say "café" now\ntext/utf-8-sig:1:say "café" now'
    every = f'text/latin-1:1:say "caf\ufffd" now\n{unicode}'
    wide = "wide/utf-16-be, wide/utf-16-le, wide/utf-32"
    check(
        soba,
        (search(pattern="^say.*now$"), every),
        (search(pattern='"[^"]+" now'), every),
        (
            search(pattern="café"),
            f"{unicode}\n[Only ASCII can match in files that are not UTF-8: text/latin-1.]",
        ),
        (
            search(pattern="wide one", ignore_case=True),
            f"No matches.\n[Matches as UTF-16 or UTF-32: {wide}. Use bash (iconv).]",
        ),
    )


def test_text_matches_in_either_normalisation(soba, workspace):
    text = "éé が 한 ≠"
    create(workspace, {form: normalize(form, text) for form in ("NFC", "NFD")} | {"plain": "ee"})
    patterns = [normalize(form, one) for form in ("NFC", "NFD") for one in (text, "^é{2} ")]
    check(soba, *((search(pattern=one, files_only=True), "NFC\nNFD") for one in patterns))


def test_links(soba, workspace):
    create(workspace, {"app/own": "hit", "shared/a": "hit", ".gitignore": "skipped"})
    links = {"file": "../shared/a", "lib": "../shared", "same": "own", "gone": "no", "loop": "loop"}
    for name, target in (links | {"skipped": "/"}).items():
        (workspace / "app" / name).symlink_to(target)
    note = "[Links not followed: app/lib. Try one as `path`.]"
    check(
        soba,
        (search(pattern="hit"), "app/own:1:hit\nshared/a:1:hit"),
        (search(pattern="hit", path="app"), f"app/file:1:hit\napp/own:1:hit\n{note}"),
        (search(pattern="hit", glob="app/same"), "app/same:1:hit"),
        (search(pattern="hit", glob="app/lib/**"), f"No matches.\n{note}"),
        (search(pattern="hit", path="app/lib"), "shared/a:1:hit"),
        (search(glob="app/**,!app/lib"), "app/file\napp/own\napp/same"),
    )


def test_no_note_names_a_hidden_path(soba, home):
    secret = {"id": "hit", "binary": "\0hit", "wide": "hit".encode("utf-16-le"), "old": b"\xe9 "}
    create(home / ".ssh", secret | {"A.TXT": "hit"})
    create(home, {".gitignore": "id\n.aws\nout", ".aws/key": "hit", "out/a": "", "notes": ""})
    (home / ".ssh/link").symlink_to("/")
    (home / "key").symlink_to(".ssh/id")
    calls = [search(pattern=one) for one in ("hit", "é")]
    calls += [search(pattern="hit", glob=one) for one in ("*.txt", ".aws/**", "id", "key")]
    for result in soba.use(calls, workspace=home):
        assert result.startswith("No matches.") and "ssh" not in result and "aws" not in result


@only_linux
def test_names_that_could_be_misread_are_quoted(soba, workspace):
    names = ["a\nb", "c:1:d", "e:f", os.fsdecode(b"g\xff"), "h\n./i"]
    create(workspace, dict.fromkeys(names, "hit\n"))
    shown = ['"a\\nb"', '"c:1:d"', "e:f", '"g\\udcff"', '"h\\n./i"']
    check(
        soba,
        (search(), "\n".join(shown)),
        (search(pattern="hit"), "\n".join(f"{name}:1:hit" for name in shown)),
    )


@only_linux
def test_a_matching_file_whose_lines_do_not_fit_in_memory_is_named(soba, workspace):
    create(workspace, {"a": "hit", "b": "hay\n" * 3000 + "hit", "c": "hit"})
    os.truncate(workspace / "b", 200 << 20)
    expected = "a:1:hit\nc:1:hit\n[Matches that cannot be shown: b. Use bash.]"
    check(soba, (search(pattern="hit"), expected))


def test_a_search_that_runs_out_of_time_says_so(soba, workspace, monkeypatch):
    create(workspace, {"a": "hit"})
    monkeypatch.setattr(files, "_EXTRA_SECONDS", 0)
    note = "[To save time, files were searched only up to a NUL byte.]"
    check(soba, (search(pattern="hit"), f"a:1:hit\n{note}"))
    monkeypatch.setattr(files, "TIMEOUT_SECONDS", 0)
    result = soba.use(search(pattern="hit"))[-1]
    assert result.startswith("[More files may match.") and result.endswith("[Stopped after 0 s.]")


def test_a_search_that_stops_at_a_full_page_says_that_its_count_is_low(
    soba, workspace, monkeypatch
):
    create(workspace, dict.fromkeys("abcde", "hit"))
    monkeypatch.setattr(files, "_OVERFLOW_SECONDS", 0)
    [result] = soba.use(search(pattern="hit"), overrides={"limits": {"searchResults": 2}})
    assert result.count(":1:hit") == 2 and "+ files have more" in result


def test_a_system_folder_is_never_entered(soba, workspace, tmp_path, monkeypatch):
    top = tmp_path / "top"
    create(top, {"proc/1/environ": "hit", "usr/proc/a": "hit"})
    (top / "link").symlink_to("proc/1/environ")
    monkeypatch.setattr("soba.policy.system_folders._NAMES", (f"{top}/proc/",))
    expected = f"{top}/usr/proc/a:1:hit\n[Links not followed: {top}/link. Try one as `path`.]"
    check(soba, (search(pattern="hit", path=str(top)), expected), overrides={"permissions": "full"})
