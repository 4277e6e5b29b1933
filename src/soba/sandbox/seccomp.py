"""A seccomp filter for the system calls that neither namespaces nor Landlock restrict."""

import errno
import os
import struct
import sys
from collections.abc import Sequence
from typing import NamedTuple

from soba.sandbox.backend import SandboxUnavailable

UNIX, INET, INET6, NETLINK = 1, 2, 10, 16


class _Architecture(NamedTuple):
    audit: int
    socket: int
    socketpair: int
    keyring: tuple[int, ...]


_ARCHITECTURES = {
    "x86_64": _Architecture(0xC000003E, 41, 53, (248, 249, 250)),
    "aarch64": _Architecture(0xC00000B7, 198, 199, (217, 218, 219)),
    "riscv64": _Architecture(0xC00000F3, 198, 199, (217, 218, 219)),
}
_IO_URING_SETUP = 425  # a ring can open sockets with no system call for the filter to see
_X32 = 0x40000000
_STREAM, _SEQPACKET, _TYPE_BITS = 1, 5, 0xF

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER, _AUDIT_ARCH, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24

_Instruction = tuple[int, int, int, int]
"""An operation, how many to skip if its test holds, how many if not, and its operand."""

_ALLOW = (_RETURN, 0, 0, 0x7FFF0000)
_DENY = (_RETURN, 0, 0, 0x50000 | errno.EACCES)
_NOT_IMPLEMENTED = (_RETURN, 0, 0, 0x50000 | errno.ENOSYS)
_KILL = (_RETURN, 0, 0, 0x80000000)


def build_filter(families: Sequence[int]) -> bytes:
    """Build a classic BPF program that allows only these socket families, and no kernel keyring."""
    machine = os.uname().machine
    architecture = _ARCHITECTURES.get(machine)
    if architecture is None or sys.maxsize < 2**32:
        raise SandboxUnavailable(
            f"Soba has a system call filter only for 64-bit {', '.join(_ARCHITECTURES)}"
        )

    # Another instruction set numbers its calls differently, and would slip past.
    code = [(_LOAD, 0, 0, _AUDIT_ARCH), (_IF_EQUAL, 1, 0, architecture.audit), _KILL]
    code += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32), _NOT_IMPLEMENTED]
    for call in (_IO_URING_SETUP, *architecture.keyring):
        code += _if_equal(call, [_NOT_IMPLEMENTED])
    code += _if_equal(architecture.socket, [(_LOAD, 0, 0, _FIRST_ARGUMENT), *_allow_only(families)])
    if UNIX not in families:  # one end of a datagram pair can still send to any address
        kind = [(_LOAD, 0, 0, _SECOND_ARGUMENT), (_AND, 0, 0, _TYPE_BITS)]
        code += _if_equal(architecture.socketpair, [*kind, *_allow_only([_STREAM, _SEQPACKET])])
    return b"".join(struct.pack("HBBI", *instruction) for instruction in (*code, _ALLOW))


def _if_equal(value: int, then: list[_Instruction]) -> list[_Instruction]:
    return [(_IF_EQUAL, 0, len(then), value), *then]


def _allow_only(values: Sequence[int]) -> list[_Instruction]:
    return [*(step for value in values for step in _if_equal(value, [_ALLOW])), _DENY]
