"""Real `dev --reload` processes, whose files are edited while they run."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from reconcilekit.cli import main
from tests.support import kettles
from tests.support.waiting import eventually

OPERATOR = """
import subprocess, time
import attrs
import reconcilekit as rk
from words import WORD

@attrs.define
class LampStatus:
    word: str = ""

@attrs.define
class LampSpec:
    act: str = ""

@rk.resource(group="dev.example.com", version="v1")
class Lamp(rk.Resource):
    spec: LampSpec
    status: LampStatus = attrs.Factory(LampStatus)

class LampReconciler(rk.Reconciler[Lamp]):
    permissions = ()

    async def reconcile(self, lamp, ctx):
        if lamp.spec.act == "read":
            await ctx.client.list(rk.Untyped.of("v1", "Secret"), namespace="default")
        lamp.status.word = WORD

subprocess.Popen(["sleep", "600"])
manager = rk.Manager()
manager.add(LampReconciler())
"""
HANGING = """
import re, subprocess
subprocess.Popen(["sleep", "600"])
print("hanging", flush=True)
re.match("(a*)*b", "a" * 60)  # It holds the interpreter's lock.
"""


def lamp(name, **spec):
    head = {"apiVersion": "dev.example.com/v1", "kind": "Lamp"}
    return json.dumps(head | {"metadata": {"name": name}, "spec": spec})


def kettle(name, litres):
    head = {"apiVersion": f"{kettles.GROUP}/v1", "kind": "Kettle"}
    return json.dumps(head | {"metadata": {"name": name}, "spec": {"litres": litres}})


class Dev:
    def __init__(self, folder, *args):
        self.folder = folder / "project"
        self._temporary, self._log, self._read = folder / "tmp", folder / "log", 0
        self._temporary.mkdir()
        env = {**os.environ, "TMPDIR": str(self._temporary)}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "reconcilekit", "dev", "--reload", *args],
                cwd=self.folder,
                env=env,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text()

    async def says(self, pattern):
        """Waits for it in what has come since the last match."""
        expected = re.compile(pattern)
        found = await eventually(lambda: expected.search(self.output, self._read), timeout=90)
        self._read = found.end()
        return found[0]

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        (self.folder / name).write_text(text.replace(old, new))

    def kubectl(self, command, stdin=""):
        """What it prints, in a shell that was given the line which `dev` prints."""
        exports = re.search(r"export KUBECONFIG=.*", self.output)[0]
        line = f"{exports}; kubectl --cache-dir={self._temporary}/cache {command} 2>&1"
        return subprocess.run(line, shell=True, input=stdin, capture_output=True, text=True).stdout

    def processes(self):
        """The servers work in the temporary folder, and all else has it in a variable."""
        found = {}
        for one in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                marks = (one / "environ").read_bytes() + bytes((one / "cwd").readlink())
                if bytes(self._temporary) in marks:
                    found[int(one.name)] = (one / "cmdline").read_text().split("\0")[0]
        return found

    async def leaves_nothing(self):
        # A look at /proc can miss the cleaner, which is forked just before its parent is killed.
        await eventually(lambda: not list(self._temporary.glob("reconcilekit-*")), every=0.05)
        await eventually(lambda: not self.processes(), every=0.05)


@pytest.fixture
def start(tmp_path):
    started = []

    def start(files, *args):
        (tmp_path / "project").mkdir()
        for name, text in files.items():
            (tmp_path / "project" / name).write_text(text)
        started.append(Dev(tmp_path, *args))
        return started[0]

    yield start
    for dev in started:
        dev.process.kill()
        dev.process.wait()
        print(dev.output)  # Shown only if the test fails.


async def test_edits_mistakes_and_ctrl_c(start):
    files = {"lamps.py": OPERATOR, "words.py": "WORD = 'one'", "a.yaml": lamp("a", typo=1)}
    dev = start(files, "lamps.py", "--apply=a.yaml", "--rbac")
    words = "get lamp a -o 'jsonpath={.status.word} {.metadata.uid} {.spec.act}'"

    # Even the first start waits for a mistake to be mended.
    await dev.says(r"(?s)refused a\.yaml.*spec\.typo.*Save a file")
    dev.edit("a.yaml", '"typo": 1', '"act": "rest"')
    await dev.says(r"Lamp default/a +initial +settled +[\d.]+ m?s +patch status\n")
    _, uid, _ = dev.kubectl(words).split()

    # A missing permission comes with its way out, which works.
    dev.kubectl("""patch lamp a --type=merge -p '{"spec": {"act": "read"}}'""")
    await dev.says("default/a +update +failed")
    permission = await dev.says(r"rk\.Permission\(.*\)")
    assert permission == 'rk.Permission("secrets", verbs=["list"])'
    dev.edit("lamps.py", "permissions = ()", f"permissions = ({permission},)")
    await dev.says("default/a +initial +settled")

    # A neighbour is edited, in a way that its cached bytecode cannot tell.
    before, new = (dev.folder / "words.py").stat(), dev.folder / "words.new"
    new.write_text("WORD = 'two'")
    os.utime(new, ns=(before.st_atime_ns, before.st_mtime_ns))
    new.replace(dev.folder / "words.py")
    await dev.says(r"(?s)Reloading: words\.py changed.*settled.*patch status")
    assert dev.kubectl(words) == f"two {uid} read"

    assert 'unknown field "spec.watts"' in dev.kubectl("apply -f-", lamp("b", watts=5))
    dev.edit("lamps.py", "class LampSpec:", "class LampSpec:\n    watts: int = 0")
    await dev.says(r"(?s)Installed the CRD lamps\.dev\.example\.com.*Reloaded in")
    assert "created" in dev.kubectl("apply -f-", lamp("b", watts=5))

    dev.edit("lamps.py", '"v1")\nclass', '"v1", namespaced=False)\nclass')
    await dev.says(r"(?s)spec\.scope.*Start `dev` again.*Save a file")
    dev.edit("lamps.py", ", namespaced=False", "")
    await dev.says("Reloaded in")

    dev.edit("words.py", "'two'", "'two")
    await dev.says(r'(?s)File "words\.py", line 1.*SyntaxError.*Save a file')
    dev.edit("words.py", "WORD = 'two", "from later import WORD")
    await dev.says(r"(?s)No module named 'later'.*Save a file")
    (dev.folder / "later.py").write_text("import os; os.kill(os.getpid(), 9)")
    await dev.says("ended by a signal: Killed. Save a file")
    (dev.folder / "later.py").write_text("WORD = 'three'")
    await dev.says("default/a +initial +settled")
    assert dev.kubectl(words) == f"three {uid} read"

    programs = [Path(one).name for one in dev.processes().values()]
    assert (programs.count("sleep"), programs.count("etcd")) == (1, 1)
    os.killpg(dev.process.pid, signal.SIGINT)
    assert dev.process.wait(30) == 0
    await dev.leaves_nothing()
    assert "stopping now" not in dev.output
    assert "\x1b" not in dev.output


async def test_webhooks_follow_the_code_and_a_killed_dev_leaves_nothing(start):
    files = {"pots.py": Path(kettles.__file__).read_text(), "a.yaml": kettle("a", 7)}
    dev = start(files, "pots", "--apply=a.yaml", "--rbac")
    await dev.says("Kettle default/a +initial +settled")
    assert "cannot be negative" in dev.kubectl("create -f-", kettle("b", -1))

    # While the operator is down, nothing gets past its webhooks.
    dev.edit("pots.py", "import attrs", "import attrs; 1 / 0")
    await dev.says(r"(?s)ZeroDivisionError.*Save a file")
    assert "connection refused" in dev.kubectl("create -f-", kettle("b", -1))

    dev.edit("pots.py", "import attrs; 1 / 0", "import attrs")
    await dev.says("Kettle default/a +initial +settled")
    assert "cannot be negative" in dev.kubectl("create -f-", kettle("b", -1))

    dev.edit("pots.py", "manager.add_webhook(KettleWebhook())", "")
    await dev.says("Kettle default/a +initial +settled")
    assert "created" in dev.kubectl("create -f-", kettle("b", -1))
    await dev.says("Kettle default/b +create +settled.*patch status")

    (dev.folder / "pots.py").write_text(HANGING)
    await dev.says("hanging")
    dev.process.kill()
    await dev.leaves_nothing()


async def test_an_operator_that_will_not_stop_is_killed_for_a_reload_and_a_second_signal(start):
    source = OPERATOR.replace("lamp.status.word = WORD", "print('blocking'); time.sleep(600)")
    files = {"lamps.py": source, "words.py": "WORD = 1", "a.yaml": lamp("a")}
    dev = start(files, "lamps.py", "--apply=a.yaml")
    await dev.says("blocking\n")
    dev.edit("words.py", "1", "2")
    await dev.says(r"(?s)killed it.*blocking\n")

    # Two of one kind could be merged into one.
    dev.process.send_signal(signal.SIGINT)
    dev.process.send_signal(signal.SIGTERM)
    assert dev.process.wait(30) in (130, 143)
    await dev.leaves_nothing()


def test_reload_cannot_exit_when_settled():
    done = CliRunner().invoke(main, ["dev", "any.py", "--reload", "--exit-when-settled"])
    assert done.exit_code == 2
    assert "Drop it or --exit-when-settled" in done.stderr
