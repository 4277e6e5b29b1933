"""Servers and clients on both sides of the sandbox's localhost."""

import contextlib
import hashlib
import shlex
import socket
import threading

from support.sandbox import eventually
from support.script import bash

SERVER = """\
import contextlib, socket, sys
host, port, name = sys.argv[1], int(sys.argv[2]), sys.argv[3]
listener = socket.create_server((host, port), family=socket.getaddrinfo(host, 0)[0][0])
while True:
    with listener.accept()[0] as connection, contextlib.suppress(OSError):
        connection.sendall(name.encode())
        if connection.recv(4) == b"stop":
            break
"""
# It is patient with a server that is starting.
CLIENT = """\
import socket, sys, time
for attempt in range(int(sys.argv[3]), 0, -1):
    try:
        print(socket.create_connection((sys.argv[1], int(sys.argv[2]))).recv(99).decode())
        break
    except ConnectionRefusedError:
        if attempt == 1:
            raise
        time.sleep(0.02)
"""


def python(code, *arguments):
    return shlex.join(["python3", "-IS", "-c", code, *map(str, arguments)])


def serve(port, host="127.0.0.1", name="sandboxed"):
    """A job that greets each client with `name`, until one says `stop`."""
    return bash(python(SERVER, host, port, name), background=True)


def greeting(port, host="127.0.0.1", wait=False):
    """A command that prints a server's greeting."""
    return bash(python(CLIENT, host, port, 1000 if wait else 1))


def greeting_outside(port, host="127.0.0.1", say=b""):
    """What a server says to a client on the machine, or None if there is no getting through."""
    with contextlib.suppress(ConnectionError), socket.create_connection((host, port), 30) as client:
        heard = client.recv(99).decode()
        client.sendall(say)
        return heard
    return None


def is_free(port):
    """Whether nothing on the machine listens on the port."""
    try:
        socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True).close()
    except OSError:
        return False
    return True


def meanwhile(action, then="Done."):
    """A step of a script that calls `action` while the session waits for the model."""

    def step(body):
        action()
        return then

    return step


def once(condition, then="Done."):
    """A step of a script that waits for `condition`."""
    return meanwhile(lambda: eventually(condition), then)


def greet(connection):
    connection.sendall(b"machine")


def checksum_at_end(connection):
    digest = hashlib.sha256()
    while data := connection.recv(1 << 16):
        digest.update(data)
    connection.sendall(digest.hexdigest().encode())


@contextlib.contextmanager
def service(port, handle=greet, host="127.0.0.1"):
    """A server on the machine. It gives the list of its connections' peers."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener, peers = socket.create_server((host, port), family=family), []

    def serve_one(connection):
        with connection, contextlib.suppress(OSError):
            handle(connection)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                connection, peer = listener.accept()
                peers.append(peer)
                threading.Thread(target=serve_one, args=(connection,), daemon=True).start()

    thread = threading.Thread(target=accept, daemon=True)
    thread.start()
    with listener:
        try:
            yield peers
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()
