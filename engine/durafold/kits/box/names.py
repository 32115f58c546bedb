"""Owners' names, and the stable names of their boxes.

A name is PREFIX-INSTALLATION-SLUG-OWNER, where INSTALLATION is a hash of the log's id and OWNER a
hash of the owner. A box whose create was never answered still has the provider's default name.
"""

import hashlib
import re
import unicodedata

from durafold import LimitExceeded, UsageError
from durafold.toolkit import check_name

PREFIX = "durafold"
OWNER_CHARACTERS = 1000


def check_owner(owner: object) -> str:
    if isinstance(owner, str) and len(owner) > OWNER_CHARACTERS:
        raise LimitExceeded(
            f"an owner has {len(owner):,} characters, and the limit is {OWNER_CHARACTERS:,}"
        )
    return check_name("an owner", owner)


def check_prefix(prefix: object) -> str:
    if not (isinstance(prefix, str) and re.fullmatch(r"[a-z0-9][a-z0-9-]{0,31}", prefix)):
        raise UsageError(f"a prefix is 1 to 32 small letters, digits or '-', not {prefix!r}")
    return prefix


def box_name(prefix: str, installation: str, owner: str) -> str:
    """The slug is for people. The hashes tell installations, and owners with one slug, apart."""
    letters = unicodedata.normalize("NFKD", owner).encode("ascii", "ignore").decode().lower()
    slug = "-".join(re.findall(r"[a-z0-9]+", letters))[:32].rstrip("-") or "owner"
    return f"{prefix}-{_digest(installation)}-{slug}-{_digest(owner)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
