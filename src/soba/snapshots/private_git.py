"""Running git on Soba's own repository, never on the user's."""

import os
import subprocess
from pathlib import Path

from soba.core.errors import StorageError
from soba.snapshots.exclusions import exclude_patterns
from soba.system.files import make_private_dir

_CONFIG = """\
[core]
    repositoryformatversion = 0
    bare = false
    compression = 1
    fsync = none
    quotepath = false
    precomposeunicode = false
    protectNTFS = false
[gc]
    auto = 0
"""
# Bytes are kept as they are, whatever the workspace's own attributes ask for.
_ATTRIBUTES = "* -text -eol -filter -ident -working-tree-encoding !diff\n"
_TIMEOUT_SECONDS = 120


class PrivateGit:
    """A git folder in Soba's home, whose work tree is the workspace.

    Git gets no configuration but Soba's own: the user's and the workspace's can name programs.
    """

    def __init__(self, program: str, folder: Path, workspace: Path) -> None:
        self.folder = folder
        self.index = folder / "scratch"
        self._program = program
        self._workspace = workspace
        self._initialized = False

    def run(self, *arguments: str, stdin: bytes = b"", success: tuple[int, ...] = (0,)) -> bytes:
        """Run a git command to its end, and return its output. Raises StorageError."""
        with self.start(*arguments) as process:
            try:
                output, stderr = process.communicate(stdin, _TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                raise StorageError(f"git {arguments[0]} took over {_TIMEOUT_SECONDS} s.") from None
        if process.returncode not in success:
            reason = stderr.decode(errors="replace").strip().partition("\n")[0]
            raise StorageError(f"git {arguments[0]} failed: {reason or process.returncode}.")
        return output

    def start(self, *arguments: str) -> subprocess.Popen[bytes]:
        """Start a git command, with a pipe for each of its three streams."""
        self._initialize()
        inherited = {n: os.environ[n] for n in ("HOME", "XDG_CONFIG_HOME") if n in os.environ}
        return subprocess.Popen(
            [self._program, *arguments],
            cwd=self._workspace,
            env={
                "GIT_DIR": str(self.folder),
                "GIT_WORK_TREE": str(self._workspace),
                "GIT_INDEX_FILE": str(self.index),
                "GIT_CONFIG_NOSYSTEM": "1",
                "GIT_CONFIG_GLOBAL": os.devnull,
                # A listing is faster unflushed, but `cat-file --batch` answers line by line.
                "GIT_FLUSH": str(int("--batch" in arguments)),
                **inherited,
            },
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )

    def filter_ignored(self, paths: list[str]) -> set[str]:
        """Return the paths that an ignore rule covers, whether git tracks them or not."""
        query = os.fsencode("".join(f"./{path}\0" for path in paths))
        command = ("check-ignore", "--no-index", "-z", "--stdin")
        found = split_paths(self.run(*command, stdin=query, success=(0, 1)))
        return {path.removeprefix("./") for path in found}

    def _initialize(self) -> None:
        if self._initialized and (self.folder / "HEAD").exists():
            return
        for name in ("objects", "refs", "info"):
            make_private_dir(self.folder / name)
        for name, text in {
            "HEAD": "ref: refs/heads/unused\n",
            "config": _CONFIG,
            "info/attributes": _ATTRIBUTES,
            "info/exclude": exclude_patterns(self._workspace),
        }.items():
            (self.folder / name).write_text(text, errors="replace")
        self._initialized = True


def split_paths(output: bytes) -> list[str]:
    """Split the output of a git command that was given `-z`."""
    return os.fsdecode(output).split("\0")[:-1]
