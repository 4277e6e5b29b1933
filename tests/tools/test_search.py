import sys

import msgspec
import pytest

from soba.tools.search import SearchTool
from support.script import call
from support.search import check, create, search


def test_matches_come_in_order_with_paths_that_the_other_tools_take(soba, workspace):
    create(workspace, {"b.py": "x\r\nneedle\r\n", "a/c d.py": "needle 1\n", "bin": "\0needle"})
    assert soba.use(
        search(pattern="ne+dle"),
        search(pattern="needle", path="a"),
        search(pattern="needle$", path="b.py"),
        search(pattern="absent"),
    ) == [
        "a/c d.py:1:needle 1\nb.py:2:needle\n[Binary files match: bin. Give one as `path`.]",
        "a/c d.py:1:needle 1",
        "b.py:2:needle",
        "No matches.",
    ]


@pytest.mark.parametrize("repository", [{}, {".git/HEAD": "needle"}], ids=["folder", "repository"])
def test_ignore_files_hold_even_against_a_glob(soba, workspace, repository):
    files = {".gitignore": "out/\n*.gen.py\n", ".ci/run": "", "out/a.py": "needle"}
    create(workspace, files | {"a.gen.py": "needle", "a.py": "needle"} | repository)
    assert soba.use(search(), search(pattern="needle"), search(glob="*.py")) == [
        ".ci/run\n.gitignore\na.py",
        "a.py:1:needle",
        "a.py",
    ]


def test_globs(soba, workspace):
    create(workspace, dict.fromkeys(["a.py", "b.md", "src/c.py", "src/deep/d.py", "src/e.ts"], ""))
    expected = {
        "*.py": "a.py src/c.py src/deep/d.py",
        "src/*.py": "src/c.py",
        "src/**/*.py": "src/c.py src/deep/d.py",
        "*.{md,ts}": "b.md src/e.ts",
        "!*.py": "b.md src/e.ts",
        "src/deep/": "src/deep/d.py",
        "*.go": "No files.",
        "*.md, *.ts": "b.md src/e.ts",
        "!*.py,!*.md": "src/e.ts",
        "!/*.py": "b.md src/c.py src/deep/d.py src/e.ts",
        f"{workspace}/*.py": "a.py",
        "/src/*.py": "src/c.py",
        f"{workspace}/src/*.ts": "src/e.ts",
        "[^ac].py": "src/deep/d.py",
    }
    results = soba.use([search(glob=glob) for glob in expected])
    assert [result.replace("\n", " ") for result in results] == list(expected.values())
    assert soba.use(search(path="src", glob="!src/deep/**"))[-1] == "src/c.py\nsrc/e.ts"


def test_a_cut_result_is_the_first_in_order_and_says_so(soba, workspace):
    create(workspace, {f"{n:03}": "needle\n" for n in range(100)})
    (result,) = soba.use(search(pattern="needle"), overrides={"limits": {"searchResults": 2}})
    assert result.startswith("000:1:needle\n001:1:needle\n[Cut after 2 results.")


def test_long_lines_and_a_small_window_bound_the_result(soba, workspace):
    create(workspace, {"a": ("needle" + "x" * 5000 + "\n") * 150})
    (result,) = soba.use(search(pattern="needle"), overrides={"contextWindow": 8192})
    assert len(result) <= 8192 and "[Cut after" in result
    assert max(map(len, result.split("\n"))) < 400


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit on memory")
def test_a_line_too_long_for_memory_does_not_hide_the_other_files(soba, workspace):
    create(workspace, {"dump": "x" * (50 << 20), "small": "needle\n"})
    folder, file = soba.use(search(pattern="needle"), search(pattern="needle", path="dump"))
    (workspace / "dump").unlink()
    assert folder.startswith("small:1:needle\n[Files over 4 MiB were skipped")
    assert "too long for search" in file


def test_arguments_are_never_options_or_shell_text(soba, workspace):
    create(workspace, {"--version": "--files $(id)\n"})
    assert soba.use(search(pattern=r"--files \$\(id\)", path="--version", glob="--*")) == [
        "--version:1:--files $(id)"
    ]


def test_the_users_ripgrep_configuration_is_not_used(soba, workspace, home, monkeypatch):
    create(home, {"rg": "--invert-match\n"})
    monkeypatch.setenv("RIPGREP_CONFIG_PATH", str(home / "rg"))
    create(workspace, {"a": "needle\nhay\n"})
    assert soba.use(search(pattern="needle")) == ["a:1:needle"]


def test_a_bad_call_gets_its_reason(soba):
    expected = {
        "Escape a literal": search(pattern="f("),
        "does not exist": search(path="*.py"),
        "only a line ending": search(pattern=r"a\x0ab"),
        "look-around": search(pattern="(?<=a)b"),
        "context": search(pattern="a", context=-1),
        "`pattern` is over": search(pattern="a" * 20_000),
        "`glob` is over": search(glob="[" * 5000),
        "Cannot search": search(pattern="a\0"),
        "alternatives": search(glob="{a,b}" * 8),
    }
    for result, message in zip(soba.use([*expected.values()]), expected, strict=True):
        assert message in result


