"""Reading listeners from /proc, and ports from error messages."""

import ipaddress
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from soba.tools.network.listeners import parse_listeners
from soba.tools.network.port_hints import mentioned_local_ports

LOCAL = ["0.0.0.0", "127.0.0.1", "::", "::1", "::ffff:127.0.0.1", "::ffff:0.0.0.0"]
LOCAL = list(map(ipaddress.ip_address, LOCAL))
HEADING = "  sl  local_address rem_address   st tx_queue rx_queue tr tm->when retrnsmt   uid inode"


def row(address, port, state, inode):
    words = "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", address.packed))
    return f"  0: {words}:{port:04X} 0:0000 {state:02X} 0:0 00:0 00000000 1000 0 {inode} 1 0 100"


@given(
    st.lists(
        st.tuples(
            st.sampled_from(LOCAL) | st.ip_addresses(),
            st.integers(1, 65535),
            st.just(10) | st.integers(1, 12),
            st.integers(1, 2**32),
        )
    )
)
def test_exactly_the_listeners_that_localhost_reaches_are_found(sockets):
    assert list(parse_listeners([HEADING, *(row(*one) for one in sockets)])) == [
        (port, inode) for address, port, state, inode in sockets if state == 10 and address in LOCAL
    ]


@pytest.mark.parametrize(
    ("text", "ports"),
    [
        ('connection to server at "127.0.0.1", port 5432 failed: Connection refused', [5432]),
        ('connection to server at "localhost" (::1), port 5432 failed', [5432]),
        ('socket "/var/run/postgresql/.s.PGSQL.5432" failed: No such file', [5432]),
        ("Error 111 connecting to localhost:6379. Connection refused.", [6379]),
        ("connect ECONNREFUSED ::1:27017, connect ECONNREFUSED 127.0.0.1:27017", [27017]),
        ("dial tcp [::1]:8080: connect: connection refused", [8080]),
        ("Failed to connect to localhost port 3000 after 0 ms", [3000]),
        ("HTTPConnectionPool(host='localhost', port=9200): Max retries", [9200]),
        ("Connect call failed ('127.0.0.1', 5672)", [5672]),
        ("psql -h localhost -p 5433", [5433]),
        ("bash: /dev/tcp/127.0.0.1/11211: Connection refused", [11211]),
        ("localhost\n22 tests", []),
        ("127.0.0.1 10.0.0.1", []),
        ("example.com:443", []),
        ("localhost:1234567", []),
    ],
)
def test_a_local_port_is_found_in_each_clients_words(text, ports):
    assert mentioned_local_ports(text) == ports
