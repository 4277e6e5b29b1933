"""Gives small coding tasks to an agent, and reports passes, turns, tokens and time.

    .venv/bin/python evals/run.py --runtime codex --model gpt-5.5
    .venv/bin/python evals/run.py --pi --model lab/coder

Flags that are not listed here go to `soba`, or to `pi`. The agent runs with your own configuration.
A check runs the agent's code with no sandbox, and pi has none at all.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TASKS = tomllib.loads(Path(__file__).with_name("tasks.toml").read_text())

_BEFORE_CHECK = """\
import subprocess, sys
answer = sys.argv[1]
def output(script):
    return subprocess.check_output([sys.executable, script], text=True).strip()
"""


@dataclass
class Outcome:
    answer: str = ""
    turns: int = 0
    input_tokens: int = 0
    output_tokens: int = 0

    def hear(self, event: dict[str, Any]) -> None:
        match event:
            case {"type": "usage", "usage": usage}:  # Soba's
                self._count(usage["input_tokens"], usage["output_tokens"])
            case {"type": "message", "text": text}:
                self.answer = text
            case {"type": "message_end", "message": {"role": "assistant", "usage": usage} as said}:
                self._count(usage["input"] + usage["cacheRead"], usage["output"])
                self.answer = "".join(part.get("text", "") for part in said["content"])

    def _count(self, read: int, written: int) -> None:
        self.turns += 1
        self.input_tokens += read
        self.output_tokens += written


def lay_out(task: dict[str, Any], workspace: Path) -> None:
    shutil.rmtree(workspace, ignore_errors=True)
    for name, text in task["files"].items():
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / name).write_text(text)
    identity = "-c user.name=Evals -c user.email=evals@example.com"
    start = f"git init -q && git add . && git {identity} commit -qm Start"
    subprocess.run(start, shell=True, cwd=workspace, check=True)


def work(command: list[str], workspace: Path, seconds: float, log: Path) -> Outcome:
    with (
        log.open("w") as file,
        subprocess.Popen(command, cwd=workspace, stdin=subprocess.DEVNULL, stdout=file) as agent,
    ):
        try:
            if agent.wait(seconds) == 2:
                sys.exit("The agent refused its flags.")
        except subprocess.TimeoutExpired:
            agent.terminate()
    outcome = Outcome()
    for line in log.read_text().split("\n")[:-1]:
        outcome.hear(json.loads(line))
    return outcome


def passes(task: dict[str, Any], workspace: Path, answer: str) -> bool:
    """The check is never written into the workspace."""
    command = [sys.executable, "-c", _BEFORE_CHECK + task["check"], answer]
    try:
        return not subprocess.run(
            command, cwd=workspace, capture_output=True, timeout=30
        ).returncode
    except subprocess.TimeoutExpired:
        return False


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--pi", action="store_true", help="run pi, not Soba")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="tasks, `tuning` or `held-out`")
    parser.add_argument("--seconds", type=float, default=240, help="for each task")
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep each task's events here")
    parsed, flags = parser.parse_known_args()
    soba = str(Path(sys.executable).with_name("soba"))
    agent = ["pi", "--mode", "json", *flags, "-p"] if parsed.pi else [soba, "--json", *flags]
    if not shutil.which(agent[0]):
        parser.error(f"{agent[0]} is not installed.")

    print("| Task | Half | Passed | Turns | Tokens in | Tokens out | Seconds |")
    print("|---|---|---|--:|--:|--:|--:|")
    totals: dict[str, list[tuple[int, ...]]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        # One path for all tasks, as it is in the system prompt, which a server can then reuse.
        workspace, logs = Path(scratch, "project"), parsed.logs or Path(scratch)
        logs.mkdir(parents=True, exist_ok=True)
        for name, task in TASKS.items():
            if parsed.only and not {name, task["half"]} & set(parsed.only):
                continue
            lay_out(task, workspace)
            began = time.monotonic()
            done = work([*agent, task["prompt"]], workspace, parsed.seconds, logs / f"{name}.jsonl")
            spent = done.turns, done.input_tokens, done.output_tokens, int(time.monotonic() - began)
            passed = passes(task, workspace, done.answer)
            totals.setdefault(task["half"], []).append((passed, *spent))
            row(name, task["half"], "yes" if passed else "no", *spent)
    for half, rows in totals.items():
        passed, *spent = map(sum, zip(*rows, strict=True))
        row("All", half, f"{passed} of {len(rows)}", *spent)


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
