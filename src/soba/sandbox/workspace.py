"""The folders that a session works in, and the paths that stay out of its reach."""

import os
from pathlib import Path

from msgspec import Struct

from soba.core.errors import ToolError
from soba.sandbox.installation_protection import installation_paths_in

# Relative to the user's home folder.
_CREDENTIALS = (
    ".ssh",
    ".aws",
    ".azure",
    ".gnupg",
    ".kube",
    ".docker",
    ".netrc",
    ".npmrc",
    ".pypirc",
    ".pgpass",
    ".git-credentials",
    ".vault-token",
    ".password-store",
    ".terraform.d",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".cache/huggingface/token",
    ".cache/huggingface/stored_tokens",
    ".config/gcloud",
    ".config/gh",
    ".config/git/credentials",
    ".local/share/keyrings",
    "Library/Keychains",
    ".soba",
    ".config/soba",
    ".local/state/soba",
    ".claude",
    ".claude.json",
    ".codex",
    ".gemini",
    ".pi",
    ".ollama",
    ".local/share/opencode",
)
_XDG_VARIABLES = {
    ".config": "XDG_CONFIG_HOME",
    ".cache": "XDG_CACHE_HOME",
    ".local/share": "XDG_DATA_HOME",
}
_CREDENTIAL_VARIABLES = ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "GNUPGHOME")

# The entries of a git folder that name a program for git to run, or another git folder to use.
GIT_CONTROL_NAMES = ("hooks", "config", "config.worktree", "commondir")


def credential_paths() -> tuple[Path, ...]:
    """The usual places of this user's credentials, resolved, whether they exist or not."""
    home = os.path.expanduser("~")
    paths = [os.path.join(home, name) for name in _CREDENTIALS]
    for usual, variable in _XDG_VARIABLES.items():
        if moved := os.environ.get(variable):
            paths += (moved + name[len(usual) :] for name in _CREDENTIALS if name.startswith(usual))
    paths += filter(None, map(os.environ.get, _CREDENTIAL_VARIABLES))
    return tuple(Path(os.path.realpath(path)) for path in paths)


def _within(path: Path, folder: Path) -> bool:
    """Whether one resolved path is inside another. pathlib's test took a third of a read's time."""
    return f"{path}/".startswith(f"{folder}/") or not folder.name


class Workspace(Struct, frozen=True):
    """The folders that a session may use, and the rules for reading and writing paths in them.

    Every path here is absolute and free of symbolic links.
    """

    root: Path
    temp: Path
    """The session's private temp folder. It exists, and goes with the session."""
    added: tuple[Path, ...] = ()
    hidden: tuple[Path, ...] = ()
    """Files and folders that neither tools nor commands may read. They need not exist.

    One may lie inside the workspace, and the workspace may lie inside one: the nearer decides.
    """
    read_only_files: tuple[Path, ...] = ()
    """Files that may be read but not written, wherever they are."""
    extra_readable: tuple[Path, ...] = ()
    """More folders that may be read, though not written."""
    confined: bool = False
    """Commands can read only these folders and the system's own, and never leave the sandbox."""

    @property
    def folders(self) -> tuple[Path, ...]:
        """The writable folders: the root, those that the user added, and the temp folder."""
        return (self.root, *self.added, self.temp)

    @property
    def installed(self) -> tuple[Path, ...]:
        """The parts of Soba's own installation that are inside `folders`. They are read-only."""
        return installation_paths_in(self.folders)

    def expand_tmpdir(self, path: str) -> str:
        """Expand a leading `$TMPDIR` in a path given to a tool, as a command's shell would."""
        start, slash, rest = path.partition("/")
        return f"{self.temp}{slash}{rest}" if start in ("$TMPDIR", "${TMPDIR}") else path

    def locate(self, path: str) -> Path:
        """Resolve a path from the model against the root, without checking access to it."""
        if "\0" in path:
            raise ToolError("A path cannot hold a NUL character.")
        return Path(os.path.realpath(self.root / os.path.expanduser(path)))

    def readable(self, path: str) -> Path:
        """Resolve a path from the model, and raise ToolError unless tools may read it."""
        target = self.locate(path)
        containing = [f for f in (*self.folders, *self.extra_readable) if _within(target, f)]
        if not containing:
            message = (
                f"{path} is outside the workspace ({self.root}). "
                "The user can add a folder with --add-dir."
            )
            if path.startswith("/tmp/"):
                message += " For scratch files, use $TMPDIR in place of /tmp."
            raise ToolError(message)
        nearest = max(containing, key=lambda folder: len(folder.parts))
        if any(_within(target, h) and _within(h, nearest) for h in self.hidden):
            raise ToolError(f"{path} may hold credentials, so it is closed to tools.")
        return target

    def writable(self, path: str) -> Path:
        """Resolve a path from the model, and raise ToolError unless tools may write to it."""
        target = self.readable(path)
        if any(map(target.is_relative_to, self.installed)):
            raise ToolError(f"{path} is read-only: Soba itself runs from there.")
        read_only = (*self.extra_readable, *self.read_only_files)
        if any(map(target.is_relative_to, read_only)) or self._is_protected(target):
            raise ToolError(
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
                if target.is_relative_to(os.path.realpath(folder / name)):
                    return True
        return False

    def display(self, target: Path) -> str:
        """Format a resolved path for users and models: relative if it is in the workspace."""
        return str(target.relative_to(self.root) if target.is_relative_to(self.root) else target)
