"""Benchmarks of what snapshots cost in a repository of 100,000 files.

Run this with the Python that Soba is installed in. It exits with 1 if a ratio misses its target.
"""

import asyncio
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from ratios import Row, report

import soba
from soba.snapshots.repository import SnapshotRepository
from support.script import call
from support.server import ModelServer
from support.undo import git, stored_bytes

FILES = 100_000
REPEATS = 9


def make_repository(folder, count):
    """Commit `count` files of 2 KiB, and return their total size."""
    chance = random.Random(1)
    for number in range(count):
        path = folder / f"package{number // 100}/module{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(chance.randbytes(1024).hex())
    time.sleep(2)  # or git distrusts the times of the newest files, on both sides
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"], ["gc", "-q"]):
        git("-C", folder, "-c", "gc.auto=0", *command)
    return count * 2048


def milliseconds(work):
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def medians(*works):
    """Time each of `works` in turn, several times over."""
    rounds = [[milliseconds(work) for work in works] for _ in range(REPEATS)]
    return map(statistics.median, zip(*rounds, strict=True))


def benchmark_file_tool(server, large, small):
    """Time a whole run that makes one `write`, each in a new session."""

    def write_in(workspace):
        server.play(call("write", path="one", content="1"), "Done.")
        overrides = {"baseUrl": server.url, "model": "scripted"}
        assert soba.run("Write.", overrides=overrides, workspace=workspace).changed == ("one",)
        (workspace / "one").unlink()

    ours, baseline = medians(lambda: write_in(large), lambda: write_in(small))
    yield Row("A run with one `write`, ms", ours, "the same in ten files", baseline, 1.5)


def benchmark_command(home, workspace, tracked_bytes):
    """Time the snapshot that precedes a command, each as a new process would take it."""
    snapshots = home / ".soba/snapshots"

    async def take():
        repository = SnapshotRepository(snapshots, workspace, "git", [])
        async with repository.lock():
            await repository.snapshot()

    def snapshot():
        asyncio.run(take())

    def status():
        subprocess.run(["git", "status"], cwd=workspace, check=True, capture_output=True)

    _, first, later, baseline = medians(
        lambda: shutil.rmtree(snapshots), snapshot, snapshot, status
    )
    yield Row("A command's first snapshot, ms", first, "`git status`", baseline, 5)
    yield Row("A later one, ms", later, "`git status`", baseline, 3)
    stored, tracked = stored_bytes(home) / 2**20, tracked_bytes / 2**20
    yield Row("Space taken by the first, MiB", stored, "the tracked files", tracked, 0.1)


def main():
    """Run the benchmarks in a scratch home, and return the exit code."""
    with tempfile.TemporaryDirectory() as scratch, ModelServer() as server:
        home, large, small = (Path(scratch, name).resolve() for name in ("home", "large", "small"))
        home.mkdir()
        os.environ.clear()
        os.environ.update(PATH=os.defpath, HOME=str(home), LANG="C.UTF-8")
        tracked_bytes = make_repository(large, FILES)
        make_repository(small, 10)
        rows = [*benchmark_file_tool(server, large, small)]
        return report([*rows, *benchmark_command(home, large, tracked_bytes)])


if __name__ == "__main__":
    sys.exit(main())
