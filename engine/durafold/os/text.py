"""How the bytes of a file that somebody saved become text."""

import webencodings


def decode(data: bytes, errors: str = "strict") -> str:
    """UTF-8, or UTF-16 with a byte order mark. The mark is dropped, and line endings are kept."""
    text: str = webencodings.decode(data, "utf-8", errors)[0]
    return text
