"""Where a Manager runs, as set by code, variables or flags."""

from collections.abc import Mapping
from typing import Any

import attrs

from reconcilekit.api.kubeconfig import Kubeconfig
from reconcilekit.model.errors import SetupError
from reconcilekit.model.namespaces import checked_namespaces
from reconcilekit.model.selector import Selector
from reconcilekit.telemetry.logs import LEVELS


@attrs.frozen(kw_only=True)
class Settings:
    """`None` is not set. An empty value asks for the default, whatever weaker settings say."""

    namespaces: tuple[str, ...] | None = None
    selector: str | Mapping[str, str] | None = None
    kubeconfig: Kubeconfig | None = attrs.field(default=None, repr=False)
    context: str | None = None
    log_level: str | None = None

    def __attrs_post_init__(self) -> None:
        checked_namespaces([name for name in self.namespaces or () if name] or None)
        Selector.parse(self.selector)
        if self.log_level and self.log_level not in LEVELS:
            raise SetupError(f"{self.log_level!r} is no log level. Use {', '.join(LEVELS)}.")

    def over(self, weaker: "Settings") -> "Settings":
        given = attrs.asdict(self, recurse=False, filter=lambda _, value: value is not None)
        return attrs.evolve(weaker, **given)


def from_environment(environ: Mapping[str, str]) -> Settings:
    """An empty variable counts as not set, as a template leaves it."""
    settings = Settings()
    for field in attrs.fields(Settings):
        variable = f"RECONCILEKIT_{field.name.upper().replace('NAMESPACES', 'NAMESPACE')}"
        if text := environ.get(variable, "").strip():
            try:
                settings = attrs.evolve(settings, **{field.name: _parse(field.name, text)})
            except SetupError as error:
                raise SetupError(f"{variable}: {error}") from None
    return settings


def _parse(name: str, text: str) -> Any:
    if name == "namespaces":
        return checked_namespaces(text.replace(",", " ").split())
    return text.lower() if name == "log_level" else text
