"""How Litestream is run for one instance. No exit status of its is taken as proof of anything."""

import contextlib
import json
import os
import re
import shutil
import socket
import struct
from typing import Any

import msgspec
import trio

from durafold.os import files
from durafold.supervisor.instance.replicas import address
from durafold.supervisor.instance.replicas.address import ReplicaError
from durafold.supervisor.instance.replicas.local import DATABASE, RESTORED, Home
from durafold.supervisor.instance.replicas.version import version_of
from durafold.supervisor.process import specs
from durafold.supervisor.process.specs import Spec

_SOCKET = "litestream.sock"  # Relative, as the folder's path may be too long for an address.
_vetted: set[tuple[str, float]] = set()

# If a request is the first to sync, or sets off a checkpoint, Litestream takes its read lock for as
# long as that request's timeout lasts, which is until the answer. SQLite then reuses the WAL
# unread. Only a negative timeout means none, and `litestream sync` refuses to send one.
_SYNC_BODY = json.dumps({"path": DATABASE, "wait": True, "timeout": -1}).encode()
_SYNC = b"POST /sync HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(_SYNC_BODY), _SYNC_BODY)
# A sync reads the database, and then uploads. Only the check named here has the first part reach
# for the store.
_LOCAL_ERROR = re.compile(r"db sync: (?!.*check database behind replica)")

_NOT_INHERITED = {
    # Litestream inherits the apps' variables, and its S3 client reads files that are theirs too.
    **dict.fromkeys(("AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_CA_BUNDLE", "LOG_LEVEL"), ""),
    **dict.fromkeys(("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "LITESTREAM_S3_ENDPOINT"), ""),
    **dict.fromkeys(("AWS_USE_FIPS_ENDPOINT", "AWS_USE_DUALSTACK_ENDPOINT"), ""),
    **dict.fromkeys(("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"), ""),
    **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull),
    "AWS_EC2_METADATA_DISABLED": "true",
}


class NotListening(ReplicaError):
    """Litestream is starting, or has just died."""


class CannotRead(ReplicaError):
    """Litestream failed at the database or at its own notes, before it had anything to upload."""


class _Synced(msgspec.Struct):
    txid: int = 0
    replicated_txid: int = 0
    error: str = ""


def keys_of(tools: str | None) -> dict[str, str]:
    """Those that `up` had, or else the owner's own."""
    found = specs.load(tools) if tools else None
    return (found and found.env) or address.keys_in(os.environ)


class Litestream:
    def __init__(self, tools: str | None, home: Home) -> None:
        found = specs.load(tools) if tools else None
        program = next(
            filter(None, map(shutil.which, [*(found.argv if found else ()), "litestream"])), ""
        )
        if not program:
            raise ReplicaError("no_litestream", address.NO_LITESTREAM)
        self._program = os.path.abspath(program)
        self._keys = keys_of(tools)
        self._home = home

    async def require_version(self) -> None:
        if (this := (self._program, os.stat(self._program).st_mtime)) not in _vetted:
            await trio.to_thread.run_sync(version_of, self._program, abandon_on_cancel=True)
            _vetted.add(this)

    def replicating(self, replica: dict[str, Any]) -> Spec:
        return self._spec(replica, "replicate")

    def snapshotting(self, replica: dict[str, Any]) -> Spec:
        """It replicates what there is, adds a snapshot of the whole database, and exits.

        It has no notes of earlier runs, and so goes on from the replica's latest transaction.
        """
        notes = os.path.join(self._home.rebuilt, "_notes")
        return self._spec(replica, "replicate", "-once", "-force-snapshot", notes=notes)

    def restoring(self, replica: dict[str, Any], txid: int) -> Spec:
        """With `-txid` it fails if that one is out of reach. Without, it gives what there is."""
        return self._spec(replica, "restore", "-txid", f"{txid:016x}", "-o", RESTORED, DATABASE)

    def _spec(self, replica: dict[str, Any], verb: str, *arguments: str, notes: str = "") -> Spec:
        config = {
            "logging": {"level": "warn"},
            "socket": {"enabled": True, "path": _SOCKET, "permissions": 0o600},
            "dbs": [
                {"path": DATABASE, "replica": replica, **({"meta-path": notes} if notes else {})}
            ],
        }
        file = f"{verb}.yml"
        data = json.dumps(config, ensure_ascii=False).encode()  # JSON is YAML.
        files.write_file(os.path.join(self._home.folder, file), data)
        env = {**_NOT_INHERITED, **(self._keys if "bucket" in replica else {})}
        # Version 0.5.10 reaches no S3 server at all while this is set. Go reads the other one.
        if bundle := os.environ.get("AWS_CA_BUNDLE"):
            env["SSL_CERT_FILE"] = bundle
        argv = [self._program, verb, "-config", file, "-no-expand-env", *arguments]
        return Spec(argv, self._home.folder, env)

    async def sync(self) -> int:
        """The database's newest transaction, once Litestream says that the replica has it.

        It asks over the control socket, whose answer is the same in every version.
        """
        body = (await self._ask(_SYNC)).partition(b"\r\n\r\n")[2]
        if not body:
            raise NotListening("replication_failed", "Litestream does not answer")
        try:
            synced = msgspec.json.decode(body, type=_Synced)
        except (msgspec.DecodeError, UnicodeError):
            synced = _Synced(error=body.decode(errors="replace"))
        if synced.error:
            kind = CannotRead if _LOCAL_ERROR.search(synced.error) else ReplicaError
            raise kind("replication_failed", self.complaint(synced.error))
        if not 0 < synced.txid <= synced.replicated_txid:
            raise ReplicaError(
                "replication_failed",
                f"Litestream has replicated {synced.replicated_txid} of {synced.txid} transactions",
            )
        return synced.replicated_txid

    def complaint(self, output: str) -> str:
        """Its last error, fit for the event log."""
        errors = re.findall(r'error="((?:[^"\\]|\\.)*)"', output) or output.strip().splitlines()
        return (
            f"Litestream says: {address.without(self._keys, errors[-1] if errors else 'nothing')}"
        )

    async def _ask(self, request: bytes) -> bytes:
        """Empty if nobody listens, or if the listener dies."""
        folder = os.open(self._home.folder, os.O_PATH)
        try:
            with trio.socket.socket(socket.AF_UNIX) as connection:
                await connection.connect(f"/proc/self/fd/{folder}/{_SOCKET}")
                stream = trio.SocketStream(connection)
                await stream.send_all(request)
                return b"".join([chunk async for chunk in stream])
        except (OSError, trio.BrokenResourceError):
            return b""
        finally:
            os.close(folder)


def reads_another_file(pid: int, database: str) -> bool:
    """Whether the database that this Litestream opened has been deleted, or renamed away."""
    opened = set()
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(f"/proc/{pid}/fd")):
            with contextlib.suppress(OSError):
                opened.add(os.readlink(entry.path))
    path = os.path.realpath(database)
    has_begun = not opened.isdisjoint((f"{path}-shm", f"{path}-shm (deleted)"))
    return f"{path} (deleted)" in opened or (has_begun and path not in opened)


