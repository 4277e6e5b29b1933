"""Compaction points the model to `recall` exactly when it has that tool."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from soba.core.messages import UserMessage
from soba.engine import in_memory_log
from support.command import of_type
from support.long_session import emit, is_summary
from support.script import Turn, call


def recall(topic: str):
    """Look in the shop's own memory."""
    return f"The shop remembers {topic}."


@pytest.mark.parametrize("method", ["stubs", "capsule"])
def test_an_apps_recall_is_never_taken_for_sobas(soba, server, method):
    talk, size = ("word " * 1500, 1) if method == "capsule" else ("", 6000)
    steps = [Turn(talk, [call("emit", size=size, seed=seed)]) for seed in range(8)]
    steps += [call("recall", topic="tea"), "Done."]
    server.otherwise = lambda body: "Notes." if is_summary(body) else steps.pop(0)
    events = soba.events(overrides={"contextWindow": 16_000}, tools=[emit, recall])
    assert method in [event.method for event in of_type(events, "compaction_finished")]
    assert server.tool_names().count("recall") == 1
    assert server.tool_results()[-1] == "The shop remembers tea."
    assert "recall" not in json.dumps(server.last["messages"][1:-2]).lower()


@given(st.lists(st.one_of(st.none(), st.integers(0, 120)), max_size=40))
def test_a_memory_log_keeps_the_latest_messages_under_numbers_that_never_change(steps):
    """Each step adds a message of that size, or with None compacts and reloads the log."""
    log, added, archived = in_memory_log.InMemoryConversationLog(), [], 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(in_memory_log, "MAX_ARCHIVE_BYTES", 400)
        for size in steps:
            if size is not None:
                added.append(UserMessage(f"{len(added)} {'x' * size}"))
                log.append(added[-1])
                continue
            log.checkpoint([UserMessage("capsule", "soba"), *log.messages[-1:]], None)
            log = msgspec.json.decode(
                msgspec.json.encode(log), type=in_memory_log.InMemoryConversationLog
            )
            archived = len(added)
    kept = list(log.archive())
    assert kept == list(enumerate(added[:archived], 1))[archived - len(kept) :]
    assert bool(kept) == bool(archived)
    assert sum(len(msgspec.json.encode(message)) for _, message in kept) <= 400
