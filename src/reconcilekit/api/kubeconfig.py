"""Finds the cluster and user that kubectl would use."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar
from urllib.parse import urlsplit

import attrs
import msgspec

from reconcilekit.api.config import ClientConfig, Cluster, Section, User
from reconcilekit.model.errors import SetupError
from reconcilekit.model.yamltext import load_documents

Kubeconfig = str | os.PathLike[str] | Mapping[str, Any]

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

_PATH_FIELDS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_PEM_FIELDS = ("certificate-authority", "client-certificate", "client-key")
_UNSUPPORTED_FIELDS = ("auth-provider", "username", "password")
_EXEC_VERSIONS = ("client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1")

T = TypeVar("T")


class _Context(Section, frozen=True):
    """A choice of cluster, user and namespace."""

    cluster: str = ""
    user: str = ""
    namespace: str = ""


class _File(Section, frozen=True):
    """One kubeconfig, with its entries still unchecked."""

    api_version: Literal["v1", ""] = msgspec.field(default="", name="apiVersion")
    kind: Literal["Config", ""] = ""
    current_context: str = ""
    clusters: tuple[dict[str, Any], ...] = ()
    users: tuple[dict[str, Any], ...] = ()
    contexts: tuple[dict[str, Any], ...] = ()


@attrs.frozen
class _Entry:
    """A named cluster, user or context. It is checked only if it is used."""

    fields: dict[str, Any] = attrs.field(repr=False)
    where: str
    folder: Path

    def refuse(self, problem: str) -> SetupError:
        return SetupError(f"{self.where}: {problem}")

    def locate(self, path: str) -> str:
        # As in kubectl, `..` leads up from a linked folder, and not from its target.
        return path if Path(path).is_absolute() else os.path.normpath(self.folder / path)

    def read(self, cls: type[T]) -> T:
        fields = dict(self.fields)
        for name in _PEM_FIELDS:
            if isinstance(data := fields.get(f"{name}-data"), str):
                if data and fields.get(name):
                    raise self.refuse(f"both {name} and {name}-data are set. Remove one.")
                fields[f"{name}-data"] = "".join(data.split())
        for name in _PATH_FIELDS:
            if isinstance(path := fields.get(name), str) and path:
                fields[name] = self.locate(path)
        return _convert(fields, cls, self.where)


@attrs.define
class _Merged:
    """Several kubeconfigs as one. The first to name something supplies all of it."""

    sources: list[str] = attrs.Factory(list)
    current_context: str = ""
    entries: dict[tuple[str, str], _Entry] = attrs.Factory(dict)

    def add_file(self, path: Path) -> None:
        try:
            data = path.read_bytes()
        except OSError as error:
            raise SetupError(
                f"Cannot read the kubeconfig {path}: {error.strerror}. "
                "Check the path given by --kubeconfig or KUBECONFIG."
            ) from None
        documents = load_documents(data, source=str(path))
        self.add(documents[0] if documents else {}, str(path), path.absolute().parent)

    def add(self, document: object, source: str, folder: Path) -> None:
        try:
            file = _convert(_without_nulls(document), _File, source)
        except RecursionError:
            raise SetupError(f"{source}: not a valid kubeconfig: it contains itself.") from None
        self.sources.append(source)
        self.current_context = self.current_context or file.current_context
        found: dict[tuple[str, str], _Entry] = {}
        sections = {"cluster": file.clusters, "user": file.users, "context": file.contexts}
        for section, items in sections.items():
            for item in items:
                name = str(item.get("name", ""))
                where = f"{source}, {section} {name!r}"
                if (section, name) in found:
                    raise SetupError(f"{where}: that name is used twice. Rename or remove one.")
                fields = _convert(item.get(section, {}), dict[str, Any], where)
                found[section, name] = _Entry(fields, where, folder)
        self.entries = found | self.entries

    def find(self, section: str, name: str) -> _Entry:
        if (section, name) in self.entries:
            return self.entries[section, name]
        problem = f"no {section} named {name!r}" if name else f"no {section} is selected"
        names = ", ".join(sorted(repr(known) for kind, known in self.entries if kind == section))
        how = "Pass --context with" if section == "context" else "Make the context name"
        way_out = f"{how} one of: {names}." if names else f"Add a {section}."
        raise SetupError(f"{', '.join(self.sources)}: {problem}. {way_out}")


def load_config(
    kubeconfig: Kubeconfig | None = None, *, context: str | None = None
) -> ClientConfig:
    """Reads `kubeconfig`, else KUBECONFIG, else ~/.kube/config, else the pod's service account."""
    merged = _Merged()
    if isinstance(kubeconfig, Mapping):
        merged.add(kubeconfig, "The kubeconfig", Path.cwd())
    elif kubeconfig:
        merged.add_file(Path(kubeconfig).expanduser())
    elif listed := os.environ.get("KUBECONFIG"):
        for path in _existing_files(listed):
            merged.add_file(path)
    else:
        if (default := Path.home() / ".kube" / "config").exists():
            merged.add_file(default)
        if not merged.entries:
            return _in_cluster(context)

    chosen = merged.find("context", context or merged.current_context).read(_Context)
    cluster = _cluster(merged.find("cluster", chosen.cluster))
    user = _user(merged.find("user", chosen.user)) if chosen.user else User()
    return ClientConfig(cluster, user, chosen.namespace or "default")


