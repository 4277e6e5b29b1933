"""A scripted model on each wire, and the gateway in front of it in this process."""

import asyncio
import contextlib
import json

from soba.config.loader import load
from soba.core.messages import UserMessage
from soba.core.protocols import ToolSpec
from soba.gateway.api_format import load_format
from soba.gateway.completion import complete
from soba.gateway.completion_cost import CompletionUsage
from soba.gateway.model_call import ModelCall
from soba.gateway.request import GatewayRequest
from soba.gateway.translation import translate
from soba.runtimes.model_runtime_pool import ModelRuntimePool

HELLO = UserMessage("Hi")
TOOLS = [ToolSpec(name, "", {"type": "object", "properties": {}}) for name in ("add", "find")]


class TranslatedModel:
    """Sends requests through one runtime, as a hub does. `used` is the latest one's usage."""

    def __init__(self, runner, runtime):
        self._runner, self.runtime = runner, runtime

    def parts(self, messages=(HELLO,), **fields):
        async def collect():
            self.used = CompletionUsage(input_tokens=100)
            call = ModelCall(self.runtime, await self.runtime.client(print), self.used)
            request = GatewayRequest(messages=list(messages), **fields)
            return [part async for part in translate(call, request)]

        return self._runner.run(collect())

    def ask(self, messages=(HELLO,), **fields):
        return self.parts(messages, **fields)[-1]

    def documents(self, format_name, **body):
        """Each document of the answer to an app's own request. An error is the last."""

        async def collect():
            self.used, request = CompletionUsage(), load_format(format_name).check_request(body)
            chunks = complete("id", self.runtime, request, self.used)
            return [json.loads(bytes(data)) async for chunk in chunks for data in chunk.data]

        return self._runner.run(collect())


@contextlib.contextmanager
def translated_model(server, provider=None, **model):
    """`provider` names one of Soba's own. Otherwise `model` adds to the scripted definition."""
    own = {} if provider else {"registry": {"customProviders": [server.provider(**model)]}}
    stack, pool = contextlib.AsyncExitStack(), ModelRuntimePool()
    with asyncio.Runner() as runner:
        borrowed = pool.borrow(load(overrides=own), provider or "lab", None)
        try:
            yield TranslatedModel(runner, runner.run(stack.enter_async_context(borrowed)))
        finally:
            runner.run(stack.aclose())
            runner.run(pool.aclose())
