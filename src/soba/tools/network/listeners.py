"""Finding TCP listeners and their processes in /proc, without connecting to any."""

import os
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

MACHINE_NETWORK = Path("/proc/self/net")

_LISTEN = "0A"
_MAPPED = bytes(10) + b"\xff\xff"
_IPV4 = (bytes(4), bytes([127, 0, 0, 1]))
# All addresses, 127.0.0.1 and ::1, in each of their spellings.
_REACHED_AS_LOCALHOST = {*_IPV4, *(_MAPPED + one for one in _IPV4), bytes(16), bytes(15) + b"\1"}


def parse_listeners(rows: Iterable[str]) -> Iterator[tuple[int, int]]:
    """Yield the port and the inode of each localhost listener in a table such as /proc/net/tcp."""
    for row in rows:
        fields = row.split()
        if fields[3] != _LISTEN:
            continue
        address, port = fields[1].split(":")
        # Each 32 bits of the address are printed as a number, in the machine's byte order.
        words = [int(address[at : at + 8], 16) for at in range(0, len(address), 8)]
        if struct.pack(f"={len(words)}I", *words) in _REACHED_AS_LOCALHOST:
            yield int(port, 16), int(fields[9])


def socket_counts(folder: Path) -> dict[str, int]:
    """How many open sockets each TCP table in a /proc/net `folder` has.

    This takes microseconds. Reading a table takes milliseconds, even if it is empty.
    """
    counts = {}
    for summary, table in (("sockstat", "tcp"), ("sockstat6", "tcp6")):
        with suppress(OSError):
            for row in (folder / summary).read_text().splitlines():
                if row.startswith(f"{table.upper()}: inuse "):
                    counts[table] = int(row.split()[2])
    return counts


def find_listeners(folder: Path) -> dict[int, set[int]]:
    """The inodes of the localhost listeners in a /proc/net `folder`, by port."""
    found, counts = defaultdict(set), socket_counts(folder)
    for table in ("tcp", "tcp6"):
        if counts.get(table) != 0:
            with suppress(OSError), open(folder / table) as rows:
                for port, inode in parse_listeners(rows):
                    found[port].add(inode)
    return dict(found)


def socket_inodes(pid: int | str) -> set[int]:
    """The inodes of a process's sockets, or none if they cannot be read. `pid` can be `self`."""
    inodes = set()
    with suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                if (target := os.readlink(f"/proc/{pid}/fd/{descriptor}")).startswith("socket:["):
                    inodes.add(int(target.removeprefix("socket:[").removesuffix("]")))
    return inodes


def socket_owners(roots: Mapping[int, int]) -> dict[int, int]:
    """Map the inode of each socket in some trees of processes to the key of its tree's root pid."""
    children = defaultdict(list)
    for name in filter(str.isdigit, os.listdir("/proc") if roots else ()):
        with suppress(OSError, IndexError):
            after_name = Path(f"/proc/{name}/stat").read_bytes().rpartition(b")")[2]
            children[int(after_name.split()[1])].append(int(name))
    owners: dict[int, int] = {}
    for key, root in roots.items():
        waiting = [root]
        while waiting:
            pid = waiting.pop()
            waiting += children.pop(pid, ())
            owners |= dict.fromkeys(socket_inodes(pid), key)
    return owners
