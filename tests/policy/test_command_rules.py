"""Which commands run, which ask and which are refused."""

import os
import shlex
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from soba import ConfigError, Decision
from soba.policy.shell_parser import parse
from support.programs import need
from support.script import bash


@pytest.fixture
def verdicts(soba, home):
    """What becomes of each command when every question is answered with no."""
    # A file in their place turns snapshots off, which would take most of the time.
    (home / ".soba").mkdir(exist_ok=True)
    (home / ".soba/snapshots").touch()

    def judge(commands, escalate=None, **overrides):
        asked = []
        results = soba.use(
            *(
                bash(command, escalate=escalate) if escalate else bash(command)
                for command in commands
            ),
            overrides={"maxTurns": 0, **overrides},
            approve=lambda request: asked.append(request.subject),
        )
        return {
            command: "asks" if command in asked else "denied" if "forbids" in result else "runs"
            for command, result in zip(commands, results, strict=True)
        }

    return judge


def expecting(**groups):
    return {command: verdict for verdict, commands in groups.items() for command in commands}


@pytest.mark.parametrize("how", [{"permissions": "ask"}, {"escalate": "to test"}])
def test_each_part_needs_its_own_allowance(verdicts, how):
    expected = expecting(
        runs=[
            "cd . && echo a | echo b; git 'status' -s",
            'echo "$(echo a)" $HOME 2>&1 >/dev/null',
            "echo a \\\n  b # note",
            "echo <<'END'\n`touch x` $(touch x)\nEND",
        ],
        asks=[
            "cd . && touch x",
            "echo a\ntouch x",
            "echo | echo | echo a\ntouch x 2>/dev/null",
            "echo <<\\END-OF\na\nEND-OF\ntouch x",
            "echo a\n\\touch x",
            "echo a & touch x",
            "echo $(touch x)",
            'echo "`touch x`"',
            "echo <(touch x)",
            "echo ${a:-`touch x`}",
            "echo <<END\n`touch x`\nEND",
            "echo a\\\n#$(touch x)",
            "echo <<END\n$a`touch x`\nEND",
            "echo <<'END' \"a\nb\"; touch x\nEND\n",
            "echo <<'END'\na\nEND\ntouch x",
            "echo a > x",
            "echo a >& x",
            "> x",
            "PATH=. echo a",
            "echo() { cd; }; echo",
            "echo $((a))",
            "echoes",
            "./echo",
            "ec\\\nho2",
            "echo\\\nes",
            "git log",
            "git -c core.pager=x status",
            "git $a",
            "echo 'open",
        ],
    )
    assert verdicts(expected, allowCommands=["cd", "echo", "git status"], **how) == expected


@pytest.mark.parametrize("mode", ["auto", "full"])
def test_one_denied_part_denies_the_whole(verdicts, workspace, mode):
    expected = expecting(
        denied=[
            "touch x && git clean -fd",
            "echo $(git clean)",
            "if true; then (git clean); fi",
            "A=1 /usr/bin/git -C . 'cl'ean",
            "\\git clean",
            "git 2>/dev/null clean",
            "ls | sort | head -3\ngit clean 2>/dev/null",
            'cat > f <<< "$(git clean)"',
            "true | git >/dev/null clean",
            "env A=1 timeout 5 git clean",
            "find . -exec git clean ';'",
            *(f"bash {a} 'git clean'" for a in ("-norc -c", "-c -e", "-c --", "-co pipefail")),
            "bash -ec 'eval \"git clean\"'",
        ],
        asks=[
            *("cat <<<\r\nclean", "$a clean", "git {clean,x}", 'sh -c "$a"', "echo ("),
            *('bash <<< "git clean"', "echo git clean | sh -e", "sh -s a <<'E'\ngit clean\nE"),
            *(f"echo git clean | bash {a}" for a in ("-euo pipefail", "-es a", "+x", "/dev/stdin")),
            *(f"echo git clean | bash {a}" for a in ("$a -s", "-login", "-oe pipefail")),
            "echo git clean | source /dev/stdin",
            "echo git clean | bash -norc",
        ],
        runs=[
            "bash --version",
            "sh -e script -s",
            "true | xargs -n1 bash -n",
            "echo git clean",
            "git cleanup",
            "echo 'git clean'",
        ],
    )
    rules = {"denyCommands": ["git clean"], "allowCommands": ["git"]}
    assert verdicts(expected, permissions=mode, **rules) == expected
    assert not (workspace / "x").exists()


