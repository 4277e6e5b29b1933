"""Instruction files with a mark in each, and finding the marks in what a model was sent."""

import json
import re
from pathlib import Path


def write(files):
    """Write each text or bytes, and make each `Path` the target of a link."""
    for name, content in files.items():
        (path := Path(name).expanduser()).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            path.symlink_to(content)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())


def marks(sent):
    """Each `name` that is written as `MARK-name`, in order and with repeats."""
    return re.findall(r"MARK-(\w+)", json.dumps(sent, ensure_ascii=False))
