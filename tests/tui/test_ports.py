"""Publishing a job's port from the interface."""

import pytest

from support.command import configure, defining
from support.ports import SERVER, greeting_outside, is_free, python, service
from support.programs import need
from support.screen import Screen
from support.script import bash
from support.servers import free_port

pytestmark = pytest.mark.slow


@pytest.fixture
def ui(server, monkeypatch):
    need("bwrap")
    monkeypatch.setenv("SOBA_SANDBOX", "bubblewrap")
    configure(**defining(server.provider()))
    with Screen(size=(40, 120)) as screen:
        yield screen.idle()


def test_an_offer_leaves_the_typing_alone_and_can_be_accepted_later(ui, server, workspace):
    port = free_port()
    later = f"until [ -e go ]; do sleep 0.02; done; {python(SERVER, '::1', port, 'sandboxed')}"
    server.play(bash(later, background=True), "Started.", "Fine.", "Fine again.")
    ui.enter("Serve").until("Started.").idle().press("Can I ")
    (workspace / "go").touch()
    ui.until(f"A job is listening on port {port}, inside the sandbox. To reach it: /publish {port}")
    ui.press("see it?").until("› Can I see it\\?").enter("").until("Fine.").idle()
    assert is_free(port)

    with service(port):
        ui.enter(f"/publish {port}").until("another program on this machine is using the port")
    ui.enter(f"/publish {port}").until(f"Port {port}: published at http://localhost:{port}")
    assert greeting_outside(port) == "sandboxed"
    ui.enter("/publish").until(rf"\n\s*{port}\s+published at")
    ui.enter("And now?").until("Fine again.").idle()
    assert f"the user can open http://localhost:{port}" in str(server.last["messages"][-2:])

    ui.enter(f"/unpublish {port}").until(f"Port {port} is not published.")
    assert is_free(port)


def test_publish_explains_what_it_cannot_do(ui):
    ui.enter("/publish").until("No sandboxed server is listening.")
    ui.enter("/publish 70000").until("Give one port, from 1 to 65535.")
    ui.enter("/publish 80").until("cannot listen on a port below 1024")
    ui.enter("/publish 3000").until("Port 3000 will be published when")
    ui.enter("/p read-only").until(lambda: "read-only" in ui.status)
    ui.enter("/publish 3001").until("no port is published in read-only mode")
