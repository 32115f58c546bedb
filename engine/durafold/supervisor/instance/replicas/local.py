"""An instance's folder in the data folder, with the local copy of its database."""

import contextlib
import hashlib
import os
import re
import stat

from durafold.os.files import make_folders, remove_tree, sync
from durafold.supervisor.instance.replicas.address import ReplicaError

INSTANCES = "instances"
DATABASE, RESTORED = "db.sqlite", "restoring/db.sqlite"
REBUILT = "rebuilding"

_NOTES = f".{DATABASE}-litestream"
_NOTE = re.compile(r"[0-9a-f]{16}-([0-9a-f]{16})\.ltx")
_COMPANIONS = ("-wal", "-shm", "-journal")
_LONGEST_SOCKET = 107 - len(".control")


class Home:
    def __init__(self, host: str, data_dir: str = ".") -> None:
        self.folder = os.path.abspath(os.path.join(data_dir, INSTANCES, host))
        self.database = os.path.join(self.folder, DATABASE)
        self.restored = os.path.join(self.folder, RESTORED)
        self.rebuilt = os.path.join(self.folder, REBUILT)
        """A store of its own, in which a new replica is made."""
        self._notes = os.path.join(self.folder, _NOTES, "ltx", "0")

    def make(self) -> None:
        for folder in (os.path.dirname(self.folder), self.folder):
            if not os.path.isdir(folder):
                os.makedirs(folder, 0o700, exist_ok=True)
                sync(os.path.dirname(folder))

    def has_database(self) -> bool:
        try:
            os.lstat(self.database)
        except FileNotFoundError:
            return False
        return True

    def create(self) -> None:
        """An empty database in WAL mode, so that Litestream can begin before the app."""
        import sqlite3

        if not self.has_database():
            self.clear_restored()
            try:
                with contextlib.closing(sqlite3.connect(self.restored)) as connection:
                    connection.execute("PRAGMA journal_mode = WAL")
            except sqlite3.Error as error:
                raise ReplicaError("storage_error", f"it can't be made: {error}") from None
            self.install()

    def clear_restored(self) -> None:
        self.make()
        remove_tree(os.path.dirname(self.restored))
        os.mkdir(os.path.dirname(self.restored), 0o700)

    def install(self) -> None:
        """Makes the restored file the local copy."""
        self.remove()
        os.chmod(self.restored, 0o600)  # SQLite and Litestream give their other files its mode.
        sync(self.restored)
        os.rename(self.restored, self.database)
        sync(self.folder)
        self.discard_restored()

    def discard_restored(self) -> None:
        remove_tree(os.path.dirname(self.restored))

    def discard_rebuilt(self) -> None:
        remove_tree(self.rebuilt)

    def notes(self) -> dict[int, str]:
        """Litestream's own files of the latest transactions that it has read, by their ids."""
        folder = self._notes
        try:
            matches = filter(None, map(_NOTE.fullmatch, os.listdir(folder)))
        except FileNotFoundError:
            return {}
        return {int(it[1], 16): os.path.join(folder, it[0]) for it in matches}

    def add_note(self, path: str) -> None:
        make_folders(self._notes)
        os.link(path, os.path.join(self._notes, os.path.basename(path)))
        sync(self._notes)

    def set_aside(self, name: str) -> None:
        """Keeps a local copy that is being replaced. The database goes last, and ends the job."""
        aside = os.path.join(self.folder, f"replaced-{name}")
        if self.has_database() and not os.path.lexists(os.path.join(aside, DATABASE)):
            os.makedirs(aside, 0o700, exist_ok=True)
            for suffix in (*_COMPANIONS, ""):
                with contextlib.suppress(FileNotFoundError):
                    os.rename(self.database + suffix, os.path.join(aside, DATABASE + suffix))
            sync(aside)

    def remove(self) -> None:
        """The database goes first: without its WAL it would pass for a whole, older one."""
        for suffix in ("", *_COMPANIONS):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.database + suffix)
                sync(self.folder)
        self.forget_replica()

    def forget_replica(self) -> None:
        remove_tree(os.path.join(self.folder, _NOTES))

    def socket(self, cycle: str) -> str:
        """Short enough for any program to bind, with `.control` added too."""
        near = os.path.join(self.folder, "app.sock")
        if len(os.fsencode(near)) <= _LONGEST_SOCKET:
            return near
        return f"/tmp/durafold-{hashlib.sha256(cycle.encode()).hexdigest()[:24]}/app.sock"

    def prepare_socket(self, cycle: str) -> str:
        path = self.socket(cycle)
        folder = os.path.dirname(path)
        if folder != self.folder:
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder, 0o700)
            if not _is_private(folder):
                raise ReplicaError("storage_error", f"{folder} is not this user's alone")
        return path

    def clear_socket(self, cycle: str) -> None:
        path = self.socket(cycle)
        if (folder := os.path.dirname(path)) == self.folder:
            for left in (path, f"{path}.control"):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(left)
        elif _is_private(folder):
            remove_tree(folder)


def _is_private(folder: str) -> bool:
    try:
        found = os.lstat(folder)
    except FileNotFoundError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o77
