"""The orders of Codex's notifications that only a race produces with the real program."""

import asyncio

import pytest

from soba.runtimes.agents.codex.steering import CodexSteering


class Bridge:
    def __init__(self, *messages):
        self.messages = list(messages)

    async def steering(self, **options):
        taken, self.messages = self.messages, []
        return taken


@pytest.mark.parametrize("is_answered", [False, True])
def test_a_message_that_no_request_follows_is_sent_again(is_answered):
    async def accept(text):
        return True

    async def turn():
        steering = CodexSteering(Bridge("Add the tax"), accept)
        await steering.send(turn_follows=False)
        steering.note_model_activity()
        steering.note_read({"content": [{"text": "Add the tax"}]})
        if is_answered:
            steering.note_model_activity()
        return await steering.take_unsent(), await steering.take_unsent()

    assert asyncio.run(turn()) == ([] if is_answered else ["Add the tax"], [])
