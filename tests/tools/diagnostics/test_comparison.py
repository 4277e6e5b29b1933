"""Which of a file's errors are new."""

from hypothesis import given
from hypothesis import strategies as st

from soba.tools.diagnostics.change import Problem
from soba.tools.diagnostics.comparison import CheckedText, new_problems


def checked(lines):
    """A file in which each line with `bad` has the same error."""
    errors = [
        Problem(n, line.index("bad") + 1, "no") for n, line in enumerate(lines, 1) if "bad" in line
    ]
    return CheckedText("\n".join(lines), errors)


def new_lines(before, after):
    return [one.line for one in new_problems(checked(before.split()), checked(after.split()))]


def test_of_like_errors_the_added_one_is_new():
    assert new_lines("a bad b", "bad x a bad b") == [1]
    assert new_lines("a bad b", "a bad b bad") == [4]
    assert new_lines("bad1 a b c", "ok a b c bad2") == [5]


def test_an_error_stays_old_when_its_line_is_edited_or_moved():
    assert new_lines("a bad b", "a (bad) b") == []
    assert new_lines("bad a b c d", "a b c d bad") == []
    many = " ".join(map(str, range(3000)))
    assert new_lines(f"a {many} bad b", f"x y {many} bad c") == []


def test_an_error_stays_old_when_its_message_follows_the_change():
    before = [Problem(1, 1, "Expected `Old`", "E1"), Problem(2, 1, "Defined on line 1")]
    added = Problem(2, 1, "Other", "E2")
    after = [Problem(2, 1, "Expected `New`", "E1"), Problem(3, 1, "Defined on line 2"), added]
    assert new_problems(CheckedText("a\nb", before), CheckedText("x\na\nb", after)) == [added]


def test_an_error_at_a_first_use_stays_old_when_the_first_use_is_another():
    problem = [Problem(1, 1, "no")]
    assert new_problems(CheckedText("a\nb", problem), CheckedText("x\na\nb", problem)) == []


LINES = st.lists(st.sampled_from(["a", "b", "", "bad", " bad", "bad()"]), max_size=12)


@given(LINES, LINES, st.integers(0, 12), st.randoms())
def test_only_inserted_errors_are_new(lines, inserted, at, random):
    after = [*lines[:at], *inserted, *lines[at:]]
    assert len(new_problems(checked(lines), checked(after))) == len(checked(inserted).problems)
    assert new_problems(checked(after), checked(random.sample(after, len(after)))) == []
    assert new_problems(checked(after), checked(lines)) == []
