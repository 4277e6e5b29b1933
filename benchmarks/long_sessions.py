"""Benchmarks of a long session's cost per turn and per resume.

A session's costs should depend on its context window, not on its history. Run this with the Python
that Soba is installed in. It exits with 1 if a ratio misses its target.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

import soba
from support.long_session import Driver, emit
from support.server import ModelServer

REPEATS = 9


def report(name, measured, baseline, unit, target):
    """Print a measurement beside its baseline, and return whether their ratio meets `target`."""
    ratio = measured / baseline
    print(f"{name}: {measured:.1f} against {baseline:.1f} {unit}, {ratio:.2f} (at most {target})")
    return ratio <= target


def turn_times(server):
    """Run 2,050 turns in a 16K window. Return the session's id and the gap before each request."""
    driver, arrivals = Driver(2050, ["Notes."], run_length=10**6), {}

    def step(body):
        arrivals.setdefault(driver.turn, time.perf_counter())
        return driver(body)

    server.otherwise = step
    overrides = {"baseUrl": server.url, "contextWindow": 16_384, "maxTurns": 0}
    result = soba.run("Work.", overrides=overrides, tools=[emit])
    assert result.status == "completed", result.error
    return result.session_id, [1000 * (b - a) for a, b in pairwise(arrivals.values())]


def measure_resume(server, session):
    """Return the milliseconds and peak MiB of a command that resumes a session for one turn."""
    server.otherwise = "Hello."
    flags = ["--base-url", server.url, "--context-window", "16384", "-s", session, "Hello"]
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    # Through a small process, as a child's peak starts at the size of its parent.
    probe = (
        "import os, subprocess, sys, time; t = time.perf_counter();"
        f"p = subprocess.Popen(sys.argv[1:], **{quiet}); _, status, used = os.wait4(p.pid, 0);"
        "assert status == 0; print(1000 * (time.perf_counter() - t), used.ru_maxrss / 1024)"
    )
    command = [sys.executable, "-c", probe, Path(sys.executable).with_name("soba"), *flags]
    return tuple(map(float, subprocess.check_output(command).split()))


def benchmark_sessions(server, home):
    """Measure late turns and large resumes, and yield whether each meets its target."""
    session, gaps = turn_times(server)
    early, late = (statistics.mean(gaps[n - 50 : n + 50]) for n in (200, 2000))
    yield report("A turn near 2,000 against one near 200", late, early, "ms", 1.5)

    folder = home / ".soba/sessions"
    header, _, history = (folder / f"{session}.jsonl").read_bytes().partition(b"\n")
    window = history[history.rindex(b'{"type":"checkpoint"') :]
    (folder / "small.jsonl").write_bytes(header + b"\n" + window)
    (folder / "large.jsonl").write_bytes(header + b"\n" + history * (10**8 // len(history) + 1))
    runs = [
        (measure_resume(server, "large"), measure_resume(server, "small")) for _ in range(REPEATS)
    ]
    for index, unit in enumerate(("ms", "MiB")):
        large, small = (statistics.median(run[side][index] for run in runs) for side in (0, 1))
        yield report("Resuming 100 MB against its window alone", large, small, unit, 1.2)


def main():
    """Run the benchmarks in a scratch home, and return the exit code."""
    with tempfile.TemporaryDirectory() as scratch, ModelServer() as server:
        home, workspace = Path(scratch, "home"), Path(scratch, "work")
        for folder in (home, workspace):
            folder.mkdir()
        os.environ.clear()
        os.environ.update(PATH=os.defpath, HOME=str(home), LANG="C.UTF-8")
        server.keeps_requests = False
        os.chdir(workspace)
        met = list(benchmark_sessions(server, home))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
