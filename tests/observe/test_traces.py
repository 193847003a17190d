"""Spans, with OpenTelemetry's real SDK."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.util._once import Once

from followd import App, RetryAfter, Skip
from followd.observe.traces import trace_calls
from followd.testing import deliver, make_event
from tests.support.database import record
from tests.support.wardrik_catalog import RUN_ID


@pytest.fixture
def exporter(monkeypatch):
    # A process can set its provider only once.
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", None)
    monkeypatch.setattr(trace, "_TRACER_PROVIDER_SET_ONCE", Once())
    return InMemorySpanExporter()


@pytest.fixture
def traced(exporter):
    """An app whose lifespan sets up the SDK, and keeps a span open."""

    @asynccontextmanager
    async def lifespan():
        provider = TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        with trace.get_tracer("app").start_as_current_span("lifespan"):
            yield

    return App(lifespan=lifespan)


def named(exporter, name):
    return [span for span in exporter.get_finished_spans() if span.name == name]


async def test_a_call_links_to_wardrik_and_holds_its_own_spans(
    wardrik, db, follow, traced, exporter
):
    sent = []

    @traced.handler("effects", types="*.run.started")
    async def keep(event, tx):
        sent.append(event)
        with trace.get_tracer("app").start_as_current_span(f"work {event.id}"):
            await record(event, tx)

    for agent in ("a", "b"):
        wardrik.append(agent, "wardrik.run.started", {"text": "private"}, run_id=RUN_ID)
    await follow(traced)
    await db.effects(2)
    spans = {s.attributes["messaging.message.id"]: s for s in named(exporter, "process effects")}
    assert len(spans) == 2
    for event in sent:
        span = spans[event.id]
        assert (span.kind, span.parent) == (trace.SpanKind.CONSUMER, None)
        assert dict(span.attributes) == {
            "messaging.system": "followd",
            "messaging.operation.name": "process",
            "messaging.operation.type": "process",
            "messaging.destination.name": "effects",
            "messaging.consumer.group.name": "effects",
            "messaging.destination.partition.id": event.log_id,
            "messaging.message.id": event.id,
            "messaging.followd.source": "wardrik",
            "messaging.followd.sequence": event.sequence,
            "messaging.followd.type": "wardrik.run.started",
            "messaging.followd.run_id": RUN_ID,
        }
        (link,) = span.links
        assert (
            f"{link.context.trace_id:032x}-{link.context.span_id:016x}" in event.raw["traceparent"]
        )
        assert named(exporter, f"work {event.id}")[0].parent == span.context
    assert traced.handlers["effects"].function is keep


async def test_a_batch_links_each_event_that_has_a_valid_parent(dsn, traced, exporter):
    @traced.batch_handler("batch")
    async def keep_all(events, tx):
        pass

    events = [make_event("wardrik.x", run_id=run_id) for run_id in (RUN_ID, "junk", None, RUN_ID)]
    await deliver(traced, events, dsn)
    (span,) = named(exporter, "process batch")
    assert span.attributes["messaging.batch.message_count"] == 4
    assert [link.attributes["messaging.followd.sequence"] for link in span.links] == [1, 4]


async def test_a_failure_shows_as_its_class_alone(dsn, traced, exporter):
    @traced.listener("chat")
    async def tell(event):
        await asyncio.sleep(0)
        error = Skip("private") if event.sequence == 1 else RetryAfter(3600)
        error.args = ("private",)
        raise error

    with pytest.raises(RetryAfter):
        await deliver(traced, [make_event(data="private") for _ in range(2)], dsn)
    skipped, failed = named(exporter, "process chat")
    assert skipped.status.is_ok
    assert skipped.attributes["messaging.followd.skipped"]
    assert not failed.status.is_ok
    assert failed.attributes["error.type"] == "followd.errors.RetryAfter"
    assert "private" not in skipped.to_json() + failed.to_json()


def test_without_an_sdk_the_function_is_called_as_it_is(app, exporter):
    trace_calls(app.handlers.values())
    assert app.handlers["effects"].function is record


@pytest.mark.long
def test_without_an_sdk_the_api_is_not_imported():
    program = """
import sys, followd.cli, followd.runtime.service, followd.observe.traces as traces
traces.trace_calls([])
sys.exit("opentelemetry" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
