"""A folder and an S3 bucket, as the same few operations on named objects. All of them block."""

import contextlib
import functools
import importlib.util
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from durafold.os import files
from durafold.os.files import replace, sync
from durafold.supervisor.instance.replicas import address
from durafold.supervisor.instance.replicas.address import S3, ReplicaError

if TYPE_CHECKING:
    from obstore.store import S3Store

_CHUNK_BYTES = 8 << 20
_DELETIONS_AT_ONCE = 1000
_SWITCHED_OFF = (
    *("request_payer", "s3_express", "skip_signature"),
    *("unsigned_payload", "virtual_hosted_style_request"),
)


class Store(Protocol):
    """Every failure is a `ReplicaError`. A prefix has no '/' at its end."""

    def list(self, prefix: str) -> dict[str, int]:
        """The size of each object, by its name below the prefix."""

    def read(self, name: str, size: int) -> Iterator[bytes]: ...

    def write(self, name: str, chunks: Iterable[bytes], size: int) -> None:
        """Whole or not at all, and durably."""

    def delete(self, prefix: str, names: Iterable[str]) -> None: ...

    def flush(self, prefix: str) -> None:
        """Makes the names that another program has put there outlast a power cut."""

    def level(self, number: int) -> str:
        """Where Litestream keeps the files of a compaction level, in this kind of store."""

    def for_litestream(self, prefix: str) -> dict[str, Any]: ...


def open_store(url: str, keys: Mapping[str, str]) -> Store:
    if url.startswith(address.SCHEME):
        return Bucket(address.parse(url), keys)
    return Folder(url)