def test_auto_mode_asks_only_before_work_is_discarded(verdicts, workspace):
    (workspace / "Makefile").touch()
    expected = expecting(
        asks=[
            "git reset --hard",
            "true && git -C . clean -xfd",
            "git checkout -- a",
            "git checkout .",
            "git checkout Makefile",
            "git checkout HEAD a",
            "git restore a",
            "git switch -f main",
            "git stash drop",
            "git branch -D old",
            "git push origin +main",
            "sh -c 'git push --force'",
        ],
        runs=[
            "git reset HEAD~",
            "git clean -n",
            "git checkout -b new main",
            "git checkout v1.2",
            "git restore --staged a",
            "git stash",
            "ls | sort | head -3\nls nope 2>/dev/null",
            'cat > f <<< "x"; cat 2>&1 <<< 1',
            "cat <<'END-OF'\n`\nEND-OF\ncat <<\\EOF\n$(\nEOF",
            "git commit -m 'git reset --hard'",
            'for f in *; do [[ -f $f ]] && echo "${f%.*}" $((1 + 2)); done > list',
            "cat <<'END' 2>&1 | tail -1; ls\n\\section{a}\nEND",
            "cat > c <<END\nToday: $(date)\nEND\n# it's `done`\necho ${a:-b c} # $(",
            'a=echo; "$a" b',
            "cat > a.md <<'END'\n```\n$(\n```\nEND",
            "cat <<END > b.md\n\\`a\\` $HOME\nEND\ncat b.md",
            "git commit -m \"$(cat <<'END'\nIt's `done`\nEND\n)\"",
            "grep -E '^a$' Makefile; echo \"costs 5$\" a#b; awk '{print $1}' Makefile",
        ],
    )
    assert verdicts(expected) == expected


def test_removing_a_git_folder_asks(verdicts, workspace):
    for name in (".git", "vendor/.git"):
        (workspace / name).mkdir(parents=True)
    expected = expecting(
        asks=[
            "rm -rf .git",
            "mv ./.git/ old",
            "sh -c 'rm -rf .git/objects/*'",
            "rm -rf .[!.]*",
            'rm -rf "$PWD/.git"',
            "rm -rf vendor",
            "rm -rf ../workspace",
            "find . -name .git -exec rm -rf {} +",
            "find . -mindepth 1 -delete",
        ],
        runs=[
            "rm -rf .git/index.lock .gitignore .github build/* *.o; ls .git; mv a vendor",
            "find . -name '*.pyc' -not -path './.git/*' -delete",
        ],
    )
    assert verdicts(expected, allowCommands=["rm", "mv"]) == expected


def test_a_discarding_command_is_allowed_only_by_name(verdicts):
    expected = expecting(runs=["git stash drop -q", "git status"], asks=["git reset --hard"])
    assert verdicts(expected, allowCommands=["git", "git stash drop"]) == expected


@pytest.mark.parametrize("mode", ["read-only", "auto"])
def test_with_no_sandbox_every_command_asks(verdicts, monkeypatch, mode):
    monkeypatch.setenv("SOBA_SANDBOX", "none")
    found = verdicts(["ls", "pwd"], permissions=mode, allowCommands=["pwd"])
    assert found == {"ls": "asks", "pwd": "runs" if mode == "auto" else "asks"}


def test_full_mode_neither_asks_nor_confines(verdicts, tmp_path):
    expected = expecting(runs=["touch ../beside", "git reset --hard", "echo ("])
    assert verdicts(expected, permissions="full") == expected
    assert (tmp_path / "beside").exists()


def test_a_remembered_answer_covers_one_command_in_one_place(soba, tmp_path):
    asked = []

    def approve(request):
        asked.append((request, (tmp_path / "beside").exists()))
        return Decision(True, remember=True)

    soba.use(
        bash("touch ../beside"),
        bash("touch ../beside"),
        bash("touch ../beside", escalate="It is outside."),
        bash("touch ../beside two"),
        overrides={"permissions": "ask"},
        approve=approve,
    )
    assert [written for _, written in asked] == [False, False, True]
    escalation = asked[1][0]
    assert (escalation.kind, escalation.subject) == ("command", "touch ../beside")
    assert "It is outside." in escalation.reason


