"""The chart that `manifests` writes, as the real Helm renders and installs it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import aiohttp
import anyio
import pytest
import yaml
from click.testing import CliRunner
from kubernetes_asyncio.client import V1ObjectMeta

from reconcilekit.cli import main
from reconcilekit.testing import ControlPlane
from reconcilekit.testing.binaries import fetch_packages
from tests.support import pods
from tests.support.kettles import GROUP, Kettle, KettleSpec, KettleV1
from tests.support.looking import Port
from tests.support.rbac import wait_granted
from tests.support.service import loopback_service, manifests
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
DESCRIPTION = "Such as {{ .Values.x }}, {{{ or <no value> }}.\n---\nAll 🔑 text."
OPERATOR = f"""
import attrs
import reconcilekit as rk

@attrs.define
class NoteSpec:
    text: str = rk.field(default="{{{{ .Release.Name }}}}", description={DESCRIPTION!r})

@rk.resource(group="chart.example.com", version="v1", namespaced=False)
class Note(rk.Resource):
    spec: NoteSpec

class Notes(rk.Reconciler[Note]):
    async def reconcile(self, note, ctx): ...

class Definitions(rk.Webhook[rk.Untyped.of("apiextensions.k8s.io/v1", "CustomResourceDefinition")]):
    name = "definitions"
    async def validate(self, crd, request): ...

async def sweep(client): ...

