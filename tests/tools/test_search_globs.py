import re
from fnmatch import fnmatchcase
from pathlib import Path
from unicodedata import normalize

from hypothesis import example, given, settings
from hypothesis import strategies as st

from soba.core.errors import ToolError
from soba.tools.search.globs import Globs
from support.search import check, create, search

ROOT = Path("/top/workspace")
NAMES = st.text("ab.[]()-^+@é$", min_size=1, max_size=6).filter(lambda name: name.strip("."))
SYNTAX = st.sampled_from([*"ab./*?[]{},!\\ ", "**/", "*.b", "{a,b}"])
GLOBS = st.lists(SYNTAX, max_size=6).map("".join)
PATHS = st.lists(st.sampled_from(["a", "b", "a.b", "b.a", "{a}", "a.{b}"]), min_size=1, max_size=3)


def test_brackets_parentheses_and_braces_in_names(soba, workspace):
    page, slug = "app/[lang]/(shop)/page.tsx", "app/[[...slug]]/[post-id].ts"
    template = "{{name}}/setup.py"
    create(workspace, dict.fromkeys([page, slug, template, "app/en/a.ts", "app/en/b.js"], "hit"))
    expected = {
        "app/[lang]/(shop)/**": page,
        r"app/\[lang\]/\(shop\)/**": page,
        "app/[[]lang[]]/**/*.{ts,tsx}": page,
        "**/(shop)/*": page,
        "[lang]": page,
        "app/[[...slug]]/*": slug,
        "[post-id].[jt]s": slug,
        "[a-b].[jt]s": "app/en/a.ts\napp/en/b.js",
        "app/**,!app/[lang]/**,!**/[[...slug]]/**,![!a].js": "app/en/a.ts",
        "{{name}}/*.py": template,
        r"\{\{name\}\}/**": template,
    }
    check(
        soba,
        *((search(glob=glob), files) for glob, files in expected.items()),
        (search(pattern="hit", path="app/[lang]", glob="(shop)/**"), f"{page}:1:hit"),
    )


def test_folder_names_and_where_a_glob_starts(soba, workspace):
    cafe = normalize("NFD", "café.md")
    create(workspace, dict.fromkeys(["src/tests/a.py", "src/next.js/b.ts", "c.js", cafe], "hit"))
    test = "src/tests/a.py"
    check(
        soba,
        (search(glob="tests"), test),
        (search(glob="src/tests"), test),
        (search(glob="*.js"), "c.js"),
        (search(glob="*.js *.py"), f"c.js\n{test}"),
        (search(glob="!*.js,!tests,!*.{md,txt}"), "src/next.js/b.ts"),
        (
            search(glob="!*.js,tests,*.md"),
            "src/next.js/b.ts\n"
            "[A leading ! excludes every item of `glob`. Put those to include first.]",
        ),
        (search(path="src", glob="tests/*.py"), test),
        (search(path="src", glob="./src/tests/*.py"), test),
        (search(path="src/tests", glob=f"{workspace}/src/**/*.py"), test),
        (search(glob=normalize("NFC", "café.*")), cafe),
        (search(glob="tests/*.py"), f"No files.\n[With **/ before it, `glob` selects: {test}.]"),
        (
            search(pattern="hit", path="src", glob="*.go"),
            "No matches.\n[`glob` selects no file to search in src/.]",
        ),
        (search(pattern="absent", glob="*.py"), "No matches."),
    )


def test_names_in_another_case_are_pointed_out(soba, workspace):
    create(workspace, {"a.sql": "hit", "B.SQL": "hit", "C.SQL": ""})
    note = "[With `ignore_case`, `glob` also selects: B.SQL.]"
    check(
        soba,
        (search(pattern="hit", glob="*.sql"), f"a.sql:1:hit\n{note}"),
        (search(glob="*.sql", ignore_case=True), "B.SQL\nC.SQL\na.sql"),
    )


@settings(max_examples=50)
@given(st.lists(NAMES, min_size=1, max_size=4))
def test_a_path_selects_itself_as_it_is_or_escaped(names):
    path = "/".join(names)
    for glob in (path, re.sub(r"[][()]", r"\\\g<0>", path), f"{ROOT}/{path}"):
        assert Globs(glob, ROOT, ROOT).selects(path)
        assert Globs(f"{glob}/**", ROOT, ROOT).selects(f"{path}/x/y")
        assert not Globs(f"!{glob}", ROOT, ROOT).selects(path)


@settings(max_examples=50)
@given(
    st.lists(st.sampled_from(["a", "*", "?", "[ab]", "[!a]", "[a-c]"]), min_size=1),
    st.text("abc", min_size=1),
)
def test_a_class_matches_as_in_fnmatch(pieces, name):
    glob = "".join(pieces)
    assert Globs(glob, ROOT, ROOT).selects(name) == fnmatchcase(name, glob)


@example("!?", ["a.b", "b.a"])
@settings(max_examples=50)
@given(GLOBS, PATHS)
def test_no_shortcut_drops_a_selected_file(glob, names):
    try:
        globs = Globs(glob, ROOT, ROOT)
    except ToolError:
        return
    if globs.selects("/".join(names)):
        assert all(globs.may_select_below("/".join(names[:n])) for n in range(1, len(names)))
        types = [o.partition(":")[2] for o in globs.type_options() if "--type-add" in o]
        assert not types or any(fnmatchcase(names[-1], wanted) for wanted in types)
