"""A provider over TLS: directly, and through a proxy's tunnel."""

import socket
import ssl
import threading

import pytest
import trustme

import soba
from support.cable import Cable
from support.server import ModelServer

AUTHORITY = trustme.CA()


@pytest.fixture
def secure(tmp_path):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    AUTHORITY.issue_cert("127.0.0.1", "llm.example.com").configure_cert(context)
    AUTHORITY.cert_pem.write_to_path(tmp_path / "authority.pem")
    with ModelServer(tls=context) as server:
        server.otherwise = "Private."
        yield server


def run(host):
    given = {"baseUrl": f"https://{host}/v1", "apiKey": "key", "contextWindow": 9000}
    return soba.run("Hi", model="scripted", overrides=given)


def test_a_certificate_must_be_trusted(secure, tmp_path, monkeypatch):
    host = secure.origin.removeprefix("http://")
    refused = run(host).error
    assert refused.code == "connection" and "certificate" in refused.message
    assert not secure.received
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    assert run(host).text == "Private."


def test_a_tunnel(secure, tmp_path, monkeypatch):
    cable, asked = Cable(int(secure.origin.rpartition(":")[2])), []

    def tunnel(near):
        asked.append(near.recv(4096))
        near.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
        cable.join(near)

    def accept():
        while True:
            threading.Thread(target=tunnel, args=(proxy.accept()[0],), daemon=True).start()

    proxy = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=accept, daemon=True).start()
    monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{proxy.getsockname()[1]}")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    assert run("llm.example.com").text == "Private."
    assert asked[0].startswith(b"CONNECT llm.example.com:443") and b"Bearer" not in asked[0]
    assert "other.example.com" in run("other.example.com").error.message
    assert len(secure.completions) == 1
