"""Rates, and the reasons why handlers hold effects back, as notes in locks/. Nothing is synced."""

import contextlib
import errno
import hashlib
from collections.abc import Mapping

import msgspec

from durafold.log.file.disk import read_file, storage_error
from durafold.log.file.folder import Folder
from durafold.log.file.locks import take_claim
from durafold.log.rates import Asking, Grant, Use, grant

_decode_uses = msgspec.json.Decoder(list[Use]).decode
_decode_reason = msgspec.json.Decoder(tuple[str, str, str, int]).decode


def _file(kind: str, *name: str) -> str:
    return f"{kind}-{hashlib.sha256(msgspec.json.encode(name)).hexdigest()[:32]}"


def take_starts(folder: Folder, asking: Asking, now: int) -> Grant | None:
    if (claim := take_claim(folder, _file("rate", asking.name))) is None:
        return None
    try:
        try:
            before = _decode_uses(claim.note() or b"[]")
        except msgspec.DecodeError:  # It is not known how many have started.
            before = [Use(now + asking.span, asking.span, asking.limit)]
        uses, granted = grant(before, asking, now)
        if (note := msgspec.json.encode(uses)) != claim.note():
            claim.leave(note, True)
            if claim.note() != note:
                raise storage_error(OSError(errno.EIO, "it was not stored"), "count an attempt")
        return granted
    finally:
        claim.release()


def note_held_back(folder: Folder, reasons: Mapping[tuple[str, str], str], until: int) -> None:
    for kind, reason in reasons.items():
        if (claim := take_claim(folder, _file("held", *kind))) is not None:
            claim.leave(msgspec.json.encode((*kind, reason, until)), True)
            claim.release()


def held_back(folder: Folder, now: int) -> dict[tuple[str, str], str]:
    found = {}
    for name in [it for it in folder.disk.list(folder.locks) if it.startswith("held-")]:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            note = read_file(folder.disk, f"{folder.locks}/{name}").partition(b"\n")[0]
            machine, effect, reason, until = _decode_reason(note)
            if until > now:
                found[machine, effect] = reason
    return found
