"""The one file in Litestream's format, LTX, that durafold writes itself."""

import struct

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
