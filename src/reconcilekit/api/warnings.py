"""Logs the warnings that the API server sends with its replies."""

import re
from collections.abc import Iterable

from reconcilekit.telemetry.logs import get_logger

_WARNING = re.compile(r'299 \S+ "((?:[^"\\]|\\.)*)"')
# A text can name an object, so there is no end to them. The oldest are forgotten.
_MOST_REMEMBERED = 4096


class WarningLogger:
    """Logs each text once, as client-go's deduplicating warning handler does."""

    def __init__(self) -> None:
        self._seen: dict[str, None] = {}

    def handle(self, headers: Iterable[str], request: str) -> list[str]:
        """Returns the texts in these `Warning` headers."""
        quoted = (text for header in headers for text in _WARNING.findall(header))
        texts = [re.sub(r"\\(.)", r"\1", text) for text in quoted]
        for text in texts:
            if text not in self._seen:
                self._seen[text] = None
                get_logger().warning("the API server warns", warning=text, request=request)
            if len(self._seen) > _MOST_REMEMBERED:
                del self._seen[next(iter(self._seen))]
        return texts
