"""The folders that a session works in, and the paths that stay out of its reach."""

import os
from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from soba.config.cloud_providers import CREDENTIAL_PATH_VARIABLES
from soba.core.errors import ToolError, ToolRefused
from soba.sandbox.case_folding import fold_case
from soba.sandbox.installation_protection import installation_paths_in
from soba.sandbox.placeholders import Placeholder
from soba.system.files import resolve_path

if TYPE_CHECKING:
    from soba.sandbox.private_files import PrivateFiles

# Relative to the user's home folder.
_CREDENTIALS: dict[str, Placeholder] = {
    ".ssh": "folder",
    ".aws": "folder",
    ".azure": "folder",
    ".azd": "folder",
    ".IdentityService": "folder",
    ".boto": "file",
    ".gnupg": "folder",
    ".kube": "folder",
    ".docker": "folder",
    ".netrc": "file",
    ".npmrc": "file",
    ".pypirc": "file",
    ".pgpass": "file",
    ".git-credentials": "file",
    ".vault-token": "file",
    ".password-store": "folder",
    ".terraform.d": "folder",
    ".cargo/credentials": "none",  # Cargo would read it in place of credentials.toml
    ".cargo/credentials.toml": "file",
    ".cache/huggingface/token": "file",
    ".cache/huggingface/stored_tokens": "file",
    ".config/gcloud": "folder",
    ".config/gh": "folder",
    ".config/git/credentials": "file",
    ".local/share/keyrings": "folder",
    "Library/Keychains": "folder",
    ".soba": "folder",
    ".config/soba": "file",  # a folder there would become Soba's home
    ".local/state/soba": "folder",
    ".claude": "folder",
    ".claude.json": "json",
    ".codex": "folder",
    ".gemini": "folder",
    ".pi": "folder",
    ".ollama": "folder",
    ".local/share/opencode": "folder",
}
_XDG_VARIABLES = {
    ".config": "XDG_CONFIG_HOME",
    ".cache": "XDG_CACHE_HOME",
    ".local/share": "XDG_DATA_HOME",
    ".local/state": "XDG_STATE_HOME",
}
_CREDENTIAL_VARIABLES = ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "GNUPGHOME")

# The entries of a git folder that name a program for git to run, or another git folder to use.
GIT_CONTROL_NAMES = ("hooks", "config", "config.worktree", "commondir")

PRIVATE_FILE_ADVICE = "Do not look for a way around this. Work without it, or ask the user."


def named_credentials(shared_variables: Collection[str] = ()) -> dict[str, Placeholder]:
    """The usual places of this user's credentials, unresolved, and what may stand in for each.

    A cloud's file is left out if the variable that names it is one of `shared_variables`.
    """
    home = os.path.expanduser("~")
    paths = {os.path.join(home, name): kind for name, kind in _CREDENTIALS.items()}
    for usual, variable in _XDG_VARIABLES.items():
        if moved := os.environ.get(variable):
            for name, kind in _CREDENTIALS.items():
                if name.startswith(usual):
                    paths[moved + name[len(usual) :]] = kind
    for moved in filter(None, map(os.environ.get, _CREDENTIAL_VARIABLES)):
        paths[moved] = "folder"
    for variables in CREDENTIAL_PATH_VARIABLES.values():
        for variable in variables:
            moved = os.environ.get(variable, "")
            # AWS_CONFIG_FILE=/dev/null is the usual way to have no such file.
            if moved and variable not in shared_variables and not moved.startswith("/dev/"):
                paths.setdefault(moved, "none")
    return paths


def credential_paths() -> tuple[Path, ...]:
    """The usual places of this user's credentials, resolved, whether they exist or not."""
    return tuple(map(resolve_path, named_credentials()))


def hidden_path_message(path: str) -> str:
    """The refusal that the model gets for a hidden path."""
    return f"{path} may hold credentials, so it is closed to tools."


def _prefixes(paths: Iterable[Path | str]) -> tuple[str, ...]:
    """What `paths`, and all that is inside them, start with once their case is folded."""
    return tuple(os.path.join(fold_case(path), "") for path in paths)


