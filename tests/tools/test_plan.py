import pytest

from support.script import call


def plans(soba, *lists):
    events = []
    results = soba.use(*(call("plan", steps=steps) for steps in lists), on_event=events.append)
    shown = [[(s.text, s.status) for s in event.steps] for event in events if event.type == "plan"]
    return results, shown


def test_each_call_replaces_the_visible_list(soba):
    later = [{"text": "Read", "status": "done"}, {"text": "Fix", "status": "active"}]
    results, shown = plans(soba, ["Read", "Fix"], later, [])
    assert shown == [
        [("Read", "pending"), ("Fix", "pending")],
        [("Read", "done"), ("Fix", "active")],
        [],
    ]
    assert results[1] == "Plan updated: 1 of 2 done."


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([{"text": "Read", "status": "finished"}], "pending, active, done"),
        ([{"text": " "}], "needs a `text`"),
        ("Read", 'Send {"steps"'),
    ],
)
def test_a_bad_list_is_explained_and_not_shown(soba, steps, message):
    results, shown = plans(soba, steps)
    assert message in results[0] and shown == []
