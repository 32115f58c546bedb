"""Makes what Boat says fit to be stored and shown."""

import re

MESSAGE_CHARACTERS = 500
_TELLTALE = 12
"""A word that shares this many characters in a row with the key gives too much of it away."""
_QUOTATION = 8
"""A message that shares this many characters in a row with a command is taken to quote it."""

_WORD = re.compile(r"[A-Za-z0-9_+=%-]+")
_CREDENTIAL = re.compile(r"(?i:\bbearer\s+)\S{12,}|\b(?:boat|box)_(?=[\w-]*[0-9A-Z])[\w-]{16,}")
_LINK = re.compile(r"\b([a-z]{2,8}://)([^\s\"'<>]*)")
_PLAIN_PAGE = re.compile(r"[a-z.-]{1,40}(?:/[a-z-]{0,15}){0,3}[.,;)]?")


def quotes(text: str, command: str) -> bool:
    text = text[: 8 * MESSAGE_CHARACTERS]
    pieces = {text[i : i + _QUOTATION] for i in range(len(text) - _QUOTATION + 1)}
    return any(command[i : i + _QUOTATION] in pieces for i in range(len(command)))


def scrub(text: str, api_key: str) -> str:
    """One bounded, printable line without the key, other keys, or links that may hold a token."""
    text = text.replace(api_key, "[secret]")[: 8 * MESSAGE_CHARACTERS]
    pieces = {api_key[i : i + _TELLTALE] for i in range(len(api_key) - _TELLTALE + 1)}
    text = _WORD.sub(lambda it: "[secret]" if any(p in it[0] for p in pieces) else it[0], text)
    text = _CREDENTIAL.sub("[secret]", text)
    text = _LINK.sub(lambda it: it[0] if _PLAIN_PAGE.fullmatch(it[2]) else "[link]", text)
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(text.split()))
    return text if len(text) <= MESSAGE_CHARACTERS else text[: MESSAGE_CHARACTERS - 3] + "..."
