"""Peak memory of the `soba` command while its tools work on very large inputs.

Run it with the Python that Soba is installed in. It needs about 1.5 GB of room in the temp folder,
and exits with 1 if a case goes over the budget or does not give the expected result.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from support.script import Call, bash, call
from support.server import ModelServer

BUDGET_MIB = 100
GB = 10**9
LINE = b"x" * 99 + b"\n"

Case = tuple[str, Call | list[Call], str]
"""A name, the calls of the model's one turn, and text that the last result must hold."""


def fill(path: Path, piece: bytes, size: int) -> None:
    # In small blocks, as a child's peak starts from the size of the process that spawned it.
    block = piece * (10**6 // len(piece))
    with path.open("wb") as file:
        for _ in range(size // len(block)):
            file.write(block)
        file.write(b"needle\n")


def cases(folder: Path) -> Iterator[Case]:
    """Each case, with `folder` made ready for it."""
    yield "small file: write", call("write", path="big", content="small"), "Created"

    edit = call("edit", path="big", old="needle", new="thread")
    write = [call("read", path="big", limit=1), call("write", path="big", content="small")]
    for shape, piece in (("1 GB, many lines", LINE), ("1 GB, one line", b"x")):
        fill(folder / "big", piece, GB)
        many = piece == LINE
        far = call("read", path="big", offset=GB // len(LINE) + 1)
        yield f"{shape}: read, first page", call("read", path="big"), "offset="
        yield f"{shape}: read, far offset", far, "needle" if many else "past the end"
        for scope, path, otherwise in (("file", "big", "too long"), ("folder", ".", "skipped")):
            search = call("search", pattern="needle", path=path)
            yield f"{shape}: search the {scope}", search, "needle" if many else otherwise
        yield f"{shape}: edit", edit, "too large for edit"
        yield f"{shape}: write", write, "Replaced"

    fill(folder / "big", LINE, 8 * 10**6)
    yield "8 MB, many lines: edit", edit, "Edited"
    (folder / "big").unlink()

    yield "command that prints 1 GB", bash(f"yes | head -c {GB}; echo finished"), "finished"

    for number in range(100_000):
        path = folder / f"package{number // 100}" / f"module{number}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"value = {number}\n")
    subprocess.run(["git", "init", "--quiet"], cwd=folder, env=environment(folder), check=True)
    yield "100,000 files: read the folder", call("read", path="."), "package0/"
    yield "100,000 files: read a file", call("read", path="package7/module700.py"), "= 700"
    yield "100,000 files: list", call("search"), "Cut after"
    yield "100,000 files: search, one match", call("search", pattern="= 99999"), "module99999"
    yield "100,000 files: search, all match", call("search", pattern="value"), "Cut after"


def environment(folder: Path) -> dict[str, str]:
    return {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath]),
        "HOME": str(folder.with_name("home")),
        "TMPDIR": str(folder.with_name("tmp")),
        "LANG": "C.UTF-8",
    }


def measure(folder: Path, step: Call | list[Call]) -> tuple[float, float, str]:
    """The peak in MiB of Soba or of its largest child, the seconds, and the last result."""
    with ModelServer() as server, tempfile.TemporaryFile("w+") as log:
        server.play(step, "Done.")
        started = time.monotonic()
        process = subprocess.Popen(
            ["soba", "--base-url", server.url, "--model", "scripted", "--no-update", "Do it"],
            cwd=folder,
            env=environment(folder),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"soba exited with {process.returncode}:\n{log.read()}")
        unit = 1 if sys.platform == "darwin" else 1024
        return usage.ru_maxrss * unit / 2**20, seconds, server.tool_results()[-1]


def main() -> int:
    failed = False
    with tempfile.TemporaryDirectory(prefix="soba-memory-") as scratch:
        for name in ("home", "tmp", "workspace"):
            Path(scratch, name).mkdir()
        folder = Path(scratch, "workspace")
        for name, step, expected in cases(folder):
            peak, seconds, result = measure(folder, step)
            fault = "  over the budget" if peak >= BUDGET_MIB else ""
            if expected not in result:
                fault += f"  unexpected result: {result[:200]!r}"
            print(f"{name:<40}{peak:6.0f} MiB{seconds:7.1f} s{fault}", flush=True)
            failed |= bool(fault)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
