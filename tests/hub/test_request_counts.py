"""A request counts if the model answered it or may bill it, wherever and however it was made."""

import pytest
import sqlalchemy as sa

from soba.hub.tables import spending
from support.hub import until
from support.hub_health import NO_WAIT, complete, database_of
from support.script import Fail, Raw, Turn

pytestmark = pytest.mark.slow

_CHOICE = {"index": 0, "finish_reason": "stop"}


def without_usage(body):
    if body.get("stream"):
        return Raw([{"choices": [_CHOICE | {"delta": {"content": "Hi"}}]}, "data: [DONE]\n\n"])
    return Fail(200, {"choices": [_CHOICE | {"message": {"role": "assistant", "content": "Hi"}}]})


def counted(app):
    """The requests by cost class, once the daily and the monthly totals agree."""

    def look():
        rows = app.http.get("/v1/usage").json()["data"]
        daily = {row["cost_class"]: row["requests"] for row in rows}
        with database_of(app.hub) as db:
            monthly = dict(db.execute(sa.select(*spending.c["cost_class", "requests"])).all())
        return daily == monthly and [daily]

    return until(look)[0]


def test_only_answered_requests_count(hub, server, machine):
    app = hub.app("Shop", "--monthly-budget", 5)
    machine.pair(app, "--runtime", "lab", "--runtime", "paid", "--monthly-budget", 5)
    models = {"hosted": server, "local": machine.server, "own-key": machine.server}
    seen = {}
    for cost_class, model in models.items():

        def added(step, by, cost_class=cost_class, model=model):
            """The requests that `by` adds. An answered run follows, so that it has been stored."""
            before = counted(app).get(cost_class, 0)
            model.otherwise = step
            by()
            model.otherwise = "Done."
            assert app.run(accept=[cost_class]).text == "Done."
            return counted(app)[cost_class] - before - 1

        def run(cost_class=cost_class):
            app.run(accept=[cost_class])

        def all_three(cost_class=cost_class):
            complete(app, cost_class)
            complete(app, cost_class, stream=True)
            run()

        seen[cost_class] = {
            "429": added(Fail(429, "Slow down", NO_WAIT), all_three),
            "500": added(Fail(500, "Broken", NO_WAIT), all_three),
            "no usage": added(without_usage, all_three),
            "cut": added(
                Turn("Partly", ending="cut"),
                lambda cost_class=cost_class: complete(app, cost_class, stream=True),
            ),
        }
        model.play(Fail(500, "Broken", NO_WAIT), Fail(429, "Slow down", NO_WAIT))
        seen[cost_class]["retried"] = added("Done.", run)
    expected = {"429": 0, "500": 0, "no usage": 3, "cut": 1, "retried": 1}
    assert seen == dict.fromkeys(models, expected)


def test_a_fall_back_counts_only_where_it_was_answered(hub, server, machine):
    app = hub.app("Shop", "--monthly-budget", 5)
    machine.pair(app)
    server.otherwise = Fail(401, "Who are you?")
    machine.server.otherwise = Turn("Done.", input_tokens=900, output_tokens=100)
    assert complete(app, "hosted local").status_code == 200
    assert app.run(accept=["hosted", "local"]).text == "Done."
    assert len(server.requests) == 2
    until(lambda: counted(app).get("local") == 2)
    assert counted(app) == {"local": 2}
    tokens = 'soba_tokens_total{cost_class="local",direction="output"} 200.0'
    until(lambda: tokens in app.http.get("/metrics").text)
