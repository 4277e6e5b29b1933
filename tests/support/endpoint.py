"""A hub's endpoint in front of a scripted model on each wire, hosted and on a user's machine."""

import contextlib
import dataclasses

from support import chat, messages, ollama_chat, responses
from support.hub import App, Hub, Party, until
from support.server import ModelServer

WIRES = {"chat": chat, "responses": responses, "messages": messages, "ollama": ollama_chat}
PRICE = {"input": 1, "output": 1}


@dataclasses.dataclass
class Endpoint:
    """The machine's runtimes are `own-WIRE`, and the hub's are `hosted-WIRE`."""

    hub: Hub
    app: App
    machine: Party
    servers: dict
    """By the name of the wire. The machine and the hub share each one."""

    def post(self, path, body, accept="local, hosted", **headers):
        return self.app.http.post(path, json=body, headers={"Soba-Accept": accept, **headers})

    def spent(self):
        return self.hub.manage("app", "list")[0]["spent"]


@contextlib.contextmanager
def running_endpoint(folder, budget=100, **model):
    """The machine is the default user's. `model` adds to the definition of every model."""
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(ModelServer(wire)) for name, wire in WIRES.items()}
        hub = stack.enter_context(Hub(folder / "hub"))
        machine = stack.enter_context(Party(folder / "machine"))
        hosted = [
            server.provider(f"hosted-{name}", pricing=PRICE, **model)
            for name, server in servers.items()
        ]
        hub.configure(registry={"customProviders": hosted})
        own = [server.provider(f"own-{name}", **model) for name, server in servers.items()]
        machine.configure(registry={"customProviders": own})
        app = hub.start().app("Shop", "--monthly-budget", budget)
        machine.command("soba-worker", "pair", hub.url, app.link("default")["code"])
        machine.launch("soba-worker")
        until(lambda: any(one["online"] and one["offers"] for one in app.machines("default")))
        yield Endpoint(hub, app, machine, servers)
