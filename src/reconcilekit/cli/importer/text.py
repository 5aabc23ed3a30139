"""Puts any text into Python source as text, in the form that `ruff format` leaves alone."""

import re
import textwrap

# ruff's default. What fits here, or is split with a trailing comma, suits any wider setting.
WIDTH = 88
INDENT = "    "
_STARTS_A_LINE = re.compile(r"\s|[-*+#|<>`]|\d+[.)] |\w+: ")


def literal(text: str) -> str:
    quote = "'" if text.count('"') > text.count("'") else '"'
    return quote + _escaped(text).replace(quote, "\\" + quote) + quote


def fits(line: str) -> bool:
    """Counts each character beyond ASCII as a wide one."""
    return len(line) + sum(not character.isascii() for character in line) <= WIDTH


def docstring(text: str) -> list[str]:
    """The lines of a docstring in a class's body. A blank text has none."""
    lines = [_escaped(line).replace('"""', '""\\x22') for line in _reflowed(text)]
    if not lines:
        return []
    first, *rest = lines
    opening = f'{INDENT}"""' + (" " if first.startswith('"') else "") + first
    if not rest:
        return [opening + (' """' if first.endswith('"') else '"""')]
    body = textwrap.indent(textwrap.dedent("\n".join(rest)), INDENT)
    return [opening, *body.split("\n"), f'{INDENT}"""']


def _reflowed(text: str) -> list[str]:
    """Joins the lines of prose and wraps them anew. Lists and indented lines keep their starts."""
    joined: list[str] = []
    spaced = text.strip().expandtabs(4).replace("\N{NO-BREAK SPACE}", " ")
    for line in map(str.rstrip, re.split(r"\r?\n", spaced)):
        if line and joined and joined[-1] and not _STARTS_A_LINE.match(line):
            joined[-1] += f" {line}"
        elif line or (joined and joined[-1]):
            joined.append(line)
    wrapper = textwrap.TextWrapper(
        WIDTH - len(INDENT) - len('""" """'),
        break_long_words=False,
        break_on_hyphens=False,
        replace_whitespace=False,
    )
    return [part.rstrip(" ") for line in joined for part in wrapper.wrap(line) or [""]]


def _escaped(text: str) -> str:
    """Leaves nothing that Python, an editor or a terminal would act on."""
    return "".join(
        one if one.isprintable() and one != "\\" else one.encode("unicode_escape").decode()
        for one in text
    )
