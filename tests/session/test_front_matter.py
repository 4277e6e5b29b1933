"""Front matter and arguments as people write them."""

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from soba.core.command_text import as_typed, command_message
from soba.core.errors import ToolError
from soba.session.command_arguments import fill_template, join_arguments, split_arguments
from soba.session.front_matter import split_front_matter
from soba.session.prompt_file import parse_prompt_file

NOT_YAML = "note: Use when: asked\n"


def parse(front, codex=""):
    return parse_prompt_file(f"---\n{front}\n---\n# The title\nBody\n", codex)


@pytest.mark.parametrize("beside", ["", NOT_YAML])
@pytest.mark.parametrize(
    ("front", "field", "value"),
    [
        ("description: Use when: asked", "description", "Use when: asked"),
        ("description: Use when:\n  asked: twice", "description", "Use when: asked: twice"),
        ("description: >-\n\tOne\n\ttwo", "description", "One two"),
        ("description:\tCafé", "description", "Café"),
        ('description: "Fast" or "slow"', "description", '"Fast" or "slow"'),
        ("description: `npm` helper", "description", "`npm` helper"),
        ("description: A\nwhen_to_use: B", "description", "A B"),
        ("name: x", "description", "The title"),
        ("argument-hint: [a] [b]", "argument_hint", "[a] [b]"),
        ("argument-hint: [a: b, c]", "argument_hint", "[a: b, c]"),
        ('argument-hint: "<a>"', "argument_hint", "<a>"),
        ("arguments: [issue, branch]", "argument_hint", "[issue] [branch]"),
        ("arguments:\n- name: issue\n  required: true", "argument_names", ("issue",)),
        ("disable-model-invocation: True", "for_model", False),
        ("disable-model-invocation:yes", "for_model", False),
        ("disableModelInvocation: 'true' # mine", "for_model", False),
        ("metadata:\n  disable-model-invocation: true", "for_model", False),
        ("user-invokable: No", "for_user", False),
        ("paths: *.ts, src/**/*.{js,jsx}", "paths", ("*.ts", "src/**/*.{js,jsx}")),
        ("paths: [*.ts, '*.js']", "paths", ("*.ts", "*.js")),
        ('paths:\n\t- **/*.ts\n\t# no\n\t- "a b/*"', "paths", ("**/*.ts", "a b/*")),
    ],
)
def test_a_field(front, field, value, beside):
    assert getattr(parse(beside + front), field) == value


@pytest.mark.parametrize(
    "front",
    [
        "disallowed-tools: Write, Bash(git push:*)",
        "disallowed-tools: Write Bash(git push:*)",
        "disallowedTools: [Write, Bash(git push:*)]",
        "disallowed_tools:\n- Write\n- 'Bash(git push:*)'",
        "disallowed-tools: Write\ndisallowed-tools: Bash(git push:*)",
    ],
)
def test_lists_of_tools(front):
    assert [rule.text for rule in parse(front).rules] == ["Write", "Bash(git push:*)"]


@pytest.mark.parametrize(
    ("text", "codex", "cause"),
    [
        ("---\nuser-invocable: perhaps\n---\nx", "", "true or false"),
        ("---\ndescription: x\n  disable-model-invocation: true\n---\nx", "", "cannot be read"),
        ("<!-- hi -->\n---\ndisallowed-tools: Bash\n---\nx", "", "cannot be read"),
        ("---\ndescription: x\nBody", "", "no closing"),
        ("---\ndisallowed-tools: Bash(rm\n---\nx", "", "not a tool's name"),
        ("---\ndisallowed-tools:\n  Bash: true\n---\nx", "", "list of strings"),
        ("---\ndisallowed-tools: Read(.env)\n---\nx", "", "denyPaths"),
        ("---\npaths: ../up/*\n---\nx", "", r"has `\.\.`"),
        ("---\npaths: " + "{a,b}" * 40 + "\n---\nx", "", "too many"),
        ("---\nhooks:\n  PreToolUse:\n  - matcher: Bash\n---\nx", "", "guard tool calls"),
        ("---\ncontext: fork\nagent: auditor\n---\nx", "", "auditor"),
        ("---\nenabled: false\n---\nx", "", "turns it off"),
        ("\n", "", "empty"),
        ("x", "policy:\n  products: [chatgpt]", "limits it to chatgpt"),
        ("x", "policy:\n  only_on_tuesdays: true", "must hold only"),
        ("x", "allow_implicit_invocation: false", "must hold only"),
    ],
)
def test_a_restriction_is_never_dropped(text, codex, cause):
    with pytest.raises(ToolError, match=cause):
        parse_prompt_file(text, codex)


@pytest.mark.parametrize(
    ("template", "arguments", "expected"),
    [
        ("$2 then $1", "a 'b c'", "b c then a"),
        ("$1|$2", "don't “stop now”", "don't|stop now"),
        ("$1|$2|$ARGUMENTS", r"$2 \1$ARGUMENTS", r"$2|\1$ARGUMENTS|$2 \1$ARGUMENTS"),
        ("$100, $1.50, $1,000, $5 or $1.", "a", "$100, $1.50, $1,000, $5 or a."),
        (r"\$1 \$HOME $HOME $1", "a", r"$1 \$HOME $HOME a"),
        ("$1 [$2]", "a", "a []"),
        ("awk '{print $1}' $ARGUMENTS", "", "awk '{print $1}' "),
        ("$ARGUMENTS[1] $issue ${DIR}", "a b", "b a /d"),
        ("Review.", 'a "b', 'Review.\n\nARGUMENTS: a "b'),
        ("Fix $1", "7 quickly", "Fix 7\n\nARGUMENTS: 7 quickly"),
    ],
)
def test_placeholders(template, arguments, expected):
    assert fill_template(template, arguments, ["issue"], {"DIR": "/d"}) == expected


PIECES = ["paths", "description", "policy", "disallowed-tools", "- ", ": ", "\n", "  ", "Bash", "a"]
SOUP = st.lists(st.sampled_from([*PIECES, *"\t:[]{}()\"'*&!>|#,\\é\0"]), max_size=25).map("".join)
WORDS = st.lists(st.text("ab $1\\=", min_size=1, max_size=5), max_size=4)


@given(SOUP, SOUP)
@settings(max_examples=60)
def test_no_other_field_can_undo_a_restriction(front, codex):
    try:
        file = parse(f"disable-model-invocation: true\n{front}", codex)
    except ToolError as error:
        assert str(error).endswith(".")
    else:
        assert not file.for_model and file.body.endswith("Body")


@given(st.dictionaries(st.sampled_from(["a", "b-c"]), SOUP | st.lists(SOUP, max_size=2)))
@settings(max_examples=40)
def test_valid_yaml_is_read_as_yaml(fields):
    text = f"\ufeff---\n{yaml.safe_dump(fields)}---\nBody".replace("\n", "\r\n")
    assert split_front_matter(text) == (fields, "\nBody")


@given(st.lists(st.sampled_from(["$1", "$2", "$ARGUMENTS", "$100", "x"])).map(" ".join), WORDS)
@settings(max_examples=60)
def test_no_argument_is_lost_or_changed(template, words):
    typed = join_arguments(words)
    assert split_arguments(typed) == words
    text = fill_template(template, typed, (), {})
    assert all(word in text for word in words)
    assert as_typed(command_message(f"/x {typed}", text)) == f"/x {typed}"
