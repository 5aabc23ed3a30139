"""No log call raises, whatever it is given and however structlog is configured."""

import contextlib
import io
import json
import sys

import pytest
import structlog

from reconcilekit.telemetry.logs import get_logger


class MuteError(Exception):
    def __str__(self):
        raise RuntimeError("no text")

    __repr__ = __str__


class NotelessError(Exception):
    @property
    def __notes__(self):
        raise RuntimeError("no notes")


class AsciiTerminal(io.TextIOWrapper):
    def isatty(self):
        return True


def circular():
    value = []
    value.append(value)
    return value


def deep():
    value = []
    for _ in range(20_000):
        value = [value]
    return value


ODD = {
    "mute": MuteError,
    "mute inside": lambda: {"a": [MuteError()]},
    "surrogate": lambda: "\ud800é",
    "keys": lambda: {(1, 2): 3},
    "circular": circular,
    "deep": deep,
    "huge": lambda: 10**5000,
}


@pytest.mark.parametrize("make", ODD.values(), ids=ODD)
@pytest.mark.parametrize("stream_class", [io.TextIOWrapper, AsciiTerminal])
def test_an_odd_value_costs_nothing_else_of_its_line(make, stream_class):
    stream = stream_class(io.BytesIO(), encoding="ascii", write_through=True)
    with contextlib.redirect_stderr(stream):
        get_logger(bound=make()).info("hello", odd=make(), plain="kept")
    [line] = stream.buffer.getvalue().decode().splitlines()
    assert "hello" in line
    assert "kept" in line
    if not stream.isatty():
        assert json.loads(line)["plain"] == "kept"


@pytest.mark.parametrize("cls", [MuteError, NotelessError])
def test_an_exception_that_cannot_be_formatted_still_shows_where_it_was_raised(cls, capsys):
    try:
        raise cls
    except cls:
        get_logger().exception("failed")
    shown = json.loads(capsys.readouterr().err)["exception"]
    assert cls.__name__ in shown
    assert __file__ in shown


def fail(*_):
    raise OSError("hunter2")


class FailingWriter:
    info = error = fail


@pytest.mark.parametrize(
    "config",
    [{"processors": [fail]}, {"logger_factory": FailingWriter}],
    ids=["processor", "writer"],
)
async def test_a_failure_of_the_programs_configuration_is_told_without_the_line(config, capsys):
    structlog.configure(**config)
    log = get_logger().bind(password="hunter2")
    log.info("hunter2")
    log.exception("hunter2")
    await log.ainfo("hunter2")
    said = capsys.readouterr().err
    assert "hunter2" not in said
    lines = list(map(json.loads, said.splitlines()))
    assert [(one["event"], one["error"]) for one in lines] == [("a log call failed", "OSError")] * 3
    assert lines[0]["at"].startswith(__file__)


def test_arguments_that_do_not_fit_the_format_do_not_raise(capsys):
    get_logger().info("%d", "text")
    assert json.loads(capsys.readouterr().err)["error"] == "TypeError"


def test_the_programs_processors_see_the_true_call_site(capsys):
    adder = structlog.processors.CallsiteParameterAdder()
    structlog.configure(processors=[adder, structlog.processors.JSONRenderer()])
    get_logger().info("hello")
    assert json.loads(capsys.readouterr().out)["pathname"] == __file__


def test_lines_that_a_stream_refused_are_counted_once_it_works(monkeypatch):
    closed, working = io.StringIO(), io.StringIO()
    closed.close()
    for stream in (closed, None, closed, working):
        monkeypatch.setattr(sys, "stderr", stream)
        get_logger().info("hello")
    hello, notice = map(json.loads, working.getvalue().splitlines())
    assert (hello["event"], notice["lines"]) == ("hello", 3)


def test_a_captured_descriptor_has_each_line_at_once(capfd):
    get_logger().info("hello")
    assert json.loads(capfd.readouterr().err)["event"] == "hello"
