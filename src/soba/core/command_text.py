"""How a slash command is typed, and the message that holds both it and its expansion."""

import re

from msgspec import Struct

NAME_PATTERN = r"[\w:.+-]*"
"""What may follow the slash. A path does not match, as it has a second slash."""

_COMMAND = re.compile(rf"/({NAME_PATTERN})(?:\s+|\Z)")
_OPEN = "\n\n<command_text>\nThe command above stands for this request. Carry it out.\n\n"
_CLOSE = "\n</command_text>"


class CommandLineTask(Struct, frozen=True):
    """The task that `soba` was started with. Only its `words` can name a command."""

    words: tuple[str, ...] = ()
    piped: str = ""

    @property
    def text(self) -> str:
        """All of it, as an ordinary task."""
        return "\n\n".join(filter(None, [" ".join(self.words).strip(), self.piped]))

    @property
    def may_be_command(self) -> bool:
        """Whether it starts with `/name`."""
        return bool(self.words and split_command_text(self.words[0]))


def split_command_text(text: str) -> tuple[str, str] | None:
    """Return the name and the arguments of text that starts with `/name`."""
    found = _COMMAND.match(text)
    return (found[1], text[found.end() :].rstrip()) if found else None


def command_message(typed: str, expansion: str) -> str:
    """The message that the model gets for a command, from which `as_typed` recovers `typed`."""
    return f"{typed}{_OPEN}{expansion}{_CLOSE}"


def as_typed(message: str) -> str:
    """A user's message as it is shown: without the expansion of its command, if it has one."""
    typed, opened, rest = message.partition(_OPEN)
    _, closed, after = rest.rpartition(_CLOSE)
    return typed + after if opened and closed and split_command_text(typed) else message