def test_a_key_that_is_cut_is_still_hidden(soba, workspace):
    key = "sk-proj-" + "".join(f"{n:02}" for n in range(32))
    lines = [
        "key=" + "x" * 260 + f"{key};",
        key + "x" * 70 + "key=" + "x" * 300,
        f"key={key[30:]};",
        "key=sk-proj-other",
    ]
    create(workspace, {"a": "\n".join(lines), "b": "x" * 960 + key})
    found, page = soba.use(
        [search(pattern="key="), call("read", path="b")],
        overrides={"apiKey": key, "limits": {"readBytes": 1000}},
    )
    assert "x[key hidden] [...]\n" in found and "2:[...] [key hidden]x" in found
    assert found.endswith(" 3:key=[key hidden];\n 4:key=sk-proj-other")
    assert "x[key hidden]\n" in page


def test_context_files_only_and_ignore_case(soba, workspace):
    create(workspace, {"a": "1\nhit\n3\nhit\n5\n6\n7\nHIT\n", "b": "hit\n" * 4, "c": "HIT"})
    check(
        soba,
        (search(pattern="hit"), "a:2:hit\na:4:hit\nb\n 1:hit\n 2:hit\n 3:hit\n 4:hit"),
        (
            search(pattern="hit", path="a", context=1, ignore_case=True),
            "a\n 1-1\n 2:hit\n 3-3\n 4:hit\n 5-5\n 7-7\n 8:HIT",
        ),
        (search(pattern="hit", path="c", context=10**30, ignore_case=True), "c\n 1:HIT"),
        (search(pattern="hit", files_only=True, context=2), "a\nb"),
        (search(pattern="hit", files_only=True, ignore_case=True), "a\nb\nc"),
        (search(pattern="HIT", glob="c", context=None, multiline=None), "c:1:HIT"),
    )


def test_a_match_across_lines_with_either_line_ending(soba, workspace):
    create(workspace, {"crlf": "f(\r\n  x)\r\n", "lf": "f(\n  x)\n", "log": "1%\r99% done\r\n"})
    both = "crlf:1:f(\ncrlf:2:  x)\nlf:1:f(\nlf:2:  x)"
    check(
        soba,
        (search(pattern=r"f\(.*?\)"), "No matches."),
        (search(pattern=r"f\(.*?\)", multiline=True), both),
        (search(pattern=r"\($\s+x\)$", multiline=True), both),
        (search(pattern=r"f\(\n  x"), both),
        (search(pattern="f\\(\n  x"), both),
        (search(pattern=r"f\([\r\n ]+x"), both),
        (search(pattern=r"f\([\s\S]*?x"), both),
        (search(pattern=r"f\([^\n]+x|\s+$"), "No matches."),
        (search(pattern=r"^1%.*done$", files_only=True), "log"),
        (search(pattern=r"%\s99", files_only=True), "log"),
        (search(pattern=r"\(\r$"), "crlf:1:f("),
        (search(pattern=r"\(\r\n", files_only=True), "crlf"),
        (search(pattern="(?x) f # the name\n \\("), "crlf:1:f(\nlf:1:f("),
    )


def test_a_cut_says_how_much_is_left_and_keeps_no_stray_context(soba, workspace):
    create(workspace, {"a": "hit\n2\nhit\n4\n5\n6\nhit\n", "b": "hit", "c": "hit", "d": "hit"})
    narrow = "more. Narrow `pattern`, `path` or `glob`.]"
    check(
        soba,
        (search(pattern="hit", files_only=True), f"a\nb\n[Cut after 2 results. 2 {narrow}"),
        (
            search(pattern="hit", context=1),
            f"a\n 1:hit\n 2-2\n 3:hit\n 4-4\n[Cut after 2 results. 4 files have {narrow}",
        ),
        (search(pattern="hit", glob="b,c"), "b:1:hit\nc:1:hit"),
        (
            search(pattern="hit", path="a"),
            f"a:1:hit\na:3:hit\n[Cut after 2 results. 1 file has {narrow}",
        ),
        overrides={"limits": {"searchResults": 2}},
    )


def test_context_never_takes_the_place_of_the_match(soba, workspace):
    create(workspace, {"a": ("x" * 290 + "\n") * 100 + "hit"})
    check(
        soba, (search(pattern="hit", context=100), "a:101:hit"), overrides={"contextWindow": 8192}
    )


def test_the_full_schema_adds_little_to_a_request():
    full, short = (len(msgspec.json.encode(s)) for s in (SearchTool.spec, SearchTool.short_spec))
    assert full - short <= 330
