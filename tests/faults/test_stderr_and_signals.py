"""Real processes whose stderr is broken or unread, and that are signalled while a pass blocks."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest

from reconcilekit.telemetry.stderr import MOST_BYTES
from tests.support.gadgets import config_map

OPERATOR = """
import asyncio, contextlib, ctypes, logging, os, re, sys, threading, time, warnings
from kubernetes_asyncio.client import V1ConfigMap
import reconcilekit as rk

def chatter(log, count=200):
    for number in range(count):
        log.info("ours", number=number, text="x" * 1000)
        logging.getLogger("other").warning("theirs %s", "x" * 1000)
        warnings.warn(f"warned {number}")

def block_in_c():
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(mutex)

class Acting(rk.Reconciler[V1ConfigMap]):
    async def reconcile(self, obj, ctx):
        exec(os.environ["ACT"])

manager = rk.Manager(namespaces=[os.environ["NAMESPACE"]], selector="mine")
manager.add(Acting())
if __name__ == "__main__":
    exec(os.environ["MAIN"])
"""
RUN = "manager.run()"
SERVE = "asyncio.run(manager.serve())"
CHATTER_AND_STOP = """
thread = threading.Thread(target=chatter, args=[ctx.log])
thread.start()
chatter(ctx.log)
thread.join()
print("done", flush=True)
manager.stop()
"""


@pytest.fixture
async def start(control_plane, client, namespace, tmp_path):
    await client.create(config_map(namespace, labels={"mine": "1"}))
    path = tmp_path / "acting.py"
    path.write_text(OPERATOR)

    def start(act, *, main=RUN, command=(), redirect="", stderr=subprocess.PIPE):
        env = {name: text for name, text in os.environ.items() if "RECONCILEKIT_" not in name}
        env |= {"KUBECONFIG": str(control_plane.kubeconfig), "NAMESPACE": namespace}
        process = subprocess.Popen(
            ["sh", "-c", f'exec "$@" {redirect}', "sh", sys.executable, *command, path],
            env=env | {"ACT": act, "MAIN": main},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )
        processes.enter_context(process)
        processes.callback(process.kill)
        return process

    with contextlib.ExitStack() as processes:
        yield start


@pytest.mark.parametrize(
    "fault", ["unread", "unread in serve", "unread with basicConfig", "closed", "full", "missing"]
)
async def test_a_faulty_stderr_changes_neither_the_work_nor_the_exit(start, fault):
    mains = {"unread in serve": SERVE, "unread with basicConfig": f"logging.basicConfig(); {RUN}"}
    redirect = {"full": "2>/dev/full", "missing": "2>&-"}.get(fault, "")
    process = start(CHATTER_AND_STOP, main=mains.get(fault, RUN), redirect=redirect)
    if fault == "closed":
        process.stderr.close()
    assert process.wait(40) == 0
    assert process.stdout.read() == "done\n"


async def test_a_file_that_cannot_grow_keeps_the_exit_code_and_counts_what_it_lost(start, tmp_path):
    act = """
import resource
before = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, before[1]))
for _ in range(20):
    ctx.log.info("ours", text="x" * 1000)
resource.setrlimit(resource.RLIMIT_FSIZE, before)
ctx.log.info("again")
manager.stop()
"""
    with (tmp_path / "log").open("w") as log:
        assert start(act, stderr=log).wait(40) == 0
    lines = [json.loads(one) for one in (tmp_path / "log").read_text().split("\n") if "}" in one]
    events = [one["event"] for one in lines]
    assert "again" in events
    assert [events.count("ours") + one["lines"] for one in lines if "lines" in one] == [20]


async def test_a_reader_that_comes_back_is_told_how_many_lines_it_missed(start):
    act = """
for _ in range(1000):
    ctx.log.info("ours", text="x" * 10_000)
print("done", flush=True)
"""
    process = start(act)
    assert process.stdout.readline() == "done\n"
    kept = 0
    while "lines" not in (line := json.loads(process.stderr.readline())):
        kept += line["event"] == "ours"
    assert kept * 10_000 < MOST_BYTES * 1.1
    # The line that says "running" may be among them.
    assert kept + line["lines"] in (1000, 1001)


async def test_a_healthy_reader_gets_every_line_before_the_exit(start):
    process = start(CHATTER_AND_STOP)
    _, said = process.communicate(timeout=40)
    assert (said.count('"ours"'), said.count('"theirs '), process.returncode) == (400, 400, 0)


async def test_a_failed_start_has_its_message_and_its_code_even_if_unread(start):
    main = "os.write(2, bytes(65_536)); rk.Manager().run()"  # That fills the pipe.
    assert start("", main=main).wait(40) == 1
    _, said = start("", main="rk.Manager().run()").communicate(timeout=40)
    assert said.startswith("Error: This Manager has nothing to run.")


@pytest.mark.parametrize(
    ("block", "command", "is_read"),
    [
        ("time.sleep(60)", ("-m", "reconcilekit", "run"), True),
        ("block_in_c()", (), True),
        ("re.match('(a*)*b', 'a' * 40)", (), True),
        ("time.sleep(60)", (), False),
    ],
)
async def test_a_second_signal_exits_while_a_pass_blocks_the_loop(start, block, command, is_read):
    chatter = "" if is_read else "chatter(ctx.log); "
    process = start(f"{chatter}print('blocking', flush=True); {block}", command=command)
    assert process.stdout.readline() == "blocking\n"
    # Two of one kind could be merged into one.
    process.send_signal(signal.SIGINT)
    process.send_signal(signal.SIGTERM)
    assert process.wait(20) in (130, 143)
    if is_read:
        assert process.stderr.read().count("stopping now") == 1


async def test_a_second_signal_exits_dev_while_a_pass_blocks_the_loop(start, namespace, tmp_path):
    sample = tmp_path / "sample.yaml"
    sample.write_text(json.dumps(config_map(namespace, labels={"mine": "1"})))
    command = ("-m", "reconcilekit", "dev", "--apply", sample)
    process = start("print('blocking', flush=True); time.sleep(60)", command=command)
    assert process.stdout.readline() == "blocking\n"
    process.send_signal(signal.SIGINT)
    process.send_signal(signal.SIGTERM)
    assert process.wait(20) in (130, 143)
