"""What the harness alone costs: Soba beside Claude Code, Codex and pi. `benchmarks/run` starts it.

Each runs headless in a small git repository, with a scratch home, against a scripted model that
answers at once. Soba has its defaults: the sandbox, the session log, the record and snapshots.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from ratios import Row, report

from support import chat, claude_code, codex
from support.command import defining, write_json
from support.script import Call, Turn, bash, call
from support.server import encode

REPEATS = int(os.environ.get("REPEATS", 7))
STEPS = 50
DELTAS = 20_000
NOBODY = "http://127.0.0.1:9"


@dataclass
class Agent:
    wire: Any
    command: list[str]
    shell: Callable[[str], Call]
    read: Callable[[str], Call] | None


AGENTS = {
    "Soba": Agent(chat, ["soba"], bash, lambda path: call("read", path=path)),
    "Claude Code": Agent(
        claude_code.WIRE,
        ["claude", "--allowedTools", "Bash(echo:*),Bash(tee:*),Read,Edit", "-p"],
        lambda command: call("Bash", command=command),
        lambda path: call("Read", file_path=os.path.abspath(path)),
    ),
    "Codex": Agent(
        codex.WIRE,
        ["codex", "exec", "-s", "workspace-write"],
        lambda command: call("exec_command", cmd=command),
        None,
    ),
    "pi": Agent(
        chat, ["pi", "--model", "lab/scripted", "-p"], bash, lambda path: call("read", path=path)
    ),
}


@dataclass
class Trial:
    """One run. Its answers are encoded beforehand, so the server adds next to nothing."""

    wire: Any
    answers: list[bytes]
    bodies: list[bytes] = field(default_factory=list)
    arrived: list[float] = field(default_factory=list)
    answered: list[float] = field(default_factory=list)
    began: float = 0
    ended: float = 0
    memory: float = 0
    output: str = ""

    @property
    def step(self) -> float:
        gaps = (b - a for a, b in zip(self.answered, self.arrived[1:], strict=False))
        return 1000 * statistics.median(gaps)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    trial: Trial

    def log_message(self, *arguments: object) -> None:
        pass

    def do_POST(self) -> None:
        body, trial = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.trial
        if not self.path.partition("?")[0].endswith(trial.wire.ROUTE):
            self.wfile.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
            return
        trial.arrived.append(time.perf_counter())
        trial.bodies.append(body)
        if len(trial.bodies) > STEPS:
            trial.memory = peak_memory()
        # Before the write, which can hand the processor to the agent before it returns.
        trial.answered.append(time.perf_counter())
        self.wfile.write(trial.answers[len(trial.bodies) - 1])

    do_GET = do_HEAD = do_POST


def peak_memory() -> float:
    """The high-water marks of the agent and of every process that it keeps, in MiB."""
    total = 0
    for child in psutil.Process().children(recursive=True):
        if child.status() != psutil.STATUS_ZOMBIE:
            status = Path(f"/proc/{child.pid}/status").read_text()
            total += int(status.partition("VmHWM:")[2].split()[0])
    return total / 1024


def answer(wire: Any, turn: Turn) -> bytes:
    turn.input_tokens = 1000
    content, end = wire.stream(turn)
    chunks = (b"%x\r\n%s\r\n" % (len(data), data) for data in map(encode, content + end))
    head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked"
    return b"%s\r\n\r\n%s0\r\n\r\n" % (head, b"".join(chunks))


def run(agent: Agent, turns: list[Turn]) -> Trial:
    Handler.trial = trial = Trial(agent.wire, [answer(agent.wire, turn) for turn in turns])
    trial.began = time.perf_counter()
    done = subprocess.run(
        [*agent.command, "Do the task"], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    trial.ended, trial.output = time.perf_counter(), done.stdout
    assert done.returncode == 0 and len(trial.bodies) == len(turns), (agent.command, done.stderr)
    return trial


def steps(agent: Agent, calls: list[Call], outputs: list[str]) -> Trial:
    """It counts only if every real output came back."""
    trial = run(agent, [*(Turn(calls=[one]) for one in calls), Turn("Done.")])
    results = agent.wire.tool_results(json.loads(trial.bodies[-1]))
    assert all(wanted in got for wanted, got in zip(outputs, results, strict=True)), results
    return trial


def measure(agent: Agent) -> dict[str, list[float]]:
    marks = [f"mark-{number}-end" for number in range(STEPS)]
    shell = steps(agent, [agent.shell(f"echo {mark}") for mark in marks], marks)
    writes = steps(agent, [agent.shell(f"echo {mark} | tee out") for mark in marks], marks)
    text = "a word " * DELTAS  # the wires send seven characters at a time
    long = run(agent, [Turn(text)])
    assert text.strip() in long.output
    found = {
        "memory": [shell.memory],
        "size": [len(shell.bodies[0])],
        "shell": [shell.step],
        "writing": [writes.step],
        "deltas": [1000 * (long.ended - long.began)],
    }
    trials = [shell, writes, long]
    if agent.read:
        trials.append(steps(agent, [agent.read(f"{n}.txt") for n in range(STEPS)], marks))
        found["read"] = [trials[-1].step]
    return {"start": [1000 * (trial.arrived[0] - trial.began) for trial in trials], **found}


def prepare(home: Path, origin: str) -> None:
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    os.environ.clear()
    os.environ.update(
        PATH=path,
        HOME=str(home),
        LANG="C.UTF-8",
        HTTP_PROXY=NOBODY,
        HTTPS_PROXY=NOBODY,
        NO_PROXY="127.0.0.1",
        PI_OFFLINE="1",
        PI_TELEMETRY="0",
        ANTHROPIC_BASE_URL=origin,
        ANTHROPIC_API_KEY="dummy-key-for-claude-code",
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
    )
    url, model = f"{origin}/v1", {"id": "scripted", "contextWindow": 200_000}
    lab = {"id": "lab", "baseUrl": url, "adapter": "openai", "models": [model]}
    write_json("~/.soba/config.json", defining(lab, maxTurns=0))
    lab = {"baseUrl": url, "api": "openai-completions", "apiKey": "x", "models": [model]}
    write_json("~/.pi/agent/models.json", {"providers": {"lab": lab}})
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(
        f'model = "{codex.MODEL}"\nmodel_provider = "lab"\nanalytics.enabled = false\n'
        "check_for_update_on_startup = false\nfeatures.plugins = false\n"
        f'[model_providers.lab]\nname = "lab"\nbase_url = "{url}"\nwire_api = "responses"\n'
    )
    (workspace := home / "work").mkdir()
    os.chdir(workspace)
    for number in range(STEPS):
        Path(f"{number}.txt").write_text(f"mark-{number}-end\n")
    identity = "-c user.name=Benchmark -c user.email=benchmark@example.com"
    subprocess.run(
        f"git init -q; git add .; git {identity} commit -qm Start", shell=True, check=True
    )


def main() -> int:
    """Name agents as arguments to measure only those."""
    agents = {name: AGENTS[name] for name in sys.argv[1:] or AGENTS}
    if not shutil.which("bwrap"):
        print("With no bubblewrap, Soba's sandbox is Landlock.")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.handle_error = lambda *arguments: None  # an agent that has finished hangs up
    threading.Thread(target=server.serve_forever, daemon=True).start()
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as home:
        prepare(Path(home), f"http://127.0.0.1:{server.server_port}")
        for agent in agents.values():  # so that each has its caches, as on a user's second day
            run(agent, [Turn("Hello.")])
        for _ in range(REPEATS):
            for name, agent in agents.items():
                for key, values in measure(agent).items():
                    samples[name][key] += values
    found = {
        name: {k: statistics.median(v) for k, v in one.items()} for name, one in samples.items()
    }
    for name, figures in found.items():
        print(f"{name}:", ", ".join(f"{key} {value:,.1f}" for key, value in figures.items()))
    rows = [
        ("Start to first request, ms", "start", "Claude Code", 0.8),
        ("Peak memory, MiB", "memory", "pi", 0.55),
        ("First request, bytes", "size", "pi", 1.25),
        ("Shell step, sandboxed, ms", "shell", "pi", 0.8),
        ("Shell step that writes a file, ms", "writing", "pi", 1.3),
        ("Read step, ms", "read", "pi", 0.35),
        ("A run of 20,000 deltas, ms", "deltas", "Claude Code", 1.0),
    ]
    return report(
        [
            Row(title, found["Soba"][key], peer, found[peer][key], target)
            for title, key, peer, target in rows
            if peer in found
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
