"""The server's side of OpenAI's embeddings route, and of Ollama's."""

import zlib

from support.script import Fail

DIMENSIONS = 8
MAX_DIMENSIONS = 4096
WINDOW = 8192


def vector(one, dimensions=DIMENSIONS):
    """The embedding of a text or of token ids. Its numbers are exact as 32-bit floats."""
    seed = zlib.crc32(repr(one).encode()) | 1
    return [seed * (place + 1) % 65_521 / 32_768 - 1 for place in range(dimensions)]


def tokens(one):
    """A text has a token for each word."""
    return len(one.split() if isinstance(one, str) else one)


def serve(server):
    """Have a `ModelServer` make embeddings, on the route of its wire."""
    if server.wire.ADAPTER == "ollama":
        server.routes["/api/embed"] = ollama_answer
    else:
        server.routes["/v1/embeddings"] = openai_answer


def requests(server):
    """The body of each request for embeddings that a server has received."""
    return [one.body for one in server.received if one.path.endswith(("/embed", "/embeddings"))]


def _vectors(body):
    """As real servers do, this ignores `dimensions` that the model does not have."""
    wanted = body.get("dimensions", DIMENSIONS)
    size = wanted if wanted <= MAX_DIMENSIONS else DIMENSIONS
    return [vector(one, size) for one in body["input"]]


def openai_answer(body):
    counts = list(map(tokens, body["input"]))
    if unknown := body.keys() - {"model", "input", "dimensions"}:
        return Fail(400, {"error": {"message": f"Unknown parameter: {unknown}"}})
    if max(counts) > WINDOW:
        message = f"Invalid 'input': maximum input length is {WINDOW} tokens."
        return Fail(400, {"error": {"message": message}})
    data = [
        {"object": "embedding", "index": index, "embedding": one}
        for index, one in enumerate(_vectors(body))
    ]
    usage = {"prompt_tokens": sum(counts), "total_tokens": sum(counts)}
    # Only `index` promises an order.
    return {"object": "list", "data": data[::-1], "model": body["model"], "usage": usage}


def ollama_answer(body):
    if not all(isinstance(one, str) for one in body["input"]):
        return Fail(400, {"error": "invalid input type"})
    counts = list(map(tokens, body["input"]))
    if max(counts) > WINDOW and body.get("truncate") is False:
        return Fail(400, {"error": "the input length exceeds the context length"})
    return {"model": body["model"], "embeddings": _vectors(body), "prompt_eval_count": sum(counts)}