manager = rk.Manager()
manager.add(Notes())
manager.add_webhook(Definitions())
manager.add_task(sweep, permissions=[rk.Permission("secrets", verbs=["list"], namespace="vault")])
"""
EXTRAS = "--service-monitor", "--alerts", "--disruption-budget", "--monitoring-label=release=main"
TO_LOOPBACK = (
    "import sys, yaml; from tests.support.service import over_loopback; "
    "print(over_loopback([one for one in yaml.safe_load_all(sys.stdin) if one], int(sys.argv[1])))"
)


@pytest.fixture(scope="module")
def rk_control_plane():
    """Not the shared one: these webhooks hold in all namespaces."""
    with ControlPlane() as plane:
        yield plane


@pytest.fixture
def helm(tmp_path):
    program = fetch_packages("kubernetes-helm 3.*") / "helm"
    homes = {f"HELM_{name}_HOME": str(tmp_path / "helm") for name in ("CACHE", "CONFIG", "DATA")}

    def run(*args, kubeconfig=os.devnull, code=0):
        env = os.environ | homes | {"KUBECONFIG": str(kubeconfig)}
        done = subprocess.run([program, *args], capture_output=True, text=True, env=env, cwd=ROOT)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stderr if code else done.stdout

    return run


@pytest.fixture
def chart(tmp_path):
    return tmp_path / "chart"


@pytest.fixture
def operator(tmp_path):
    (file := tmp_path / "notes.py").write_text(OPERATOR, encoding="utf-8")
    return str(file)


@pytest.fixture
def write(chart, operator, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*flags, target=operator, code=0):
        args = ["manifests", target, "--image=operator:1", f"--chart={chart}", *flags]
        done = CliRunner().invoke(main, args)
        assert (done.exit_code, done.stdout) == (code, ""), done.output
        return done.stderr

    return run


@pytest.fixture
def render(helm, chart, tmp_path):
    def run(namespace="home", **values):
        (file := tmp_path / "given.json").write_text(json.dumps(values))
        text = helm("template", "mine", chart, "--namespace", namespace, "--values", file)
        return by_name(filter(None, yaml.safe_load_all(text)))

    return run


def by_name(documents):
    found = {}
    for one in documents:
        key = one["kind"], one["metadata"].get("namespace"), one["metadata"]["name"]
        assert key not in found
        found[key] = one
    return found


def without_helms_marks(documents):
    marks = {"app.kubernetes.io/instance", "app.kubernetes.io/managed-by"}

    def clean(node):
        return {k: v for k, v in node.items() if k not in marks and (k, v) != ("labels", {})}

    return json.loads(json.dumps(list(documents)), object_hook=clean)


@pytest.mark.parametrize(
    "flags",
    [
        (),
        (*EXTRAS, "--shard-group=g", "--own-namespace", "--metrics-address=:8443"),
        ("--metrics-certificate=a", "--webhook-certificate=b", "--service-monitor", "--no-crds"),
        ("--image=r.example:5000/notes@sha256:abc", "--leader-election=lead", "--replicas=3"),
    ],
    ids=["plain", "extras", "mounted", "elected"],
)
def test_a_chart_renders_what_the_same_flags_print(flags, write, render, helm, chart, operator):
    write(*flags)
    helm("lint", "--strict", chart)
    # Bare, this name would be a number.
    rendered = render("123", crds={"keep": False})
    printed = by_name(manifests(operator, "--install-namespace=123", *flags))
    assert by_name(without_helms_marks(rendered.values())) == printed
    assert printed["Role", "vault", "123:notes"]["rules"][0]["resources"] == ["secrets"]
    if "--no-crds" not in flags:
        assert json.dumps(DESCRIPTION) in json.dumps(list(rendered.values()))


def test_the_values_reach_their_objects(write, render, helm, chart):
    write()
    of_pod = {
        "imagePullSecrets": [{"name": "registry"}],
        "nodeSelector": {"disk": "fast"},
        "tolerations": [{"operator": "Exists"}],
        "affinity": {"nodeAffinity": {}},
        "priorityClassName": "high",
    }
    variable, volume = {"name": "A", "value": "{{ 1 }}"}, {"name": "v", "emptyDir": {}}
    found = render(
        "default",
        **of_pod,
        image={"repository": "mirror/notes", "tag": "2", "pullPolicy": "Always"},
        resources={"requests": None, "limits": {"memory": "1Gi"}},
        env=[variable],
        extraArgs=["--log-level=debug"],
        extraVolumes=[volume],
        commonLabels={"team": "a", "app.kubernetes.io/name": "other"},
        commonAnnotations={"note": "b"},
        podLabels={"team": "pods"},
        podAnnotations=None,
        serviceAccount={"name": "robot", "annotations": {"role": "c"}},
        serviceMonitor={"enabled": True, "interval": "5s", "labels": {"release": "main"}},
        alerts={"enabled": True},
        podDisruptionBudget={"enabled": True, "maxUnavailable": "50%"},
    )
    for one in found.values():
        labels = one["metadata"]["labels"]
        assert (labels["team"], one["metadata"]["annotations"]["note"]) == ("a", "b")
        assert labels.get("app.kubernetes.io/name") == "notes" or "Custom" in one["kind"]
        assert [subject["name"] for subject in one.get("subjects", ())] in ([], ["robot"])
    of_kind = {kind: one for (kind, _, _), one in found.items()}
    template = of_kind["Deployment"]["spec"]["template"]
    pod, (container,) = template["spec"], template["spec"]["containers"]
    assert template["metadata"]["labels"]["team"] == "pods"
    assert {name: pod[name] for name in of_pod} == of_pod
    assert (pod["serviceAccountName"], pod["volumes"][-1]) == ("robot", volume)
    assert (container["image"], container["imagePullPolicy"]) == ("mirror/notes:2", "Always")
    assert (container["env"][-1], container["args"]) == (variable, ["--log-level=debug"])
    assert container["resources"] == {"limits": {"memory": "1Gi"}}
    assert found["ServiceAccount", "default", "robot"]["metadata"]["annotations"]["role"] == "c"
    assert "serviceaccount:default:robot'" in str(of_kind["ValidatingWebhookConfiguration"])
    assert of_kind["ServiceMonitor"]["spec"]["endpoints"][0]["interval"] == "5s"
    assert of_kind["ServiceMonitor"]["metadata"]["labels"]["release"] == "main"
    assert of_kind["PodDisruptionBudget"]["spec"]["maxUnavailable"] == "50%"
    source = yaml.safe_load((ROOT / "monitoring/alerts.yaml").read_text())["groups"][0]["rules"]
    rules = of_kind["PrometheusRule"]["spec"]["groups"][0]["rules"]
    assert [one["annotations"] for one in rules] == [one["annotations"] for one in source]
    # The Events of a cluster-scoped kind need a Role in `default`, beside the release's own.
    assert found["RoleBinding", "default", "default:notes:named"]["roleRef"]["name"].endswith(
        "named"
    )
    assert {name for kind, place, name in found if (kind, place) == ("Role", "default")} == {
        "default:notes",
        "default:notes:named",
    }

    off = render(crds={"enabled": False}, rbac={"create": False}, serviceAccount={"create": False})
    assert not [
        kind for kind, _, _ in off if "Role" in kind or kind.startswith(("Custom", "ServiceA"))
    ]
    assert "--leader-election" in helm("template", chart, "--set=replicaCount=2", code=1)


def test_values_as_helms_users_give_them(write, render, helm, chart, tmp_path):
    write("--metrics-address=:8443", *EXTRAS, "--monitoring-label=app.kubernetes.io/instance=main")
    found = render(serviceAccount={"name": ""}, rbac={"create": False})
    pod = found["Deployment", "home", "notes"]["spec"]["template"]["spec"]
    assert pod["serviceAccountName"] == "notes"
    assert ("ServiceAccount", "home", "notes") in found
    assert not [kind for kind, _, _ in found if "Role" in kind]
    for kind in ("ServiceMonitor", "PrometheusRule"):
        labels = found[kind, "home", "notes"]["metadata"]["labels"]
        assert labels["app.kubernetes.io/instance"] == "main"
    # Helm would make 1.1 of it, and 2.0250101e+07 of a date.
    (file := tmp_path / "bare.yaml").write_text("image: {tag: 1.10}")
    assert "image.tag in quotes" in helm("template", chart, "--values", file, code=1)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit(path, old, new):
    """As an editor on Windows saves it."""
    text = path.read_text(encoding="utf-8-sig")
    assert old in text
    path.write_text(text.replace(old, new), encoding="utf-8-sig", newline="\r\n")


def test_writing_again_updates_the_chart_and_loses_no_edit(write, render, chart):
    write()
    assert json.loads((chart / ".reconcilekit.json").read_text()).keys() == {
        "v",
        "digests",
        "defaults",
    }
    own = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: own}\n"
    (chart / "templates/own.yaml").write_text(own)
    edit(chart / "Chart.yaml", "0.1.0", "3.0.0")
    edit(chart / "values.yaml", "replicaCount: 1", "replicaCount: 5  # Measured.")
    edit(chart / "templates/alerts.yaml", "severity: warning", "severity: page")

    told = write("--image=operator:2", "--leader-election=lead", "--alerts")
    assert "keeps your replicaCount, though the default is now 2" in told
    assert "templates/alerts.yaml is kept" in told
    assert "replicaCount: 5  # Measured." in (chart / "values.yaml").read_text()
    described = yaml.safe_load((chart / "Chart.yaml").read_bytes())
    assert (described["version"], described["appVersion"]) == ("3.0.0", "2")
    found = render()
    spec = found["Deployment", "home", "notes"]["spec"]
    assert (spec["replicas"], spec["template"]["spec"]["containers"][0]["image"]) == (
        5,
        "operator:2",
    )
    assert spec["template"]["spec"]["topologySpreadConstraints"]
    assert "page" in str(found["PrometheusRule", "home", "notes"])
    assert ("ConfigMap", None, "own") in found

    before = contents(chart)
    assert "yours in templates/alerts.yaml" in write("--name=other", code=1)
    assert contents(chart) == before

    # An operator without webhooks takes their templates away.
    write("--name=notes", target=str(ROOT / "examples/website.py"))
    assert not list(chart.glob("templates/webhook*"))
    assert (chart / "templates/own.yaml").read_text() == own
    assert "topologySpreadConstraints: []\n" in (chart / "values.yaml").read_text()


def test_a_chart_that_cannot_be_written_is_refused_and_nothing_is_lost(write, chart):
    assert "`helm install` --namespace" in write("--install-namespace=a", code=1)
    assert "is no label" in write("--monitoring-label=release", code=1)
    assert "Port 9443 is for webhooks" in write("--metrics-address=:9443", code=1)
    assert not chart.exists()
    for name, text, told in [
        ("values.yaml", "mine: 1\n", "changes of yours in values.yaml"),
        (".reconcilekit.json", '{"v": 2}', "newer reconcilekit"),
    ]:
        chart.mkdir()
        (chart / name).write_text(text)
        assert told in write(code=1)
        assert contents(chart) == {chart / name: text.encode()}
        shutil.rmtree(chart)


def prometheus_crd(kind):
    """Enough for the API server to store the kind."""
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
    spec["versions"] = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
    head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    return head | {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}


async def test_helm_installs_upgrades_and_uninstalls_an_operator_that_runs_under_its_rbac(
    write, render, helm, chart, rk_control_plane, rk_client, tmp_path
):
    plane, home, target = rk_control_plane, "kettles-home", "tests.support.kettles"
    kubectl, kubeconfig, metrics = plane.kubectl, tmp_path / "kubeconfig", Port()
    crds = tmp_path / "crds.yaml"
    crds.write_text(yaml.safe_dump_all(map(prometheus_crd, ["ServiceMonitor", "PrometheusRule"])))
    await plane.install(crds=crds)
    write(
        "--name=kettles",
        "--leader-election=a",
        "--lease-duration=2",
        "--metrics-address=:8443",
        *EXTRAS,
        target=target,
    )

    async def release(*args):
        """In a thread, since the loop must go on forwarding reviews."""
        await anyio.to_thread.run_sync(lambda: helm(*args, "-n", home, kubeconfig=plane.kubeconfig))

    async def scrape(account):
        token = kubectl("create", "token", "-n", home, account).strip()
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {token}"}) as session:
            return (await session.get(f"https://{metrics.address}/metrics", ssl=False)).status

    async def is_reconciled():
        return (await rk_client.get(Kettle, "one")).status.seen == 20

    def read(*args):
        return json.loads(kubectl("get", "-n", home, *args, "-o=json"))

    def injected():
        kinds = "mutatingwebhookconfigurations,validatingwebhookconfigurations,crd"
        bundles = kubectl("get", kinds, "-o=jsonpath={..caBundle}").split()
        return bundles, read("secret/kettles-webhook-certificates")["data"]

    async with loopback_service(tmp_path) as service:
        renderer = [f"--post-renderer-args={one}" for one in ("-c", TO_LOOPBACK, service.port)]
        options = (
            chart,
            "--post-renderer",
            sys.executable,
            *renderer,
            "--set=serviceAccount.name=robot",
        )
        await release("install", "mine", *options, "--create-namespace")
        # The Services that were installed lead to loopback, so the real ones are only checked.
        services = [one for one in render("default").values() if one["kind"] == "Service"]
        kubectl("apply", "--dry-run=server", "-f-", input=yaml.safe_dump_all(services))

        kubectl("wait", f"crd/kettles.{GROUP}", "--for=condition=Established")
        for kind, namespace in (("clusterrole", None), ("role", home)):
            rules = read(kind, f"{home}:kettles")["rules"]
            await wait_granted(rk_client, (home, "robot"), rules[-1], namespace)
        pods.write_kubeconfig(plane, (home, "robot"), kubeconfig)
        (container,) = read("deployment/kettles")["spec"]["template"]["spec"]["containers"]
        env = {"KUBECONFIG": str(kubeconfig), "RECONCILEKIT_METRICS_ADDRESS": metrics.address}
        pod = service.start_pod(target, container, **env)
        await pod.wait_running()
        await eventually(lambda: pod.is_ready)
        kettle = Kettle(metadata=V1ObjectMeta(name="one"), spec=KettleSpec(volume=20))
        assert (await rk_client.create(kettle)).spec.colour == "steel"
        assert (await rk_client.get(KettleV1, "one")).spec.litres == 20
        await eventually(is_reconciled, every=0.1)

        (endpoint,) = read("servicemonitor/kettles")["spec"]["endpoints"]
        secret = read("secret", endpoint["authorization"]["credentials"]["name"])
        assert (
            await scrape(secret["metadata"]["annotations"]["kubernetes.io/service-account.name"])
            == 200
        )
        assert await scrape("robot") == 403
        assert "forbidden" not in pod.log.read_text().lower()

        # With no pod, nothing can put back what an upgrade would clear.
        pod.kill()
        before = injected()
        await release("upgrade", "mine", *options, "--set=commonLabels.round=two")
        assert (injected(), len(before[0])) == (before, 4)
        await release("uninstall", "mine")
    assert (await rk_client.get(Kettle, "one")).spec.volume == 20
    kinds = "validatingwebhookconfigurations,clusterroles,roles,secrets,services,deployments,pdb"
    assert not read(kinds, "--selector=app.kubernetes.io/name=kettles")["items"]