class Folder:
    def __init__(self, root: str) -> None:
        self._root = root

    @contextlib.contextmanager
    def _doing(self, what: str, name: str) -> Iterator[str]:
        path = os.path.join(self._root, name)
        try:
            yield path
        except OSError as error:
            raise ReplicaError(
                "replica_error", f"{path} can't be {what}: {error.strerror}"
            ) from None

    def list(self, prefix: str) -> dict[str, int]:
        with self._doing("listed", prefix) as path:
            try:
                os.stat(path)
            except FileNotFoundError:
                while not os.path.lexists(path):
                    path = os.path.dirname(path)
                os.stat(path)  # A link to a disk that is not there is not an empty folder.
                return {}
            return dict(_files(path, ""))

    def read(self, name: str, size: int) -> Iterator[bytes]:
        with self._doing("read", name) as path, open(path, "rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk

    def write(self, name: str, chunks: Iterable[bytes], size: int) -> None:
        with self._doing("written", name) as path:
            files.make_folders(os.path.dirname(path))
            replace(path, f"{path}.tmp", chunks)
            self._sync_upwards(os.path.dirname(path))

    def delete(self, prefix: str, names: Iterable[str]) -> None:
        with self._doing("deleted", prefix) as path:
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(os.path.join(path, name))
            for folder, _, _ in os.walk(path, topdown=False):
                sync(folder)
                with contextlib.suppress(OSError):
                    os.rmdir(folder)

    def flush(self, prefix: str) -> None:
        with self._doing("synced", prefix) as path:
            for folder, _, _ in os.walk(path):
                sync(folder)
            self._sync_upwards(os.path.dirname(path))

    def _sync_upwards(self, folder: str) -> None:
        while len(folder) >= len(self._root) and folder != "/":
            sync(folder)
            folder = os.path.dirname(folder)
        with contextlib.suppress(PermissionError):  # It is above the store, and may not be ours.
            sync(folder)

    def level(self, number: int) -> str:
        return f"ltx/{number}"

    def for_litestream(self, prefix: str) -> dict[str, Any]:
        return {"type": "file", "path": os.path.join(self._root, prefix)}


def _files(folder: str, above: str) -> Iterator[tuple[str, int]]:
    for entry in list(os.scandir(folder)):
        if entry.is_dir():
            yield from _files(entry.path, f"{above}{entry.name}/")
            continue
        try:
            yield above + entry.name, entry.stat().st_size
        except FileNotFoundError:  # Litestream has just renamed it, or compacted it away.
            if os.path.lexists(entry.path):
                raise


class Bucket:
    def __init__(self, at: S3, keys: Mapping[str, str]) -> None:
        if not keys:
            raise ReplicaError("no_keys", address.NO_KEYS)
        if not importlib.util.find_spec("obstore"):
            raise ReplicaError("no_obstore", address.NO_OBSTORE)
        self._at, self._keys = at, keys

    @property
    def _store(self) -> "S3Store":
        return _client(self._at._replace(prefix=""), **self._keys)

    @contextlib.contextmanager
    def _doing(self, what: str, name: str) -> Iterator[str]:
        from obstore.exceptions import BaseError

        path = self._at.path(name)
        try:
            yield path
        except (BaseError, OSError, ValueError) as error:
            text = str(error).partition("Debug source")[0]
            code = re.search(r"<Code>(\w+)</Code>", text)
            why = address.without(self._keys, code[1] if code else text.rpartition(" - ")[2])
            raise ReplicaError(
                "replica_error", f"s3://{self._at.bucket}/{path} can't be {what}: {why}"
            ) from None

    def list(self, prefix: str) -> dict[str, int]:
        with self._doing("listed", prefix) as path:
            found = self._store.list(f"{path}/").collect()
        # Some servers list the folder itself.
        return {it["path"][len(path) + 1 :]: it["size"] for it in found if it["path"] != path}

    def read(self, name: str, size: int) -> Iterator[bytes]:
        for start in range(0, size, _CHUNK_BYTES):
            with self._doing("read", name) as path:
                end = min(start + _CHUNK_BYTES, size)
                chunk = bytes(self._store.get_range(path, start=start, end=end))
            yield chunk

    def write(self, name: str, chunks: Iterable[bytes], size: int) -> None:
        import obstore

        with self._doing("written", name) as path:
            if size <= _CHUNK_BYTES:
                self._store.put(path, b"".join(chunks), use_multipart=False)
                return
            # Not `put`, which would draw the chunks from inside its own event loop, where a
            # read from S3 panics. No `with`, which would complete an upload that has failed.
            writer = obstore.open_writer(self._store, path, max_concurrency=2)
            for chunk in chunks:
                writer.write(chunk)
            writer.close()

    def delete(self, prefix: str, names: Iterable[str]) -> None:
        with self._doing("deleted", prefix) as path:
            paths = [f"{path}/{name}" for name in names]
            for start in range(0, len(paths), _DELETIONS_AT_ONCE):
                self._store.delete(paths[start : start + _DELETIONS_AT_ONCE])

    def flush(self, prefix: str) -> None:
        pass

    def level(self, number: int) -> str:
        return f"{number:04x}"

    def for_litestream(self, prefix: str) -> dict[str, Any]:
        at = self._at
        replica = {"type": "s3", "bucket": at.bucket, "path": at.path(prefix), "region": at.region}
        own = {"endpoint": at.endpoint, "force-path-style": True}
        return {**replica, **own} if at.endpoint else replica


@functools.lru_cache(maxsize=16)
def _client(at: S3, **keys: str) -> "S3Store":
    """Making one reads every certificate of the system.

    obstore takes whatever it is not told from the AWS variables, which are the apps'. So it is told
    the defaults too, and only a credential provider can tell it that there is no session token.
    """
    from obstore.store import S3Store

    domain = "amazonaws.com.cn" if at.region.startswith("cn-") else "amazonaws.com"
    endpoint = at.endpoint or f"https://s3.{at.region}.{domain}"
    credential = {
        "access_key_id": keys["AWS_ACCESS_KEY_ID"],
        "secret_access_key": keys["AWS_SECRET_ACCESS_KEY"],
        "token": keys["AWS_SESSION_TOKEN"] or None,
        "expires_at": None,
    }
    options: dict[str, Any] = {
        "region": at.region,
        "endpoint": endpoint,
        "aws_endpoint_url_s3": endpoint,
        "credential_provider": lambda: credential,
        **dict.fromkeys(_SWITCHED_OFF, False),
        "disable_bulk_delete": True,  # Not every store has it.
        "client_options": {"allow_http": endpoint.startswith("http:")},
        "retry_config": {"max_retries": 3},
    }
    return S3Store(at.bucket, **options)
