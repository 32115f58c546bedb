"""Reads the operator's maintenance page, for the check of a config and for the verb."""

import os
from typing import NamedTuple

from durafold.os.text import decode
from durafold.supervisor.config.values import Mistake
from durafold.supervisor.proxy.requests import MOST_PAGE_BYTES, PageType

_TYPES: dict[str, PageType] = {".json": "json", ".txt": "txt"}


class Page(NamedTuple):
    text: str
    type: PageType


def read(path: str) -> Page:
    if os.path.exists(path) and not os.path.isfile(path):  # To open a FIFO could take for ever.
        raise Mistake(f"{path} is not a file")
    too_large = Mistake(f"{path} is too large: keep it to {MOST_PAGE_BYTES >> 10} KiB")
    try:
        if os.path.getsize(path) > MOST_PAGE_BYTES:
            raise too_large
        with open(path, "rb") as file:
            text = decode(file.read())
    except OSError as error:
        raise Mistake(f"{path} can't be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Mistake(f"{path} is not UTF-8: save it as UTF-8") from None
    if len(text.encode()) > MOST_PAGE_BYTES:
        raise too_large
    if not text.strip():
        raise Mistake(f"{path} is empty")
    return Page(text, _TYPES.get(os.path.splitext(path)[1].lower(), "html"))