def _within(path: Path, folder: Path) -> bool:
    """Whether one resolved path is inside another. pathlib's test took a third of a read's time."""
    return f"{path}/".startswith(f"{folder}/") or not folder.name


def _is_closed(target: Path, closed: Iterable[str], open_folders: Iterable[Path]) -> bool:
    """Whether one of the `closed` prefixes is at least as near to `target` as any open folder."""
    around = (folder for folder in open_folders if _within(target, folder))
    folded, nearest = _prefixes([target, max(around, key=lambda f: len(f.parts), default="/")])
    return any(folded.startswith(prefix) and prefix.startswith(nearest) for prefix in closed)


class Workspace(Struct, dict=True):
    """The folders that a session may use, and the rules for reading and writing paths in them.

    Every path here is absolute, with no symbolic link above it. All parts of a session share one
    workspace, which only `adopt` changes.
    """

    root: Path
    temp: Path
    """The session's private temp folder. It exists, and goes with the session."""
    added: tuple[Path, ...] = ()
    hidden: tuple[Path, ...] = ()
    """Files and folders that neither tools nor commands may read. They need not exist.

    One may lie inside the workspace, and the workspace may lie inside one: the nearer decides.
    """
    read_only_paths: tuple[Path, ...] = ()
    """The user's settings, instructions and the like: readable, not writable, perhaps missing."""
    pinned: dict[str, Placeholder] = {}
    """Hidden and read-only paths, and the folders and links on the way to them, parents first.

    None may be created, removed or replaced. Each is mapped to what may stand in if it is missing.
    """
    credential_links: tuple[str, ...] = ()
    """The links on the way to other programs' credentials. Restoring one is protection enough."""
    private_folder: Path | None = None
    """A hidden folder that outlasts the session."""
    extra_readable: tuple[Path, ...] = ()
    """More folders that may be read, though not written."""
    confined: bool = False
    """Commands can read only these folders and the system's own, and never leave the sandbox."""
    private_files: "PrivateFiles | None" = None
    """What the user's `denyPaths` covers, if that is set. File tools refuse it in every mode."""
    shared_git_folder: Path | None = None
    """For a worktree of Soba's, the git folder that it shares with the other checkouts."""

    def adopt(self, wider: "Workspace") -> None:
        """Take the folders and rules of `wider`, which is this workspace with a folder added."""
        if self.private_files and wider.private_files:  # snapshots hold that object too
            self.private_files.adopt(wider.private_files)
        for name in self.__struct_fields__:
            if name != "private_files":
                setattr(self, name, getattr(wider, name))
        vars(self).clear()  # the cached properties

    @property
    def folders(self) -> tuple[Path, ...]:
        """The writable folders: the root, those that the user added, and the temp folder."""
        return (self.root, *self.added, self.temp)

    @property
    def installed(self) -> tuple[Path, ...]:
        """The parts of Soba's own installation that are inside `folders`. They are read-only."""
        return installation_paths_in(self.folders)

    @cached_property
    def _hidden_prefixes(self) -> tuple[str, ...]:
        return _prefixes(self.hidden)

    @cached_property
    def _read_only_prefixes(self) -> tuple[str, ...]:
        return _prefixes(self.read_only_paths)

    @cached_property
    def _pinned_prefixes(self) -> tuple[str, ...]:
        return _prefixes(self.pinned)

    def hidden_below(self, folder: Path) -> list[Path]:
        """List the hidden paths inside `folder`, relative to it, in whatever case it is spelled."""
        [prefix] = _prefixes([folder])
        return [
            Path(*path.parts[len(folder.parts) :])
            for path, folded in zip(self.hidden, self._hidden_prefixes, strict=True)
            if folded.startswith(prefix) and folded != prefix
        ]

    def expand_tmpdir(self, path: str) -> str:
        """Expand a leading `$TMPDIR` in a path given to a tool, as a command's shell would."""
        start, slash, rest = path.partition("/")
        return f"{self.temp}{slash}{rest}" if start in ("$TMPDIR", "${TMPDIR}") else path

    def absolute(self, path: str) -> str:
        """Join a path from the model to the root, leaving its links and `..` as they are."""
        if "\0" in path:
            raise ToolError("A path cannot hold a NUL character.")
        return os.path.join(self.root, os.path.expanduser(path))

    def locate(self, path: str) -> Path:
        """Resolve a path from the model against the root, without checking access to it.

        Raises ToolError if its links cannot be followed, as is so for some in /proc.
        """
        try:
            return Path(os.path.realpath(self.absolute(path)))
        except OSError as error:
            raise ToolError(f"Cannot follow the links in {path}: {error.strerror}.") from None
        except RecursionError:
            raise ToolError(f"Cannot follow the links in {path}: there are too many.") from None

    def contains(self, target: Path) -> bool:
        """Whether a resolved path is in one of `folders` or `extra_readable`, hidden or not."""
        return any(_within(target, folder) for folder in (*self.folders, *self.extra_readable))

    def is_hidden(self, target: Path) -> bool:
        """Whether a resolved path, inside the workspace or outside, is in `hidden` or private."""
        open_folders = (*self.folders, *self.extra_readable)
        return _is_closed(target, self._hidden_prefixes, open_folders) or self.is_private(target)

    def is_private(self, target: Path | str) -> bool:
        """Whether `denyPaths` covers an absolute path that has no symbolic link above it."""
        return self.private_files is not None and self.private_files.covers(target)

    def refuse_private(self, target: Path, path: str) -> Path:
        """Return `target`, to which `path` was resolved, or raise ToolError if it is private."""
        if self.is_private(target):
            raise ToolRefused(
                f"{path} is private: the user's denyPaths closes it to tools. {PRIVATE_FILE_ADVICE}"
            )
        return target

    def readable(self, path: str) -> Path:
        """Resolve a path from the model, and raise ToolError unless it is inside and not hidden."""
        return self.require_readable(self.locate(path), path)

    def writable(self, path: str) -> Path:
        """Resolve a path from the model, and raise ToolError unless tools may write to it."""
        return self.require_writable(self.locate(path), path)

    def require_readable(self, target: Path, path: str) -> Path:
        """Check, as `readable` does, a `path` that has been resolved to `target`."""
        self.refuse_private(target, path)
        if not self.contains(target):
            message = (
                f"{path} is outside the workspace ({self.root}). "
                "The user can add a folder with --add-dir."
            )
            if path.startswith("/tmp/"):
                message += " For scratch files, use $TMPDIR in place of /tmp."
            raise ToolRefused(message)
        if self.is_hidden(target):
            raise ToolRefused(hidden_path_message(path))
        return target

    def require_writable(self, target: Path, path: str) -> Path:
        """Check, as `writable` does, a `path` that has been resolved to `target`."""
        self.require_readable(target, path)
        [folded] = _prefixes([target])
        if folded.startswith(_prefixes(self.installed)):
            raise ToolRefused(f"{path} is read-only: Soba itself runs from there.")
        if folded in self._pinned_prefixes:
            raise ToolRefused(f"{path} is read-only: the user's settings or keys go there.")
        if (
            folded.startswith(_prefixes(self.extra_readable))
            or _is_closed(target, self._read_only_prefixes, self.folders)
            or self._is_protected(target)
        ):
            raise ToolRefused(
                f"{path} is read-only: what is written there could run outside the sandbox."
            )
        return target

    def _is_protected(self, target: Path) -> bool:
        for folder in self.folders:
            # By name, at any depth; case is ignored because some file systems ignore it.
            if target.is_relative_to(folder):
                parts = [part.lower() for part in target.relative_to(folder).parts]
                in_git = parts[parts.index(".git") + 1 :] if ".git" in parts else None
                if ".soba" in parts or in_git == [] or set(in_git or ()) & set(GIT_CONTROL_NAMES):
                    return True
            # By where the names lead, as any of them may be a link to an ordinary folder.
            for name in (".soba", *(f".git/{control}" for control in GIT_CONTROL_NAMES)):
                if f"{fold_case(target)}/".startswith(_prefixes([resolve_path(folder / name)])):
                    return True
        return False

    def display(self, target: Path) -> str:
        """Format a resolved path for users and models: relative if it is in the workspace."""
        return str(target.relative_to(self.root) if target.is_relative_to(self.root) else target)