@pytest.mark.parametrize("name", ["git", "ssh"])
def test_an_escalation_asks_about_a_program_in_a_writable_folder(
    soba, workspace, monkeypatch, name
):
    monkeypatch.setenv("PATH", f"{workspace}/bin:{os.environ['PATH']}")
    asked = []

    def approve(request):
        asked.append(request.reason)
        return Decision(len(asked) == 1, remember=True)

    allowed, remembered = bash("git version", escalate="to"), bash("env git help", escalate="to")
    results = soba.use(
        allowed,
        remembered,
        bash(f"mkdir bin; ln -s /bin/true bin/{name}"),
        allowed,
        remembered,
        overrides={"allowCommands": ["git version"]},
        approve=approve,
    )
    assert ["Denied" in result for result in results] == [False, False, False, True, True]
    assert [f"{workspace}/bin/{name}" in reason for reason in asked] == [False, True, True]


def test_with_nobody_to_ask_an_escalation_is_denied(soba, tmp_path):
    escalated, unclear = soba.use(bash("touch ../beside", escalate="please"), bash("echo ("))
    assert "Denied" in escalated and "cannot tell which commands" in unclear
    assert not (tmp_path / "beside").exists()


def test_a_rule_that_is_not_a_command_is_an_error(soba):
    with pytest.raises(ConfigError, match="denyCommands"):
        soba.run(overrides={"denyCommands": ["rm 'open"]})


SHAPES = [
    *(f"{{}}{joint}{{}}" for joint in (" && ", " || ", "; ", " | ", "\n", " & ")),
    "( {} ); {}",
    "{{ {}; }} 2>&1; {}",
    'a "$( {} )" <( {} )',
    "if {}; then {}; fi",
    "for i in 1; do {}; done; v=$( {} )",
]
scripts = st.recursive(
    st.sampled_from(["a", "'a' b", "\\a 'b; c'", "v=1 a", "a 2>/dev/null b"]),
    lambda inner: st.builds(str.format, st.sampled_from(SHAPES), inner, inner),
    max_leaves=6,
)


@given(st.sampled_from(SHAPES), scripts, st.booleans())
def test_a_command_is_found_wherever_it_stands(shape, other, first):
    parsed = parse(shape.format(*(("z y", other) if first else (other, "z y"))))
    assert ("z", "y") in parsed.commands or not parsed.understood


@pytest.mark.parametrize("prefix", ["!", "time"])
@pytest.mark.parametrize("block", ["for i in 1; do z y; done", "if a; then z y; fi", "{ z y; }"])
def test_a_block_after_a_keyword_hides_no_command(prefix, block):
    parsed = parse(f"{prefix} {block}")
    assert ("z", "y") in parsed.commands or not parsed.understood


@given(st.lists(st.text("a é'\"\\$`#;(){}*~\n\t"), max_size=4))
def test_quoted_words_are_read_back_exactly(words):
    parsed = parse(shlex.join(["a", *words]))
    assert parsed.commands == [("a", *words)] or not parsed.understood


@given(st.binary().map(lambda data: data.decode(errors="surrogateescape")))
def test_any_text_can_be_parsed(text):
    parse(text)


PIECES = [
    *("a", "a", "z", "z", " z", " ", " ", "\n", "\t", "\r", "\\", "\\\n", "#", "=", "!", "$", "$v"),
    *(";", "&&", "|", "&", "'", '"', "`", "`z`", "$(", "$(z)", "(", ")", "{", "}", "${v:-", "$'"),
    *("<<E\n", "<<'E'\n", "\nE\n", "<<\\E\n", "|a|a", "<<<", "<(", "2>&1", " >/dev/null "),
]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(PIECES), max_size=8))
def test_bash_runs_nothing_that_the_parser_missed(pieces):
    line = "a " + "".join(pieces)
    parsed = parse(line)
    names = {words[0] for words in parsed.commands if words}
    if not parsed.understood or names & {"z", None}:
        return
    functions = "a() { :; }; z() { echo MISSED >&3; }; exec 3>&1; PATH=/nonexistent\n"
    done = subprocess.run(
        [need("bash"), "-c", functions + line], capture_output=True, stdin=subprocess.DEVNULL
    )
    assert b"MISSED" not in done.stdout
