"""What turns tracing on, and that it never stands in an operator's way."""

import json
import os
import socket
import subprocess
import sys
import threading

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import reconcilekit as rk
from reconcilekit.runtime.tracing.switch import is_tracing
from tests.support.gadgets import Noting, gadget
from tests.support.waiting import eventually
from tests.test_docs import ROOT

OPERATOR = """
import asyncio, sys
import reconcilekit as rk
from tests.support.gadgets import Noting

async def act(obj, ctx):
    obj.status.note = "done"
    manager.stop()

manager = rk.Manager(kubeconfig=sys.argv[1], namespaces=[sys.argv[2]])
manager.add(Noting(act))
try:
    manager.run()
finally:
    print(*sys.modules)
"""


@pytest.fixture
async def run_process(control_plane, rk_client, namespace):
    """Runs an operator that stops after one pass."""
    await rk_client.create(gadget(namespace))

    def run(prelude="", **variables):
        done = subprocess.run(
            [sys.executable, "-c", prelude + OPERATOR, control_plane.kubeconfig, namespace],
            cwd=ROOT,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=100,
        )
        assert done.returncode == 0, done.stderr
        return done

    return run


def test_an_operator_without_tracing_imports_none_of_it(run_process):
    modules = run_process(OTEL_SERVICE_NAME="mine", OTEL_EXPORTER_OTLP_ENDPOINT="").stdout.split()
    assert [one for one in modules if "opentelemetry" in one or ".tracing." in one] == [
        "reconcilekit.runtime.tracing.switch"
    ]


def test_without_the_extra_it_says_how_to_get_it_and_runs(run_process):
    hidden = "import sys; sys.modules['opentelemetry'] = None"
    done = run_process(hidden, OTEL_TRACES_EXPORTER="console")
    warning = json.loads(done.stderr.splitlines()[0])
    assert warning["event"] == "tracing is off"
    assert 'pip install ".[tracing]"' in warning["error"]


def test_a_variable_that_fails_the_import_of_the_sdk_stops_no_operator(run_process):
    done = run_process(OTEL_TRACES_EXPORTER="console", OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT="many")
    warning = json.loads(done.stderr.splitlines()[0])
    assert warning["event"] == "tracing is off"
    assert "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT" in warning["error"]


def test_the_process_exits_while_its_collector_hangs(run_process, collector):
    """Its first span is being exported by then, and the exporter would wait for ten minutes."""
    collector.released.clear()
    run_process(OTEL_EXPORTER_OTLP_TIMEOUT="600", OTEL_BSP_MAX_EXPORT_BATCH_SIZE="1")
    assert collector.bodies
    assert not collector.spans


@pytest.mark.parametrize("is_listening", [True, False])
async def test_passes_go_on_while_no_span_can_be_sent(
    collector, rk_run, rk_client, namespace, monkeypatch, caplog, is_listening
):
    collector.released.clear()
    monkeypatch.setattr("reconcilekit.runtime.tracing.provider._FLUSH_SECONDS", 0)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600" if is_listening else "0.01")
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "2")
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "2")
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        if not is_listening:
            url = f"http://127.0.0.1:{refusing.getsockname()[1]}"
            monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
        async with rk_run(reconciler := Noting()):
            for number in range(5):
                await rk_client.create(gadget(namespace, f"g{number}"))
            await eventually(lambda: len(reconciler.passes) == 5)
            await eventually(lambda: collector.bodies or "export" in caplog.text)
        assert not collector.spans
        collector.released.set()
        trace.get_tracer_provider().shutdown()


async def test_a_programs_own_provider_gets_the_spans(collector, rk_run, rk_client, namespace):
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    await rk_client.create(gadget(namespace))
    threads, manager = set(threading.enumerate()), rk.Manager()
    manager.add(reconciler := Noting(name="gadgets"))
    with provider.get_tracer("mine").start_as_current_span("main"):
        for count in (1, 2):
            async with rk_run(manager):
                await eventually(lambda: len(reconciler.passes) == count)  # noqa: B023

    *spans, main = exporter.get_finished_spans()
    assert [one.name for one in spans] == ["wait", "pass", "reconcile gadgets"] * 2
    assert main.context.trace_id not in {one.context.trace_id for one in spans}
    assert not [one for one in set(threading.enumerate()) - threads if "Otel" in one.name]


async def test_the_variables_name_the_service_and_choose_the_sampler(
    collector, rk_run, rk_client, namespace, monkeypatch
):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "mine")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_always_off")
    await rk_client.create(gadget(namespace))
    async with rk_run(reconciler := Noting()) as operator:
        await operator.settle()
    assert (len(reconciler.passes), collector.spans) == (1, [])
    assert trace.get_tracer_provider().resource.attributes["service.name"] == "mine"


@pytest.mark.parametrize(
    ("name", "value", "warning"),
    [
        ("SDK_DISABLED", "TRUE", ""),
        ("TRACES_EXPORTER", "none", ""),
        ("TRACES_EXPORTER", "pigeon", "Use otlp, console or none"),
        ("EXPORTER_OTLP_PROTOCOL", "http/json", "http/protobuf or grpc"),
        ("BSP_MAX_QUEUE_SIZE", "-1", "max_queue_size"),
    ],
)
async def test_a_variable_can_turn_it_off(
    collector, rk_run, monkeypatch, capsys, name, value, warning
):
    monkeypatch.setenv(f"OTEL_{name}", value)
    async with rk_run(Noting()):
        assert not is_tracing()
    lines = [line for line in capsys.readouterr().err.splitlines() if "tracing is off" in line]
    assert [warning in line for line in lines] == ([True] if warning else [])
