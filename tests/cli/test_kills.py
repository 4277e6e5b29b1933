"""SIGKILL at random points of a session that compacts as it goes."""

import json
import os
import random
import signal
import subprocess
import sys

import pytest

from support.long_session import is_summary
from support.script import Turn, bash

# Each life is a fork of one warm interpreter, which spares a hundred start-ups.
LIVES = """
import os, sys
from soba.cli import main, one_shot, setup_wizard
import httpcore2, soba.models.wires.chat, tree_sitter_bash
for line in sys.stdin:
    if not (child := os.fork()):
        sys.stdin = None
        print('{"type": "born", "pid": %d}' % os.getpid(), flush=True)
        os._exit(main.main([*sys.argv[1:], *line.split()]))
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    print('\\n{"type": "died", "code": %d}' % code, flush=True)
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_session_survives_a_hundred_kills(soba, server, workspace, home):
    chance, issued, finished = random.Random(4), [], set()

    def step(body):
        if is_summary(body):
            return "Notes."
        calls = [bash(f"echo {len(issued) + n} >> ledger; seq 400") for n in range(2)]
        issued.extend(calls)
        return Turn("word " * 300, calls)

    first = soba.run("Ready.")
    server.window, server.otherwise = 12_000, step
    flags = [*soba.flags, "--json", "--context-window", "12000", "-s", first.session_id]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", LIVES, *flags], **pipes) as lives:
        for _ in range(100):
            lives.stdin.write(b"go on\n")
            fatal, events = chance.randrange(2, 14), []
            while not events or events[-1]["type"] != "died":
                line = lives.stdout.readline()
                if not line.endswith(b"}\n") or (
                    b'"text_delta"' in line and chance.random() > 0.003
                ):
                    continue
                events.append(json.loads(line))
                if len(events) == fatal and events[-1]["type"] != "died":
                    sum(range(chance.randrange(200_000)))  # a moment, of no fixed length
                    os.kill(events[0]["pid"], signal.SIGKILL)
            assert events[-1]["code"] == -signal.SIGKILL, events[-3:]
            finished |= {event["call_id"] for event in events if event["type"] == "tool_finished"}
        lives.stdin.close()

    server.otherwise = "Finished."
    result = soba.run(session=first.session_id, overrides={"contextWindow": 12_000})
    assert (result.status, server.rejections) == ("completed", [])
    ledger = (workspace / "ledger").read_text().split()
    assert len(ledger) == len(set(ledger)) and len(finished) > 20
    assert {str(n) for n, call in enumerate(issued) if call.id in finished} <= set(ledger)
    log = (home / f".soba/sessions/{first.session_id}.jsonl").read_text()
    assert all(f'"call_id":"{call_id}"' in log for call_id in finished) and '"checkpoint"' in log
