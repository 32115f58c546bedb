"""Private files and folders by path, where no stranger can lay a link. For the guardian too.

The log has its own, in log/file/disk.py, since a simulated disk must see each of its calls.
"""

import contextlib
import json
import os
from collections.abc import Iterable
from typing import Any


def replace(path: str, draft: str, chunks: Iterable[bytes], *, synced: bool = True) -> None:
    """Puts a private file at `path`, whole or not at all. Syncing its folder is for the caller."""
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.writelines(chunks)
        if synced:
            file.flush()
            os.fsync(file.fileno())
    os.rename(draft, path)


def sync(path: str) -> None:
    """A file's content, or the names in a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def size(path: str) -> int:
    """0 if it is missing."""
    try:
        return os.stat(path).st_size
    except (FileNotFoundError, NotADirectoryError):
        return 0


def remove_tree(path: str) -> None:
    """It may be gone already."""
    import shutil  # Slow to import, and of no use to the guardian.

    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(path)


def make_folders(path: str, mode: int = 0o700) -> None:
    """Unlike `os.makedirs`, it gives the mode to every new folder, and not only to the last."""
    try:
        os.mkdir(path, mode)
    except FileExistsError:
        pass
    except FileNotFoundError:
        if not (parent := os.path.dirname(path)):
            raise
        make_folders(parent, mode)
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, mode)


def write_file(path: str, data: bytes, *, durable: bool = False) -> None:
    """Replaces a private file whole or not at all; `durable` makes it outlast a power cut too."""
    folder = os.path.dirname(path)
    make_folders(folder)
    replace(path, f"{path}.draft", [data], synced=durable)
    while durable and folder:
        sync(folder)
        folder = os.path.dirname(folder)
    if durable:
        sync(".")


def write_json(path: str, value: object) -> None:
    write_file(path, json.dumps(value).encode())


def read_json(path: str) -> Any:
    """None if the file is missing, or was left unfinished by a power cut."""
    try:
        with open(path, "rb") as file:
            return json.load(file)
    except (FileNotFoundError, ValueError):
        return None
