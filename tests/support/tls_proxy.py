"""A proxy that ends TLS, and passes each new connection to the port that it has at the time."""

import asyncio
import contextlib
import ssl
import threading

import trustme


class TlsProxy:
    port = None

    def __init__(self, authority_file):
        authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(tls)
        authority.cert_pem.write_to_path(authority_file)
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        starting = asyncio.start_server(self._join, "127.0.0.1", 0, ssl=tls)
        server = asyncio.run_coroutine_threadsafe(starting, loop).result()
        self.url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"

    async def _join(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.port)
            await asyncio.gather(_carry(reader, far_writer), _carry(far_reader, writer))


async def _carry(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