def _existing_files(listed: str) -> list[Path]:
    paths = [Path(name) for name in dict.fromkeys(listed.split(os.pathsep)) if name]
    if existing := [path for path in paths if path.exists()]:
        return existing
    # Going on to the pod's own cluster would turn a typo into writes to the wrong place.
    raise SetupError(
        f"KUBECONFIG names no file that exists: {listed}. Correct it, pass --kubeconfig, "
        "or try your operator on a local cluster with `reconcilekit dev`."
    )


def _in_cluster(context: str | None) -> ClientConfig:
    host = os.environ.get("KUBERNETES_SERVICE_HOST")
    port = os.environ.get("KUBERNETES_SERVICE_PORT")
    if not (host and port):
        raise SetupError(
            "No cluster to connect to: KUBECONFIG is not set, ~/.kube/config is missing or empty, "
            "and this is not a pod. Pass --kubeconfig, or try your operator on a local cluster "
            "with `reconcilekit dev`."
        )
    if context:
        raise SetupError(
            f"There is no kubeconfig to take the context {context!r} from. "
            "Pass --kubeconfig, or drop --context to use this pod's service account."
        )
    token, namespace = SERVICE_ACCOUNT / "token", SERVICE_ACCOUNT / "namespace"
    if not token.exists():
        raise SetupError(
            f"This pod has no service account token at {token}. "
            "Set automountServiceAccountToken: true on it, or pass --kubeconfig."
        )
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    return ClientConfig(
        Cluster(server=server, certificate_authority=str(SERVICE_ACCOUNT / "ca.crt")),
        User(token_file=str(token)),
        (namespace.read_text().strip() if namespace.exists() else "") or "default",
    )


def _cluster(entry: _Entry) -> Cluster:
    cluster = entry.read(Cluster)
    if not _is_server_url(cluster.server):
        raise entry.refuse(
            "server must be a URL such as https://host:6443, with no password or query in it."
        )
    has_authority = cluster.certificate_authority or cluster.certificate_authority_data
    if cluster.insecure_skip_tls_verify and has_authority:
        raise entry.refuse(
            "both insecure-skip-tls-verify and a certificate-authority are set. Remove one."
        )
    return cluster


def _is_server_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        complete = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False
    return complete and url.username is None and not (url.query or url.fragment)


def _user(entry: _Entry) -> User:
    for name in _UNSUPPORTED_FIELDS:
        if entry.fields.get(name):
            raise entry.refuse(
                f"{name} is not supported. Use a token, a client certificate or an exec plugin."
            )
    user = entry.read(User)
    has_certificate = bool(user.client_certificate or user.client_certificate_data)
    if has_certificate != bool(user.client_key or user.client_key_data):
        raise entry.refuse("client-certificate and client-key go together. Add the missing one.")
    if (user.as_uid or user.as_groups or user.as_user_extra) and not user.as_user:
        raise entry.refuse("as-uid, as-groups and as-user-extra need a user. Set `as` too.")
    # As in kubectl, credentials that are written out win over a plugin.
    if user.plugin is None or user.token or user.token_file or has_certificate:
        return msgspec.structs.replace(user, plugin=None)

    plugin = user.plugin
    if plugin.api_version not in _EXEC_VERSIONS:
        raise entry.refuse(f"exec.apiVersion must be {' or '.join(_EXEC_VERSIONS)}.")
    if plugin.interactive_mode == "Always":
        raise entry.refuse(
            "exec.interactiveMode is Always, but plugins get no terminal here. "
            "Log in beforehand, and set it to IfAvailable."
        )
    if os.sep in plugin.command:
        plugin = msgspec.structs.replace(plugin, command=entry.locate(plugin.command))
    return msgspec.structs.replace(user, plugin=plugin)


def _convert(value: object, cls: type[T], where: str) -> T:
    try:
        return msgspec.convert(value, cls)
    except msgspec.ValidationError as error:
        raise SetupError(f"{where}: not a valid kubeconfig: {error}. Correct it there.") from None


def _without_nulls(value: object) -> object:
    """kubectl writes `null` for what is not set."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
