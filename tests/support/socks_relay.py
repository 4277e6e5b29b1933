"""A SOCKS5 proxy on loopback, which takes every connection to one port of loopback."""

import select
import socket
import socketserver
import threading


class SocksRelay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target_port, self.requested = target_port, set()
        self.address = f"127.0.0.1:{self.server_address[1]}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(socketserver.StreamRequestHandler):
    rbufsize = 0

    def field(self):
        return self.rfile.read(self.rfile.read(1)[0])

    def handle(self):
        client = self.request
        self.rfile.read(1)
        self.field()
        client.sendall(b"\5\2")  # a name and a password
        self.rfile.read(1)
        is_known = (self.field(), self.field()) == (b"me", b"hush")
        client.sendall(b"\1\0" if is_known else b"\1\1")
        if not is_known:
            return
        assert self.rfile.read(4) == b"\5\1\0\3"  # connect, by name
        self.server.requested.add((self.field().decode(), int.from_bytes(self.rfile.read(2))))
        with socket.create_connection(("127.0.0.1", self.server.target_port)) as target:
            client.sendall(b"\5\0\0\1" + bytes(6))
            peers = {client: target, target: client}
            while data := (ready := select.select([*peers], [], [])[0][0]).recv(65536):
                peers[ready].sendall(data)
