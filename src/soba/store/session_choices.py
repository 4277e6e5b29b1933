"""What the user chose in a session, kept in a small file in Soba's home.

The choices are not log entries, as they belong to the whole session: a rewind must not revert them.
Nor is the file beside the log, as programs that read the sessions' folder expect only logs there.
"""

from pathlib import Path

import msgspec
from msgspec import Struct

from soba.config.home import find_home, scratch_home_of
from soba.config.settings import Mode
from soba.core.errors import ConfigError, SessionError
from soba.system.files import make_private_dir, replace_file

VERSION = 1


class ChosenModel(Struct, frozen=True):
    """A runtime and a model that the user named, with a flag or inside the session."""

    runtime: str
    model: str
    address: str = ""
    """The provider's URL at the time, without credentials. Empty for an agent."""


class SessionChoices(Struct, frozen=True, kw_only=True):
    """A session's name, its permission mode, and the model that the user chose in it, if any."""

    version: int = VERSION
    name: str = ""
    permissions: Mode | None = None
    model: ChosenModel | None = None


def choices_path(log: Path) -> Path:
    """The file of the choices of the session whose log is `log`."""
    return (scratch_home_of(log) or find_home()).state / "session-choices" / f"{log.stem}.json"


def read_choices(log: Path) -> SessionChoices:
    """Read a session's choices, which are empty if it has no file.

    Raises SessionError if the file is damaged, and ConfigError if it has a later format.
    """
    path = choices_path(log)
    try:
        choices = msgspec.json.decode(path.read_bytes(), type=SessionChoices)
    except FileNotFoundError:
        return SessionChoices()
    except (OSError, ValueError) as error:
        raise SessionError(f"Cannot read {path}: {error}.") from error
    if choices.version > VERSION:
        raise ConfigError(f"The session {log.stem} was written by a newer Soba. Update Soba.")
    return choices


def session_name(log: Path) -> str:
    """The name that the user gave a session, or an empty string."""
    try:
        return read_choices(log).name
    except (SessionError, ConfigError):
        return ""


def write_choices(log: Path, choices: SessionChoices, *, sync: bool = True) -> None:
    """Replace a session's choices. Raises OSError."""
    path = choices_path(log)
    make_private_dir(path.parent)
    replace_file(path, msgspec.json.encode(choices) + b"\n", sync=sync)
