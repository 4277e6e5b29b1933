"""Checking whether the git source that this copy was installed from has a newer commit.

Run as a program, it asks the source and saves the answer in the file that its argument names.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from soba.config.loader import Config
from soba.core.errors import SobaError
from soba.system.files import replace_file

_CHECK_INTERVAL_SECONDS = 86_400
_GIT_TIMEOUT_SECONDS = 30


class UpdateError(SobaError):
    """The installation's source could not be reached, or the installer failed."""

    code = "update"


class _VcsInfo(Struct):
    vcs: str
    commit_id: str
    requested_revision: str | None = None


class InstallSource(Struct):
    """The URL and commit that Soba was installed from, as recorded in `direct_url.json`."""

    url: str
    vcs_info: _VcsInfo
    subdirectory: str | None = None

    @property
    def requirement(self) -> str:
        """The `git+` URL that installs the same branch, tag or commit again."""
        revision = self.vcs_info.requested_revision
        folder = f"#subdirectory={self.subdirectory}" if self.subdirectory else ""
        return f"git+{self.url}{f'@{revision}' if revision else ''}{folder}"


class _SavedCheck(Struct):
    version: int = 1
    time: float = 0
    installed: str = ""
    latest: str = ""


def install_source() -> InstallSource | None:
    """Return the git source of this installation, or None for a checkout, a wheel or the like."""
    from importlib import metadata

    with suppress(metadata.PackageNotFoundError, ValueError):
        recorded = metadata.distribution("soba-agent").read_text("direct_url.json") or ""
        found = msgspec.json.decode(recorded, type=InstallSource)
        return found if found.vcs_info.vcs == "git" else None
    return None


def latest_commit(source: InstallSource) -> str:
    """Ask the source which commit the installed branch or tag now names.

    A pinned commit names itself. Raises UpdateError if the source cannot be reached.
    """
    name = source.vcs_info.requested_revision or "HEAD"
    names = [f"refs/tags/{name}^{{}}", f"refs/heads/{name}", f"refs/tags/{name}", name]
    try:
        listed = subprocess.run(
            ["git", "ls-remote", "--", source.url, *names],
            cwd="/",  # a repository's own configuration could rewrite the address
            env=os.environ | {"GIT_TERMINAL_PROMPT": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_GIT_TIMEOUT_SECONDS,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        reason = str(getattr(error, "stderr", None) or error).strip().partition("\n")[0]
        raise UpdateError(
            f"Cannot reach the source that Soba was installed from: {reason}"
        ) from error
    commits = {line.split()[1]: line.split()[0] for line in listed.splitlines()}
    return next((commits[one] for one in names if one in commits), source.vcs_info.commit_id)


def update_is_available(config: Config) -> bool:
    """Return whether the last check found an update.

    Once a day this also starts the next check, and does not wait for it.
    """
    if not (config.settings.auto_update and sys.stderr.isatty()):
        return False
    path, last = config.home.state / "update.json", _SavedCheck()
    with suppress(OSError, ValueError):
        last = msgspec.json.decode(path.read_bytes(), type=_SavedCheck)
    due = not 0 <= time.time() - last.time < _CHECK_INTERVAL_SECONDS
    if not (due or last.latest != last.installed) or not (source := install_source()):
        return False
    if due:
        last.time = time.time()
        with suppress(OSError):
            replace_file(path, msgspec.json.encode(last).decode())
            _check_in_background(path, config)
    return last.installed == source.vcs_info.commit_id != last.latest


def _check_in_background(path: Path, config: Config) -> None:
    from soba.config.credentials import key_variables

    # The child gets no keys, and no PATH folder that a sandboxed command could have written to.
    folders = [
        Path(os.path.realpath(folder)) for folder in os.get_exec_path() if os.path.isabs(folder)
    ]
    safe = os.pathsep.join(str(f) for f in folders if not f.is_relative_to(config.workspace))
    keys = key_variables(config)
    subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, path],
        env={name: value for name, value in os.environ.items() if name not in keys}
        | {"PATH": safe},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


if __name__ == "__main__" and (installed := install_source()):
    check = _SavedCheck(1, time.time(), installed.vcs_info.commit_id, latest_commit(installed))
    replace_file(Path(sys.argv[1]), msgspec.json.encode(check).decode())
