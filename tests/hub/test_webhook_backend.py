"""examples/webhook_backend.py, through a real hub and worker."""

import json
import shlex
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx2
import pytest
from standardwebhooks import Webhook

from support.hub import Party, until
from support.script import Fail, call
from support.servers import free_port
from support.webhook_receiver import sql, wait_until_delivered

EXAMPLE = Path(__file__).parents[2] / "examples/webhook_backend.py"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["sqlite"], indirect=True)
def test_tickets_are_answered_with_no_open_connection(hub, machine, tmp_path):
    app, port = hub.app(), free_port()
    url = f"http://127.0.0.1:{port}"
    secret = hub.manage("app", "set", app.id, "--webhook", f"{url}/webhook")[0]["webhook_secret"]

    def start_shop():
        shop.launch(sys.executable, EXAMPLE, str(port))
        until(lambda: is_listening(port))

    def ticket(name):
        return until(lambda: (one := http.get(f"/tickets/{name}").json())["answer"] and one)

    def deliver(run, age=0, key=secret):
        body = json.dumps({"type": "tool_requested", "data": {"run_id": run}})
        sent = datetime.now(UTC) - timedelta(seconds=age)
        headers = {"webhook-id": "msg_1", "webhook-timestamp": str(int(sent.timestamp()))}
        headers["webhook-signature"] = Webhook(key).sign("msg_1", sent, body)
        return http.post("/webhook", content=body, headers=headers).status_code

    with Party(tmp_path / "shop") as shop, httpx2.Client(base_url=url, trust_env=False) as http:
        shop.variables = {"SOBA_HUB_URL": hub.url, "SOBA_HUB_KEY": app.key}
        shop.variables |= {"SOBA_WEBHOOK_SECRET": secret, "NO_PROXY": "127.0.0.1"}
        start_shop()
        assert http.put("/tickets/t0", content="Not signed in").status_code == 401
        ann, bob = (http.post("/customers").json() for _ in range(2))
        assert (ann["order"], bob["order"]) == (1, 2)
        http.headers["Authorization"] = f"Bearer {ann['token']}"
        assert http.put("/tickets/t0", content="No machine yet").status_code == 409
        machine.command(*shlex.split(ann["command"].replace(" connect ", " pair ")))
        machine.start()
        ((user,),) = sql(hub, "SELECT user_id FROM machines")
        until(lambda: app.machines(user)[0]["online"])

        # The back end is not running when the tool is called, nor does it keep anything in memory.
        machine.server.play(
            [call("refund_order", number=2), call("refund_order", number="1 OR 2")], "Not yours."
        )
        with machine.asleep():
            for _ in range(2):
                assert http.put("/tickets/t1", content="Refund order 2").status_code == 202
            assert http.get("/tickets/t1").json() == {"state": "open", "answer": None}
            shop.kill()
        until(lambda: sql(hub, "SELECT id FROM webhook_deliveries WHERE failures > 0"))
        start_shop()
        sql(hub, "UPDATE webhook_deliveries SET due = 0 WHERE claim IS NULL")
        assert ticket("t1") == {"state": "completed", "answer": "Not yours."}
        refused, invalid = machine.server.tool_results()
        assert "no order 2" in refused and "must be an order's number" in invalid

        # Another customer gets neither her ticket nor her machine.
        as_bob = {"Authorization": f"Bearer {bob['token']}"}
        assert http.get("/tickets/t1", headers=as_bob).status_code == 404
        assert http.put("/tickets/t1", content="Hello", headers=as_bob).status_code == 409
        assert len(sql(hub, "SELECT id FROM runs")) == 1

        # Copies of one webhook arrive together, and again after the run. The refund happens once.
        wait_until_delivered(hub)
        sql(hub, "UPDATE webhooks SET paused_until = 1e12")
        machine.server.play(call("refund_order", number=1), "Refunded, café.")
        http.put("/tickets/t2", content="Refund order 1")
        ((run,),) = sql(hub, "SELECT id FROM runs WHERE finished IS NULL")
        until(lambda: app.state(run)["pending_calls"])
        assert deliver(run, key=b"another secret") == deliver(run, age=600) == 401
        assert http.post("/webhook", content=b"\xff").status_code == 401
        assert http.post("/webhook", content=bytes(64_001)).status_code == 413
        assert app.state(run)["pending_calls"]
        with ThreadPoolExecutor() as pool:
            assert set(pool.map(deliver, [run] * 5)) == {204}
        sql(hub, "UPDATE webhooks SET paused_until = 0")
        assert ticket("t2") == {"state": "completed", "answer": "Refunded, café."}
        assert machine.server.tool_results() == ["Order 1 is refunded."]
        assert deliver(run) == deliver("run_erased") == 204

        machine.server.play(Fail(400, {"error": {"message": "Broken model"}}))
        http.put("/tickets/t3", content="Hello")
        assert ticket("t3")["state"] == "failed" and "Broken model" in ticket("t3")["answer"]
        wait_until_delivered(hub)
