import sys

import pytest

from support.script import call


def search(**arguments):
    return call("search", **arguments)


def create(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def test_matches_come_in_order_with_paths_that_the_other_tools_take(soba, workspace):
    create(workspace, {"b.py": "x\r\nneedle\r\n", "a/c d.py": "needle 1\n", "bin": "\0needle"})
    assert soba.use(
        search(pattern="ne+dle"),
        search(pattern="needle", path="a"),
        search(pattern="needle$", path="b.py"),
        search(pattern="absent"),
    ) == [
        "a/c d.py:1:needle 1\nb.py:2:needle",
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
        "!*.py,*.md": "src/e.ts",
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
        "within one line": search(pattern="a\\nb"),
        "Cannot search": search(pattern="a\0"),
        "alternatives": search(glob="{a,b}" * 8),
    }
    for result, message in zip(soba.use(*expected.values()), expected, strict=True):
        assert message in result


def test_a_key_that_is_cut_is_still_hidden(soba, workspace):
    key = "sk-proj-" + "".join(f"{n:02}" for n in range(32))
    lines = ["x" * 224 + f" key={key};", f"key={key[30:]};", "key=sk-proj-other"]
    create(workspace, {"a": "\n".join(lines), "b": "x" * 960 + key})
    found, page = soba.use(
        [search(pattern="key="), call("read", path="b")],
        overrides={"apiKey": key, "limits": {"readBytes": 1000}},
    )
    assert " key=[key hidden] [..." in found
    assert found.endswith("a:2:key=[key hidden];\na:3:key=sk-proj-other")
    assert "x[key hidden]\n" in page
