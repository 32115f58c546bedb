"""Ends `snapshots/`, in which format 1 cached every state."""

import contextlib
import os

from durafold.log.file.disk import opened, remove_folder
from durafold.log.file.folder import Folder


def end_snapshots(folder: Folder) -> None:
    """An empty file takes the folder's place. Or an engine of format 1 that is still running would
    store its states there as it closes, those that have been erased meanwhile too."""
    path = f"{folder.root}/snapshots"
    with contextlib.suppress(NotADirectoryError):
        remove_folder(folder.disk, path)
        with opened(folder.disk, path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW):
            pass
