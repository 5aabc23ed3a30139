"""Tables in the style of kubectl, whose cells are only ever text."""

import sys
from collections.abc import Iterable

from rich.console import Console
from rich.table import Table
from rich.text import Text

from reconcilekit.telemetry.logs import one_line

# A pipe has no width to keep to.
_UNBOUNDED = 10_000


def console() -> Console:
    return Console(width=None if sys.stdout.isatty() else _UNBOUNDED)


def text(value: object, style: str = "") -> Text:
    return Text(one_line(str(value)), style=style, no_wrap=True, overflow="ellipsis")


def table(headers: str, rows: Iterable[Iterable[object]], *, without: str = "") -> Table:
    """In `headers`, `>` marks a column of figures. The others are cut if the screen is narrow.

    `without` has the headers of columns to leave out.
    """
    made = Table(box=None, pad_edge=False, header_style="bold")
    titles, hidden = headers.split(), without.split()
    for header in (title for title in titles if title not in hidden):
        is_figure = header.startswith(">")
        title = text(header.removeprefix(">").replace("_", " "))
        made.add_column(title, justify="right" if is_figure else "left", no_wrap=is_figure)
    for row in rows:
        made.add_row(*(text(cell) for at, cell in enumerate(row) if titles[at] not in hidden))
    return made


def print_plainly(*parts: Table | Text) -> None:
    screen = console()
    with screen.capture() as captured:
        for part in parts:
            screen.print(part)
    for line in captured.get().splitlines():
        print(line.rstrip())
