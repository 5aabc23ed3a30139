"""Where a cluster is and who we are to it, in the shape that a kubeconfig gives them."""

from typing import Any

import attrs
import msgspec


class Section(msgspec.Struct, frozen=True, rename="kebab"):
    """A part of a kubeconfig."""

    def __repr__(self) -> str:
        # Tokens, keys, proxy passwords and plugin arguments are all secrets.
        return f"{type(self).__name__}(...)"


class Extension(Section, frozen=True):
    """A named value that a kubeconfig holds for another program."""

    name: str = ""
    extension: Any = None


class Cluster(Section, frozen=True):
    """Where an API server is, and how to trust it."""

    server: str = ""
    certificate_authority: str = ""
    certificate_authority_data: bytes = b""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""
    disable_compression: bool = False
    extensions: tuple[Extension, ...] = ()


class Variable(Section, frozen=True):
    """An environment variable for an exec plugin."""

    name: str
    value: str = ""


class Exec(Section, frozen=True, rename="camel"):
    """A command that prints credentials."""

    command: str
    api_version: str
    args: tuple[str, ...] = ()
    env: tuple[Variable, ...] = ()
    install_hint: str = ""
    interactive_mode: str = ""
    provide_cluster_info: bool = False


class User(Section, frozen=True):
    """The credentials to present, and whom to impersonate."""

    token: str = ""
    token_file: str = msgspec.field(default="", name="tokenFile")
    client_certificate: str = ""
    client_certificate_data: bytes = b""
    client_key: str = ""
    client_key_data: bytes = b""
    plugin: Exec | None = msgspec.field(default=None, name="exec")
    as_user: str = msgspec.field(default="", name="as")
    as_uid: str = ""
    as_groups: tuple[str, ...] = ()
    as_user_extra: dict[str, tuple[str, ...]] = msgspec.field(default_factory=dict)


@attrs.frozen
class ClientConfig:
    """One kubeconfig context with its file paths made absolute, like client-go's `rest.Config`."""

    cluster: Cluster
    user: User
    namespace: str
