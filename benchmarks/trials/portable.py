"""The steps of a trial over Widgets in which the released library takes part."""

import contextlib
import json
import tempfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import attrs

import reconcilekit
from benchmarks.ipc.pass_log import PassLog
from benchmarks.ipc.process import Process, operator_process
from benchmarks.kinds.widgets import Widgets
from benchmarks.parameters import RELEASED, TrialFailed
from benchmarks.trials.released import released_library
from benchmarks.trials.widgets import WidgetTrial


@attrs.define
class PortableTrial(WidgetTrial):
    """A trial of one operator file, on this library or the released one."""

    @contextlib.asynccontextmanager
    async def portable_operator(
        self, *, user: str = "", namespaces: Sequence[str] = ()
    ) -> AsyncIterator[Process]:
        assert isinstance(self.cluster.kind, Widgets)
        ours = contextlib.nullcontext(Path(reconcilekit.__file__).parents[1])
        pass_log = self.pass_log = PassLog()
        config = json.loads(self.kubeconfig.read_text())
        config["users"][0]["user"]["as"] = user
        with (
            released_library() if self.contender == RELEASED else ours as folder,
            tempfile.NamedTemporaryFile("w") as kubeconfig,
        ):
            json.dump(config, kubeconfig)
            kubeconfig.flush()

            def on_report(now: float, *, library: str = "", **fields: str) -> None:
                if not library:
                    pass_log.record(now, **fields)
                elif not Path(library).is_relative_to(folder):
                    raise TrialFailed(f"the operator imported {library}, which is not in {folder}")

            async with operator_process(
                "benchmarks.operators.portable",
                [self.cluster.kind.group, self.setup.to_json(), *namespaces],
                Path(kubeconfig.name),
                on_report,
                first_on_path=folder,
            ) as process:
                yield process
