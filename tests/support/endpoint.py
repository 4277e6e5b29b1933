"""A hub's endpoint in front of a scripted model on each wire, hosted and on a user's machine."""

import contextlib
import dataclasses

from support import chat, embeddings, messages, ollama_chat, responses
from support.hub import App, Hub, Party, until
from support.server import ModelServer

WIRES = {"chat": chat, "responses": responses, "messages": messages, "ollama": ollama_chat}
EMBEDDING_WIRES = ("chat", "ollama")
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


def _embedder(wire, **fields):
    return {"embeddingModels": [{"id": "embedder", **fields}]} if wire in EMBEDDING_WIRES else {}


@contextlib.contextmanager
def running_endpoint(folder, budget=100, **model):
    """The machine is the default user's. `model` adds to the definition of every model.

    The `*-chat` and `*-ollama` runtimes also have the embedding model `embedder`.
    """
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(ModelServer(wire)) for name, wire in WIRES.items()}
        hub = stack.enter_context(Hub(folder / "hub"))
        machine = stack.enter_context(Party(folder / "machine"))
        for name in EMBEDDING_WIRES:
            embeddings.serve(servers[name])
        hosted = [
            server.provider(f"hosted-{name}", pricing=PRICE, **model)
            | _embedder(name, pricing={"input": PRICE["input"]})
            for name, server in servers.items()
        ]
        hub.configure(registry={"customProviders": hosted})
        own = [
            server.provider(f"own-{name}", **model) | _embedder(name)
            for name, server in servers.items()
        ]
        machine.configure(registry={"customProviders": own})
        app = hub.start().app("Shop", "--monthly-budget", budget)
        machine.command("soba-worker", "pair", hub.url, app.link("default")["code"])
        machine.launch("soba-worker")
        until(lambda: any(one["online"] and one["offers"] for one in app.machines("default")))
        yield Endpoint(hub, app, machine, servers)
