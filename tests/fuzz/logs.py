"""Segments, the watermark, the base, the table and exports."""

import contextlib
import io
import json
import re
import struct
from zlib import crc32

from durafold import CorruptLog, Error
from durafold.log.file import frames
from durafold.log.file.folder import Folder
from durafold.log.file.reader import FileSource
from durafold.log.file.store import FileStore
from durafold.log.transfer import Export, Import
from durafold.testing.disk import Drive, SimulatedDisk
from tests.fuzz.target import JSON_WORDS, pieces, target
from tests.support.hosts import ROOT, Writer, read_lines

COMMITS = [("a",), ("b", "c"), ("d\x7f\x9bé",), ("e", "f"), ("g",)]
PREFIXES = [sum(COMMITS[:count], ()) for count in range(1, len(COMMITS) + 1)]
WATERMARK = f"{ROOT}/log/watermark"
CHECK = re.compile(rb',"check":"[0-9a-f]+"\}$', re.MULTILINE)


def ignore(done, total):
    pass


def record():
    """A log with a base, a table and several segments."""
    drive = Drive()
    with Writer(SimulatedDisk(drive), segment_bytes=400) as writer:
        for number, lines in enumerate(COMMITS):
            writer.write(*lines)
            if number == 0:
                writer.compact()
            if number == 2:
                writer.save()
    return drive


def exported(drive):
    return b"".join(Export(FileSource(Folder(SimulatedDisk(drive), ROOT))).pieces(ignore))


def imported(data):
    drive, given = Drive(), Import(io.BytesIO(data), "the file")
    store = FileStore(Folder(SimulatedDisk(drive), ROOT), lambda: "id", 400)
    with contextlib.closing(store):
        store.load(given.header.log, given.base, given.chunks(ignore), given.revisions)
    return drive


LOG = record()
FILES = {path: bytes(file.data) for path, file in sorted(LOG.files()) if file.data}
PATHS = list(FILES)
EXPORT = exported(LOG)


@target([b'a","check":"' + b"0" * 24 + b'"}\n', b'{"next":1}', b"\0\x7f\\u007f"], JSON_WORDS)
def log_round_trip():
    """Any text comes back from the log and from its export, also text that looks like framing."""

    def check(data):
        drive, lines = Drive(), [it.decode(errors="replace") for it in pieces(data, 4)] or [""]
        with Writer(SimulatedDisk(drive), segment_bytes=300) as writer:
            for line in lines:
                writer.write(line)
            writer.save()
        export = exported(drive)
        assert not re.search("[\x7f-\x9f]", export.decode())
        for each in (drive, imported(export)):
            assert read_lines(SimulatedDisk(each), use_table=True) == tuple(lines)

    yield check


EDIT = struct.Struct("BBHH")


@target([EDIT.pack(file, kind, 150, 40) for file in range(len(PATHS)) for kind in range(6)])
def log_damage():
    """Damage is refused, or harmless. Only without the watermark may the last commits be lost."""

    def check(data):
        drive = LOG.clone()
        for start in range(0, min(len(data), 4 * EDIT.size) - EDIT.size + 1, EDIT.size):
            number, kind, place, amount = EDIT.unpack_from(data, start)
            held, other = drive.find(PATHS[number % len(PATHS)]).data, PATHS[amount % len(PATHS)]
            place, size = place % (len(held) + 1), amount % 512
            match kind % 6:
                case 0:
                    held[place : place + 1] = bytes([amount % 256])
                case 1:
                    held[place : place + size] = bytes(size)
                case 2:
                    del held[place:]
                case 3:
                    del held[place : place + size]
                case 4:
                    held[place:place] = held[max(place - size, 0) : place]
                case 5:
                    held[place:] = FILES[other][place:]
        if len(data) % 2:
            drive.find(WATERMARK).data.clear()
        vouched = drive.find(WATERMARK).data.startswith(FILES[WATERMARK])
        before = {path: bytes(file.data) for path, file in drive.files()}
        try:
            lines = read_lines(SimulatedDisk(drive))
        except CorruptLog as damage:
            assert damage.file in FILES
            lines = None
        else:
            assert lines in (PREFIXES[-1:] if vouched else PREFIXES)
            assert read_lines(SimulatedDisk(drive), use_table=True) == lines
        assert {path: file.data for path, file in drive.files()} == before
        if lines:
            with Writer(SimulatedDisk(drive)) as writer:
                writer.write("z")
            assert read_lines(SimulatedDisk(drive), use_table=True) == (*lines, "z")

    yield check


def _unsealed(data):
    return CHECK.sub(b"}", data.rstrip(b"\0"))


def _sealed(text, salt):
    """Each line as a sound frame."""
    data = b""
    for line in filter(None, text.split(b"\n")):
        seed = frames.seed_after(data) if data else frames.FIRST_SEED
        data += frames.encode(line, len(data), seed, salt if data else 0)
    return data


@target([bytes([n]) + _unsealed(it) for n, it in enumerate(FILES.values())], JSON_WORDS)
def log_content():
    """Whatever sound frames hold, reading them ends in a state or in one of durafold's errors."""

    def check(data):
        drive, path = LOG.clone(), PATHS[sum(data[:1]) % len(PATHS)]
        salt = re.search(rb'"salt":(\d+)', FILES[path])
        drive.find(path).data[:] = _sealed(data[1:], int(salt[1]) if salt else 0)
        if path != WATERMARK:
            drive.find(WATERMARK).data.clear()
        try:
            read_lines(SimulatedDisk(drive), use_table=True)
        except Error as error:
            assert "/table/" not in path, f"a cache has cost the log: {error}"

    yield check


@target([EXPORT, EXPORT.replace(b"\n", b"\r\n")], JSON_WORDS)
def export_damage():
    """An export is refused with a cause, or gives exactly the log that it was made of."""

    def check(data):
        try:
            drive = imported(data)
        except Error as error:
            assert error.code == "bad_export" and "the file" in str(error)
        else:
            assert exported(drive) == EXPORT

    yield check


@target([_unsealed(EXPORT), _unsealed(EXPORT).replace(b'"seq":4', b'"seq":9')], JSON_WORDS)
def export_content():
    """What passes its checksums is refused, or makes a log that can be read and exported again."""

    def check(data):
        sealed, crc = b"", 0
        for line in filter(None, data.split(b"\n")):
            crc = crc32(line[:-1], crc)
            sealed += b'%b,"check":"%08x"}\n' % (line[:-1], crc)
        try:
            drive = imported(sealed)
        except Error as error:
            assert error.code in ("bad_export", "unsupported_format")
            return
        again = exported(drive)
        header, *lines = again.splitlines()
        numbers = [int(it[1]) for line in lines if (it := re.match(rb'{"seq":(-?\d+)', line))]
        span = json.loads(header)
        assert numbers == list(range(span["first_seq"], span["last_seq"] + 1))
        assert exported(imported(again)) == again
        with contextlib.suppress(Error):
            read_lines(SimulatedDisk(drive))

    yield check
