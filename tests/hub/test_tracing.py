"""Spans, as a real OTLP collector receives them, and the metrics of usage."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from support.hub import Hub, Party, until
from support.script import Fail, Turn, call
from support.subagents import task

pytestmark = pytest.mark.slow

APP = '''
import sys
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
import soba

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)

def lookup(order: str):
    """Find an order."""
    return "PRIVATE result"

with trace.get_tracer("shop").start_as_current_span("checkout"):
    soba.run("PRIVATE prompt", tools=[lookup], **eval(sys.argv[1]))
'''


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Export)
        self.spans, self.raw = [], b""
        self.variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "OTEL_BSP_SCHEDULE_DELAY": "50",
            "NO_PROXY": "127.0.0.1",
        }

    def run_app(self, home, variables=(), **keywords):
        self.spans.clear()
        env = Party(home).env | self.variables | {"OTEL_SERVICE_NAME": "shop", **dict(variables)}
        subprocess.run([sys.executable, "-c", APP, repr(keywords)], env=env, cwd=home, check=True)

    def paths(self):
        """Each span with its ancestors, as `service: name`, joined by ` > `."""
        by_id = {span.span_id: (service, span) for service, span in list(self.spans)}

        def path(span_id):
            service, span = by_id[span_id]
            above = f"{path(span.parent_span_id)} > " if span.parent_span_id in by_id else ""
            return f"{above}{service}: {span.name}"

        return sorted(map(path, by_id))

    def attributes(self, name):
        return [
            {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in span.attributes}
            for _, span in self.spans
            if span.name == name
        ]


class _Export(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.raw += (body := self.rfile.read(int(self.headers["Content-Length"])))
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            labels = {one.key: one.value.string_value for one in group.resource.attributes}
            for scope in group.scope_spans:
                self.server.spans += [(labels["service.name"], span) for span in scope.spans]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def collector():
    with Collector() as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


def script():
    return call("lookup", order="PRIVATE argument"), Turn("PRIVATE answer", input_tokens=70)


def steps(parent, service):
    run = f"{parent} > {service}: invoke_agent soba"
    names = "chat scripted", "chat scripted", "execute_tool lookup"
    return [run, *(f"{run} > {service}: {name}" for name in names)]


def test_a_local_run_has_content_only_on_request(collector, home, server):
    Party(home).configure(registry={"customProviders": [server.provider()]}, provider="lab")
    server.play(*script(), *script(), Fail(400, {"error": {"message": "PRIVATE error"}}))
    collector.run_app(home, model="scripted")
    assert collector.paths() == ["shop: checkout", *steps("shop: checkout", "shop")]
    assert b"PRIVATE" not in collector.raw
    request = collector.attributes("chat scripted")[-1]
    assert (request["gen_ai.provider.name"], request["gen_ai.usage.input_tokens"]) == ("lab", 70)

    wanted = {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true"}
    collector.run_app(home, wanted, model="scripted")
    for word in b"prompt", b"argument", b"result", b"answer":
        assert b"PRIVATE " + word in collector.raw

    collector.run_app(home, model="scripted")
    assert collector.attributes("invoke_agent soba")[0]["error.type"] == "rejected"
    assert b"PRIVATE error" not in collector.raw


def test_one_trace_crosses_the_hub_and_the_worker(collector, tmp_path, home, server, machine):
    with Hub(tmp_path / "hub") as hub:
        house = server.provider("house", pricing={"input": 1, "output": 1})
        hub.configure(registry={"customProviders": [house]})
        hub.variables = machine.variables = collector.variables
        app = hub.start().app("Shop", "--monthly-budget", 1)
        machine.pair(app).server.play(*script(), Fail(400, "No."), "Hello.")
        server.play(*script())
        posted = "shop: checkout > shop: invoke_agent soba > soba-hub: POST /v1/runs"
        for accept, service in (("local", "soba-worker"), ("hosted", "soba-hub")):
            collector.run_app(home, hub=hub.url, key=app.key, user="ann", accept=[accept])
            expected = steps(posted, service)
            until(lambda: [p for p in collector.paths() if f"{posted} >" in p] == expected)  # noqa: B023
        assert b"PRIVATE" not in collector.raw

        assert app.run().status == "failed"
        assert app.http.post(
            "/v1/runs", json={"prompt": "Hi", "user": "ann"}, headers={"traceparent": "bad"}
        ).is_success
        metrics = dict(
            line.rpartition(" ")[::2] for line in app.http.get("/metrics").text.splitlines()
        )
    assert metrics['soba_run_endings_total{code="rejected",cost_class="local"}'] == "1.0"
    assert metrics['soba_tokens_total{cost_class="hosted",direction="output"}'] == "20.0"
    assert float(metrics['soba_cost_dollars_total{cost_class="hosted"}']) > 90e-6


STARTER = """
import soba
from opentelemetry import trace
from soba.system import tracing

tracing.start_exporting("shop")
hub = soba.Hub()
with trace.get_tracer("shop").start_as_current_span("checkout"):
    hub.attach(hub.start("Hi", user="ann").id)
"""


def test_a_started_run_joins_the_trace_and_attaching_adds_nothing(collector, tmp_path, machine):
    with Hub(tmp_path / "hub") as hub:
        hub.variables = collector.variables | {"OTEL_RESOURCE_ATTRIBUTES": "service.name=eu"}
        machine.variables = collector.variables
        app = hub.start().app()
        machine.pair(app).server.play("Hello.")
        env = os.environ | collector.variables | {"SOBA_HUB_URL": hub.url, "SOBA_HUB_KEY": app.key}
        subprocess.run([sys.executable, "-c", STARTER], env=env, check=True)
        run = "shop: checkout > eu: POST /v1/runs > soba-worker: invoke_agent soba"
        until(lambda: run in collector.paths())
    assert len(collector.attributes("invoke_agent soba")) == 1


@pytest.mark.parametrize(
    ("variables", "logged"),
    [
        ({"OTEL_TRACES_EXPORTER": "none"}, []),
        ({"OTEL_BSP_SCHEDULE_DELAY": "-1"}, ["No spans are exported"]),
        ({"OTEL_EXPORTER_OTLP_TIMEOUT": "2"}, ["Failed to export"]),
    ],
)
def test_a_collector_that_is_off_misconfigured_or_down_costs_a_line_at_most(variables, logged):
    with Collector() as closed:
        env = os.environ | closed.variables | variables
    program = "from soba.system import tracing as t; t.start_exporting('a')"
    program += "; t.tracer().start_span('b').end()"
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    lines = done.stderr.splitlines()
    assert done.returncode == 0 and len(lines) == len(logged), done.stderr
    assert all(map(str.startswith, lines, logged))


def test_a_subagents_requests_are_below_its_call_and_counted_once(collector, home, server):
    Party(home).configure(registry={"customProviders": [server.provider()]}, provider="lab")
    server.play(task("PRIVATE task"), *script(), "Done.")
    collector.run_app(home, model="scripted")
    run = "shop: checkout > shop: invoke_agent soba"
    child = f"{run} > shop: execute_tool task > shop: invoke_agent general"
    assert [path for path in collector.paths() if path.endswith(("scripted", "lookup"))] == [
        *[f"{run} > shop: chat scripted"] * 2,
        *[f"{child} > shop: chat scripted"] * 2,
        f"{child} > shop: execute_tool lookup",
    ]
    assert b"PRIVATE" not in collector.raw
