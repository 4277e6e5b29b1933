"""Making untrusted text safe to show, and long text short."""

import re

_CONTROLS = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]"  # CSI: colours and cursor movement
    r"|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)"  # OSC and similar: titles, links, the clipboard
    r"|\x1b[()*+][0-~]"  # a choice of character set, which `tput sgr0` makes
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"  # the rest, and bidi overrides
)
_INVISIBLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b-\u200f\u2028-\u202e\u2060-\u2069\ufeff"
    r"\xad\u061c\U000e0000-\U000e007f]"  # a soft hyphen, a direction mark, and tag characters
)


def strip_control_characters(text: str) -> str:
    """Remove everything that a terminal would act on, except newlines and tabs."""
    return _CONTROLS.sub("", text)


def apply_carriage_returns(output: str) -> str:
    """Keep only the last state of each line that a program redrew with `\\r`."""
    lines = output.split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


def escape_control_characters(text: str) -> str:
    """Spell out control and invisible characters, for text that a person must see all of."""
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], text)


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which come from undecodable file names and arguments, with `?`."""
    return text.encode(errors="replace").decode()


def head_and_tail(text: str, max_bytes: int) -> str:
    """Replace the middle of `text` with a note if it is longer than `max_bytes` of UTF-8."""
    data = text.encode(errors="replace")
    if len(data) <= max_bytes:
        return data.decode()
    half = max(0, max_bytes - 48) // 2
    head = data[:half].decode(errors="ignore")
    tail = data[len(data) - half :].decode(errors="ignore")
    return f"{head}\n[... {len(data) - 2 * half} bytes cut ...]\n{tail}"