# The one file in Litestream's format, LTX, that durafold writes itself.

_NO_PAGE_CHECKSUMS, _PAGE_SIZE, _WAL_HEADER_BYTES = 2, 4096, 32
_ISO_POLYNOMIAL, _ALL_BITS, _CHECKSUM_FLAG = 0xD8 << 56, (1 << 64) - 1, 1 << 63


def empty_transaction(txid: int) -> tuple[str, bytes]:
    """The name and content of a transaction that has no pages, and has read nothing of any WAL.

    Litestream numbers on from it, and begins with the whole database. A real one does not do for
    that: it holds an offset in a WAL, which Litestream fails on if the page size has changed.
    """
    header = struct.pack(
        ">4sIIIQQ16xQ44x", b"LTX1", _NO_PAGE_CHECKSUMS, _PAGE_SIZE, 0, txid, txid, _WAL_HEADER_BYTES
    )
    # The ends of the pages and of their index, the size of that index, and no database checksum.
    body = header + struct.pack(">6xxQ8x", 1)
    return f"{txid:016x}-{txid:016x}.ltx", body + (_crc64(body) | _CHECKSUM_FLAG).to_bytes(8)


def _crc64(data: bytes) -> int:
    crc = _ALL_BITS
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (_ISO_POLYNOMIAL if crc & 1 else 0)
    return crc ^ _ALL_BITS
