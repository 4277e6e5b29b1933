"""Making untrusted text safe to show, and long text short."""

import re

_CONTROLS = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]"  # CSI: colours and cursor movement
    r"|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)"  # OSC and its kin: titles, links, the clipboard
    r"|\x1b[()*+][0-~]"  # a choice of character set, which `tput sgr0` makes
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"  # the rest, and bidi overrides
)
_INVISIBLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b-\u200f\u2028-\u202e\u2060-\u2069\ufeff]"
)


def strip_control_characters(text: str) -> str:
    """`text` without anything that a terminal would act on, newlines and tabs aside."""
    return _CONTROLS.sub("", text)


def apply_carriage_returns(output: str) -> str:
    """A program's `output` with only the last state of each line that it redrew with `\\r`."""
    lines = output.split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


def escape_control_characters(text: str) -> str:
    """`text` with its control characters spelled out, for when a person must see all of it."""
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], text)


def replace_surrogates(text: str) -> str:
    """`text` without lone surrogates, which undecodable names and arguments bring with them."""
    return text.encode(errors="replace").decode()


def head_and_tail(text: str, max_bytes: int) -> str:
    """`text`, with its middle replaced by a note if it is longer than `max_bytes` of UTF-8."""
    data = text.encode(errors="replace")
    if len(data) <= max_bytes:
        return data.decode()
    half = max(0, max_bytes - 48) // 2
    head = data[:half].decode(errors="ignore")
    tail = data[len(data) - half :].decode(errors="ignore")
    return f"{head}\n[... {len(data) - 2 * half} bytes cut ...]\n{tail}"
