"""Lays out what `dev` says on stderr: wrapped and in colour on a terminal, and plain elsewhere."""

import io
import sys
import time
from pathlib import Path

from rich.console import Console
from rich.text import Text

from reconcilekit.telemetry.logs import STDERR, one_line

MARGIN = len("12:00:00 ")
_NARROWEST = 20


def text(value: object, style: str = "") -> Text:
    """Users' text enters the screen only through this, which spells out control characters."""
    return Text(one_line(str(value)), style=style)


def clock() -> Text:
    return Text(time.strftime("%H:%M:%S "), style="dim")


class Screen:
    """`render`, `wrapped` and `block` make lines. The other methods print them too."""

    def __init__(self) -> None:
        self.is_terminal = bool(sys.stderr and sys.stderr.isatty())
        # It only renders. The lines go through STDERR, which never holds up the event loop.
        self._console = Console(file=io.StringIO(), force_terminal=self.is_terminal)

    @property
    def width(self) -> int:
        return self._console.width

    def render(self, line: Text) -> str:
        if not self.is_terminal:
            return line.plain.rstrip()
        line.rstrip()
        with self._console.capture() as captured:
            self._console.print(line, soft_wrap=True, end="")
        return captured.get()

    def wrapped(self, head: Text, body: Text) -> list[str]:
        """On a terminal, `body` wraps in the column to the right of `head`."""
        if not self.is_terminal:
            return [self.render(head + body)]
        room = max(self.width - head.cell_len, _NARROWEST)
        first, *rest = body.wrap(self._console, room, overflow="fold")
        indent = Text(" " * head.cell_len)
        return [self.render(head + first), *(self.render(indent + line) for line in rest)]

    def block(self, lines: str, style: str = "") -> list[str]:
        """Indented, so that no line of it can pass for an entry of its own.

        A line that is indented already is code, or a file's name, and is not wrapped.
        """
        made, margin = [], Text(" " * MARGIN)
        for line in lines.replace(f'File "{Path.cwd()}/', 'File "').strip("\n").split("\n"):
            if line.startswith(" "):
                made.append(self.render(margin + text(line)))
            elif line:
                made += self.wrapped(margin, text(line, style))
        return made

    def show(self, lines: list[str]) -> None:
        STDERR.write_line("\n".join(lines))

    def say(self, sentence: str) -> None:
        self._show_now([row for one in sentence.split("\n") for row in self._bare(one)])

    def command(self, command: str) -> None:
        """In one piece however long, so that it can be copied."""
        self._show_now([self.render(text(f"  {command}", "bold"))])

    def note(self, sentence: str, style: str = "cyan") -> None:
        """Something that `dev` itself has done."""
        self._show_now(self.wrapped(clock(), text(sentence, style)))

    def error(self, message: str) -> None:
        first, _, rest = f"Error: {message}".partition("\n")
        self._show_now([*self.wrapped(clock(), text(first, "red")), *self.block(rest, "red")])

    def _bare(self, sentence: str) -> list[str]:
        return self.wrapped(Text(), text(sentence))

    def _show_now(self, lines: list[str]) -> None:
        """Waits until they are written, since another process may be about to write."""
        self.show(lines)
        STDERR.flush(1)
