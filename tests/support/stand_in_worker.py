"""A worker's end of the protocol and an app's event stream, each driven step by step by a test."""

import contextlib
import json

from websockets.sync.client import connect

from support.hub import until

OFFER = {"id": "lab", "name": "lab", "family": "model", "cost_class": "local"}
OFFER |= {"models": [{"id": "model"}], "default_model": "model"}
FINISHED = {"type": "run_finished", "result": {"status": "completed"}}


def deltas(*texts):
    return [{"type": "text_delta", "text": text} for text in texts]


def text_of(events):
    return "".join(event["text"] for event in events if event["type"] == "text_delta")


class StandInWorker(contextlib.ExitStack):
    """Like the released worker, it keeps each event until that is acknowledged."""

    def __init__(self, app, user):
        super().__init__()
        self.app, self.user = app, user
        body = {"code": app.link(user)["code"], "name": "x"}
        self.token = app.http.post("/v1/pair", json=body).json()["token"]
        self.events, self.acknowledged = [], 0

    def connect(self, hub):
        self.socket = self.enter_context(
            connect(
                f"ws://127.0.0.1:{hub.port}/v1/worker",
                additional_headers={"Authorization": f"Bearer {self.token}"},
                proxy=None,
            )
        )
        status = {"type": "status", "version": 1, "report": {"offers": [OFFER]}}
        self.socket.send(json.dumps(status))

    def start_run(self, hub):
        """Connect, take a new run, and have its first event stored."""
        self.connect(hub)
        self.id = until(lambda: [m for m in self.app.machines(self.user) if m["offers"]])[0]["id"]
        self.run = self.app.start(user=self.user).json()["id"]
        assert self.receive("start")["run"] == self.run
        self.send({"type": "run_started"})
        return self.run

    def receive(self, kind):
        while (message := json.loads(self.socket.recv()))["type"] != kind:
            pass
        return message

    def post(self, first, events, socket=None):
        batch = {"type": "events", "run": self.run, "attempt": 1, "first": first, "events": events}
        (socket or self.socket).send(json.dumps(batch))

    def send(self, *new):
        """Send new events after the unacknowledged ones, and return the acknowledgement."""
        self.events += new
        self.post(self.acknowledged, self.events[self.acknowledged :])
        ack = self.receive("ack")
        self.acknowledged = max(self.acknowledged, ack["received"])
        return ack


class StreamReader(contextlib.ExitStack):
    def __init__(self, app, run, seen=()):
        """It resumes after the events in `seen`."""
        super().__init__()
        self.seen = list(seen)
        headers = {"Last-Event-ID": str(self.seen[-1]["seq"] if seen else 0)}
        response = self.enter_context(
            app.http.stream("GET", f"/v1/runs/{run}/events", headers=headers)
        )
        lines = response.iter_lines()
        self._events = (json.loads(line[6:]) for line in lines if line.startswith("data: "))

    def read_until(self, text):
        """Read until the deltas are as long as `text`, which they must then equal."""
        while len(self.seen) < 2 or len(text_of(self.seen)) < len(text):
            self.seen.append(next(self._events))
        assert text_of(self.seen) == text

    def read_to_end(self):
        for event in self._events:
            self.seen.append(event)
        return self.seen
