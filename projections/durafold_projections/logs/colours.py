"""A line of a child's output, with its own colours and nothing else that could drive a terminal."""

import re

from durafold_projections.terminal import plain

_STYLE = re.compile(r"\x1b\[([0-9;:]*)m")
_TRIMMINGS = re.compile(r"\x1b(?:\[[012]?K|\(B|\[\?25[hl]|\]8;[^\x07\x1b]*(?:\x07|\x1b\\))")
"""What comes along with colours and says nothing: erasing the line, the usual character set, the
cursor's visibility, and the address behind a link."""
_PARAMETER = re.compile(r"[345]8;(?:5(?:;\d*)?|2(?:;\d*){0,3})(?![\d:])|[345]8;.*|[\d:]+")
_BYTE = r"(?:[01]?\d?\d|2[0-4]\d|25[0-5])"
_HARMLESS = re.compile(
    r"0?[0-479]|2[1-479]|[34][0-79]|9[0-7]|10[0-7]|4:[0-5]|59"
    rf"|[345]8[;:](?:5[;:]{_BYTE}|2(?:;|::?){_BYTE}(?:[;:]{_BYTE}){{2}})"
)
"""Not blinking, hidden text or other fonts."""


def readable(line: str, colour: bool) -> str:
    """Tabs stay, and other control characters are spelled out. Colours end with the line."""
    if line.isprintable():
        return line
    pieces = _STYLE.split(_TRIMMINGS.sub("", line))
    if not colour:
        return _spelled("".join(pieces[::2]).removesuffix("\r"))
    last = next((i for i in range(len(pieces) - 1, -1, -2) if pieces[i]), 0)
    pieces[last] = pieces[last].removesuffix("\r")
    styles = [_style(it) for it in pieces[1::2]]
    pieces[::2], pieces[1::2] = map(_spelled, pieces[::2]), styles
    is_open = next(filter(None, reversed(styles)), "\x1b[0m") != "\x1b[0m"
    return "".join(pieces) + "\x1b[0m" * is_open


def _spelled(text: str) -> str:
    return "\t".join(map(plain, text.split("\t")))


def _style(parameters: str) -> str:
    """The sequence is written anew from the parameters that are known to be harmless."""
    given = _PARAMETER.findall(";".join(it or "0" for it in parameters.split(";")))
    kept = ";".join(filter(_HARMLESS.fullmatch, given))
    return f"\x1b[{kept}m" if kept else ""
