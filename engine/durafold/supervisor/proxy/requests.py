"""The request that turns maintenance mode on and off. It does not read the config's page."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

MOST_PAGE_BYTES = 256 << 10
MOST_NAMES = 256
LONGEST_RETRY_AFTER = 7 * 86400
RETRY_AFTER = 60

PageType = Literal["html", "json", "txt"]
_Word = Annotated[str, Meta(min_length=1, max_length=200)]


class MaintenanceRequest(
    Struct, tag_field="command", tag="maintenance", forbid_unknown_fields=True
):
    on: bool
    names: Annotated[tuple[_Word, ...], Meta(max_length=MOST_NAMES)] = ()
    """Of proxied processes, or the hosts of instances. With none, it is about all requests."""
    retry_after: Annotated[int, Meta(ge=1, le=LONGEST_RETRY_AFTER)] = RETRY_AFTER
    page: str | None = None
    page_type: PageType = "html"
    id: _Word | None = None
