"""The base as a file: a header, a frame for each part, and one that lists the parts.

Each frame is checked by itself, from the base's salt, so a part of another base is noticed.
"""

import os

import msgspec
from msgspec import Raw

from durafold.core.errors import CorruptLog
from durafold.log.base import Base, BaseReplaced, FirstBase, Listed, Manifest, NewBase, WholeBase
from durafold.log.file import frames
from durafold.log.file.disk import opened, read_file, storage_error, write_all
from durafold.log.file.folder import BaseHeader, Folder, decode_frame

_HEADER_BYTES = 256
"""It is written last, into room that was left for it."""
_FLUSH_BYTES = 4 << 20
"""The log's own fsyncs would wait for a long one."""
_TABLE = b'{"table":'

_encode = msgspec.json.Encoder().encode


def write_base(folder: Folder, path: str, header: BaseHeader, base: NewBase) -> None:
    """`header` has a salt, and no place for the manifest yet."""
    disk, manifest, offset, synced = folder.disk, Manifest(base.makers), _HEADER_BYTES, 0
    with opened(disk, path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as fd:
        for part in base.parts:
            frame = frames.encode(b"%b%b}" % (_TABLE, bytes(part.table)), offset, header.salt)
            write_all(disk, fd, frame, offset)
            manifest.add(part, offset, len(frame))
            if (offset := offset + len(frame)) - synced > _FLUSH_BYTES:
                disk.flush(fd)
                synced = offset
        write_all(disk, fd, frames.encode(_encode(manifest), offset, header.salt), offset)
        head = _encode(msgspec.structs.replace(header, manifest=offset))
        write_all(
            disk, fd, frames.encode(head[:-1].ljust(_HEADER_BYTES - frames.OVERHEAD - 1) + b"}"), 0
        )
        disk.sync(fd)


def read_base(folder: Folder, header: BaseHeader) -> Base:
    path = folder.base_path

    def read(offset: int, size: int | None, seed: int) -> bytes:
        try:
            data = read_file(folder.disk, path, offset, size)
            is_sound = 0 < frames.sound_length(data, seed) == (size or len(data))
            if is_sound and header.manifest:
                is_sound = frames.last_start(data) == offset
            if not (is_sound and header.manifest) and (now := folder.base_header()) != header:
                raise BaseReplaced(now.seq + 1 if now else 1)
        except OSError as error:
            raise storage_error(error, f"read {path}") from error
        if not is_sound:
            raise CorruptLog(path, offset, "the base snapshot fails its checksum")
        return data

    def whole() -> dict[str, Raw]:
        data = read(0, None, frames.FIRST_SEED)
        if data.count(b"\n") != 2:
            raise CorruptLog(path, len(data), "the base snapshot fails its checksum")
        return decode_frame(path, data[data.index(b"\n") :], FirstBase).machines

    def manifest() -> Manifest:
        return decode_frame(path, read(header.manifest, None, header.salt), Manifest)

    def part(listed: Listed) -> Raw:
        return Raw(read(listed.place, listed.size, header.salt)[len(_TABLE) : -frames.OVERHEAD - 1])

    return Base(header.seq, manifest, part) if header.manifest else WholeBase(header.seq, whole)
