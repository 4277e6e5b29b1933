import subprocess

import pytest

from support.command import cli
from support.programs import need

BASH = """
eval "$(soba completion bash)"
COMP_LINE=$1 COMP_POINT=${#1} _python_argcomplete soba 2>/dev/null
printf '%s\\n' "${COMPREPLY[@]}"
"""


@pytest.mark.parametrize(
    ("line", "word"),
    [
        ("soba sess", "sessions"),
        ("soba --permissions re", "read-only"),
        ("soba --runtime openc", "opencode"),
        ("soba --debug provider a", "add"),
        ("soba config set limits.readL", "limits.readLines"),
        ("soba --che", "--check"),
        ("soba config set checkC", "checkCommand"),
        ("soba undo --f", "--force"),
        ("soba doctor --js", "--json"),
        ("soba login tav", "tavily"),
        ("soba provider use oll", "ollama"),
    ],
)
@pytest.mark.slow
def test_bash(line, word, home):
    done = subprocess.run([need("bash"), "-c", BASH, "bash", line], capture_output=True, text=True)
    assert done.stdout.split() == [word]
    assert list(home.iterdir()) == []


def test_fish():
    script = "soba completion fish | source; complete --do-complete 'soba --theme pa'"
    assert subprocess.check_output([need("fish"), "-c", script], text=True).split()[0] == "paper"


def test_zsh():
    script = cli("completion", "zsh").stdout + "\nprint $_comps[soba]"
    command = [need("zsh"), "-fc", f"autoload -U compinit; compinit -uD; {script}"]
    assert "argcomplete" in subprocess.check_output(command, text=True)
