"""A hub and its workers, each a process of its own with a home of its own."""

import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import httpx2

import soba
from support.command import write_json
from support.server import ModelServer
from support.servers import query


def until(condition):
    """The test's own timeout bounds the wait."""
    while not (value := condition()):
        time.sleep(0.03)
    return value


class Party:
    def __init__(self, home):
        self.home = Path(home)
        self.home.mkdir(exist_ok=True)
        self.process = None
        self.variables = {}

    @property
    def env(self):
        return os.environ | {"HOME": str(self.home)} | self.variables

    def configure(self, **settings):
        write_json(self.home / ".soba/config.json", settings)

    def command(self, *words, check=True):
        given = list(map(str, words))
        done = subprocess.run(given, env=self.env, input="", capture_output=True, text=True)
        assert "Traceback" not in done.stderr and not (check and done.returncode), done.stderr
        return done

    def launch(self, *words, **options):
        with (self.home / "log").open("a") as log:
            self.process = subprocess.Popen(
                words, env=self.env, stdin=subprocess.DEVNULL, stderr=log, **options
            )

    def kill(self):
        self.process.kill()
        self.process.communicate()

    @contextlib.contextmanager
    def asleep(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self.process and self.process.poll() is None:
            self.process.terminate()
            self.process.communicate()
        if self.process:
            log = (self.home / "log").read_text()
            assert "Traceback" not in log and "fault" not in log, log


class Hub(Party):
    port = 0

    def __init__(self, home, database=None, nats=None):
        super().__init__(home)
        self.database, self.nats = database, nats

    @property
    def env(self):
        shared = {"SOBA_HUB_DATABASE": self.database, "SOBA_HUB_NATS": self.nats}
        return super().env | {name: value for name, value in shared.items() if value}

    def stored(self):
        """Every byte that the database holds."""
        if not self.database:
            return b"".join(path.read_bytes() for path in (self.home / ".soba").glob("hub.db*"))
        names = query(self.database, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        return repr([query(self.database, f"SELECT * FROM {name}") for (name,) in names]).encode()

    def start(self, *flags):
        return self.begin(*flags).ready()

    def begin(self, *flags):
        self.launch(
            "soba",
            "hub",
            "serve",
            "--port",
            str(self.port),
            *("--drain-seconds", "0", *flags),
            stdout=subprocess.PIPE,
            text=True,
        )
        return self

    def ready(self):
        self.said = ""
        while "The hub is at" not in self.said:
            line = self.process.stdout.readline()
            assert line, (self.home / "log").read_text()
            self.said += line
        self.url = self.said.split()[-1]
        self.port = int(self.url.rpartition(":")[2])
        return self

    def manage(self, *words):
        return json.loads(self.command("soba", "hub", *words, "--json").stdout)

    def app(self, name="Shop", *flags):
        return App(self, **self.manage("app", "create", name, *flags))


class App:
    def __init__(self, hub, id, key, key_id=None):
        self.hub, self.id, self.key, self.key_id = hub, id, key, key_id
        headers = {"Authorization": f"Bearer {key}"}
        self.http = httpx2.Client(
            base_url=hub.url, headers=headers, trust_env=False, verify=False, timeout=60
        )

    def link(self, user="ann"):
        return self.http.post(f"/v1/users/{user}/link").json()

    def machines(self, user="ann"):
        return self.http.get(f"/v1/users/{user}/machines").json()["data"]

    def run(self, prompt="Do the task", user="ann", **keywords):
        return soba.run(prompt, hub=self.hub.url, key=self.key, user=user, **keywords)

    def start(self, prompt="Do the task", user="ann", **fields):
        return self.http.post("/v1/runs", json={"prompt": prompt, "user": user, **fields})

    def state(self, run):
        return self.http.get(f"/v1/runs/{run}").json()

    def ended(self, run):
        until(lambda: self.state(run)["result"])
        return self.state(run)

    def events(self, run, after=0):
        text = self.http.get(f"/v1/runs/{run}/events", headers={"Last-Event-ID": str(after)}).text
        return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: ")]


class Machine(Party):
    """It has one local provider, `lab`, which is `server`."""

    flags = ()

    def __init__(self, home, **settings):
        super().__init__(home)
        self.server = ModelServer().__enter__()
        self.server.routes["/v1/models"]["data"].append({"id": "other", "context_length": 99_000})
        paid = self.server.provider("paid", pricing={"input": 1, "output": 1}) | {
            "costClass": "own-key"
        }
        self.configure(registry={"customProviders": [self.server.provider(), paid]}, **settings)

    def __exit__(self, *exception):
        try:
            super().__exit__(*exception)
        finally:
            self.server.__exit__()

    def pair(self, app, *flags, user="ann", url=None):
        self.command("soba-worker", "pair", url or app.hub.url, app.link(user)["code"], *flags)
        grants = json.loads((self.home / ".soba/worker/grants.json").read_text())["grants"]
        self.id, self.folder = grants[-1]["id"], Path(grants[-1]["folder"])
        if not self.process:
            self.start()
        until(lambda: any(one["id"] == self.id and one["online"] for one in app.machines(user)))
        return self

    def start(self):
        self.launch("soba-worker", *self.flags)
