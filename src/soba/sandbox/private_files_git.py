"""Keeping git at work in a sandbox that hides private files.

Git cannot read what stands in for one, so `git add -A` would fail. An untracked one is therefore
ignored, through the command's environment. For a tracked one git has only a flag in the index,
skip-worktree, which is set while the command runs.
"""

import hashlib
import os
import re
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from soba.core.errors import ToolError
from soba.sandbox import skip_worktree
from soba.sandbox.file_identity import file_identities
from soba.sandbox.git_layout import find_git_layout
from soba.sandbox.profile import SandboxProfile
from soba.sandbox.workspace import Workspace
from soba.system.files import make_private_dir
from soba.system.git import git_folder
from soba.system.programs import trusted_program
from soba.system.python import isolated_python

_TIMEOUT_SECONDS = 10
_MAX_READ_BYTES = 1 << 20
_NO_SETTINGS = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull, "PATH": os.defpath}


class _Repository(Struct, frozen=True):
    work_tree: Path
    own: Path
    """The folder of its index. It need not exist yet."""


class _IndexEntries(Struct, frozen=True):
    """The private files that a repository tracks, relative to its work tree."""

    tracked: list[str] = []
    unmarked: list[str] = []
    """Those that can be marked skip-worktree, and are not."""


class PrivateFilesInGit:
    """What git needs in order to pass over one session's private files. Its methods block."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._git = trusted_program("git", workspace.folders)
        self._entries: dict[_Repository, tuple[object, _IndexEntries]] = {}
        self._excludes_files: dict[_Repository, str] = {}
        self._written: dict[bytes, str] = {}

    def tracked(self, profile: SandboxProfile) -> list[str]:
        """List the tracked files among and inside the profile's private paths. Raises ToolError."""
        return [
            f"{repository.work_tree}/{name}"
            for repository, names in self._by_repository(profile).items()
            for name in self._read_index(repository, names).tracked
        ]

    def ignoring(self, profile: SandboxProfile, variables: Mapping[str, str]) -> dict[str, str]:
        """Return `variables` with more, which make each repository ignore its private paths."""
        variables = dict(variables)
        given = variables.get("GIT_CONFIG_COUNT", "")
        count = int(given) if given.isdecimal() else 0
        for repository, names in self._by_repository(profile).items():
            lines = "".join(f"\n/{_escape(name)}" for name in names)
            ignored = self._write(self._own_excludes(repository, profile) + os.fsencode(lines))
            quoted = re.sub(r'["\\]', r"\\\g<0>", ignored)
            settings = self._write(os.fsencode(f'[core]\nexcludesFile = "{quoted}"\n'))
            condition = f"gitdir:{_escape(str(repository.own))}"
            variables[f"GIT_CONFIG_KEY_{count}"] = f"includeIf.{condition}.path"
            variables[f"GIT_CONFIG_VALUE_{count}"] = settings
            variables["GIT_CONFIG_COUNT"] = str(count := count + 1)
        return variables

    @contextmanager
    def skipping_tracked(self, profile: SandboxProfile, warnings: list[str]) -> Iterator[None]:
        """Set skip-worktree on tracked private files for the block. `warnings` gets what stays set.

        Where the flag cannot be set, git fails on the file, which loses nothing.
        """
        with ExitStack() as stack:
            for repository, names in self._by_repository(profile).items():
                if self._read_index(repository, names).tracked:
                    stack.enter_context(self._skipping(repository, names, warnings))
            yield

    @contextmanager
    def _skipping(
        self, repository: _Repository, names: list[str], warnings: list[str]
    ) -> Iterator[None]:
        assert self._workspace.private_folder
        digest = hashlib.sha256(os.fsencode(repository.own)).hexdigest()[:16]
        make_private_dir(folder := self._workspace.private_folder / "skip-worktree" / digest)
        variables = self._isolated_git_variables(repository)
        share = os.open(folder, os.O_RDONLY)
        marks = skip_worktree.SkipWorktreeMarks(str(self._git), variables, folder, share)
        try:
            with suppress(OSError):  # after a kill, the next command then removes the marks
                script = (
                    f"import runpy; runpy.run_path({skip_worktree.__file__!a}, {{}}, '__main__')"
                )
                marks.release_if_killed(isolated_python(script))
            marks.acquire(lambda: self._read_index(repository, names).unmarked)
            yield
        finally:
            with suppress(FileNotFoundError):  # the command has removed the work tree
                if not marks.release():
                    warnings.append(
                        f"The git index of {repository.work_tree} is locked, so its private files "
                        "are still marked skip-worktree. Soba tries again after the next command. "
                        "To do it yourself, list them with `git ls-files -t`, and run "
                        "`git update-index --no-skip-worktree` on each."
                    )

    def _by_repository(self, profile: SandboxProfile) -> dict[_Repository, list[str]]:
        """Group the private paths, each relative to its work tree."""
        groups: dict[_Repository, list[str]] = {}
        for path in profile.private if self._git else ():
            repository = None
            layout = find_git_layout(path.parent)
            if layout and layout.git_folder and profile.access(layout.git_folder) != "none":
                own = Path(os.path.realpath(git_folder(layout.work_tree)))
                repository = _Repository(layout.work_tree, own)
            elif top := next((f for f in self._workspace.folders if f in path.parents), None):
                repository = _Repository(top, top / ".git")  # the command may create it
            if repository and self._is_sessions(repository.work_tree):
                name = str(path.relative_to(repository.work_tree))
                groups.setdefault(repository, []).append(name)
        return groups

    def _is_sessions(self, work_tree: Path) -> bool:
        """Whether a work tree is in or around one of the session's folders."""
        workspace = self._workspace
        is_around = any(work_tree in folder.parents for folder in workspace.folders)
        return workspace.contains(work_tree) or (is_around and not workspace.confined)

    def _read_index(self, repository: _Repository, names: list[str]) -> _IndexEntries:
        index = repository.own / "index"
        # Git would write through a link.
        if not os.path.isfile(index) or os.path.realpath(index) != str(index):
            return _IndexEntries()
        key = file_identities([str(index)]), names
        if (known := self._entries.get(repository)) and known[0] == key:
            return known[1]
        variables = self._isolated_git_variables(repository)
        try:
            skip_worktree.link_shared_indexes(variables)
            pathspecs = (f":(literal,icase){name}" for name in names)
            listed = self._run(repository, variables, "ls-files", "-t", "-z", "--", *pathspecs)
        finally:
            shutil.rmtree(variables["GIT_DIR"], ignore_errors=True)
        tags = {line[2:]: line[0] for line in listed.split("\0") if line}
        tracked = [name for name in tags if os.path.normpath(f"/{name}") == f"/{name}"]
        is_sparse = os.path.exists(repository.own / "info/sparse-checkout")  # git owns the flag
        unmarked = [] if is_sparse else [name for name in tracked if tags[name] == "H"]
        self._entries[repository] = key, (entries := _IndexEntries(tracked, unmarked))
        return entries

    def _isolated_git_variables(self, repository: _Repository) -> dict[str, str]:
        """Create a git folder with no hooks or settings, which could name programs to run."""
        assert self._workspace.private_folder
        make_private_dir(self._workspace.private_folder)
        folder = Path(tempfile.mkdtemp(prefix="index-", dir=self._workspace.private_folder))
        common = git_folder(repository.work_tree, common=True)
        (folder / "refs").mkdir()
        (folder / "objects").symlink_to(common / "objects")
        (folder / "HEAD").write_text("ref: refs/heads/main\n")
        settings = "[core]\nrepositoryformatversion = 1\n"
        # Otherwise git may write the shared half of a split index here, where it would be lost.
        settings += "[splitIndex]\nmaxPercentChange = 100\n"
        if re.search(rb"(?im)^\s*objectformat\s*=\s*sha256", _read_regular(common / "config")):
            settings += "[extensions]\nobjectformat = sha256\n"
        (folder / "config").write_text(settings)
        return _NO_SETTINGS | {
            "GIT_DIR": str(folder),
            "GIT_WORK_TREE": str(repository.work_tree),
            "GIT_INDEX_FILE": str(repository.own / "index"),
        }

    def _own_excludes(self, repository: _Repository, profile: SandboxProfile) -> bytes:
        """The text of the user's `core.excludesFile`, if the command could have read it."""
        home = os.path.realpath(os.path.expanduser("~"))
        if repository not in self._excludes_files:
            variables = {n: os.environ[n] for n in ("HOME", "XDG_CONFIG_HOME") if n in os.environ}
            default = f"{variables.get('XDG_CONFIG_HOME') or f'{home}/.config'}/git/ignore"
            arguments = "config", "-z", "--path", "--default", default, "core.excludesFile"
            self._excludes_files[repository] = default
            with suppress(ToolError):  # then git fails in the sandbox too
                named = self._run(repository, variables, *arguments)
                self._excludes_files[repository] = named.partition("\0")[0]
        path = Path(os.path.realpath(repository.work_tree / self._excludes_files[repository]))
        # The sandbox has its own of these, and a repository's settings can name any path.
        is_replaced = path.is_relative_to("/tmp") or path.is_relative_to("/run")
        is_kept = path.is_relative_to(home) or self._workspace.contains(path)
        if profile.access(path) == "none" or (is_replaced and not is_kept):
            return b""
        return _read_regular(path)

    def _run(self, repository: _Repository, variables: dict[str, str], *arguments: str) -> str:
        try:
            done = subprocess.run(
                [str(self._git), *arguments],
                cwd=repository.work_tree,
                env=variables,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise ToolError(f"Git takes too long to read {repository.own}.") from None
        return "" if done.returncode else os.fsdecode(done.stdout)

    def _write(self, content: bytes) -> str:
        """Return a file in the temp folder with this content. Commands may delete such files."""
        path = self._written.get(content)
        if not path or _read_regular(Path(path)) != content:
            descriptor, path = tempfile.mkstemp(prefix=".git-private-", dir=self._workspace.temp)
            with open(descriptor, "wb") as file:
                file.write(content)
            self._written[content] = path
        return path


def _escape(path: str) -> str:
    """Write a path as one of git's patterns, in which no line can hold a line ending."""
    return re.sub(r"[\r\n]", "?", re.sub(r"[][*?\\ ]", r"\\\g<0>", path))


def _read_regular(path: Path) -> bytes:
    """A regular file's content, or nothing. A file in /proc has no size, and so gives nothing."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with suppress(OSError), ExitStack() as stack:
        stack.callback(os.close, file := os.open(path, flags))
        if stat.S_ISREG((status := os.fstat(file)).st_mode):
            return os.read(file, min(status.st_size, _MAX_READ_BYTES))
    return b""
