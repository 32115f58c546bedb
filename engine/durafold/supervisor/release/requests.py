"""The requests about releases."""

from typing import Annotated

from msgspec import Meta, Struct

from durafold.supervisor.config.plan import NAME_PATTERN, Plan

LONGEST_REVISION = 200

_Id = Annotated[str, Meta(min_length=1, max_length=200)]
_Release = Annotated[str, Meta(pattern=NAME_PATTERN)]


class DeployRequest(Struct, tag_field="command", tag="deploy", forbid_unknown_fields=True):
    id: _Id
    path: Annotated[str, Meta(max_length=4096)]
    release: _Release | None = None
    revision: Annotated[str, Meta(min_length=1, max_length=LONGEST_REVISION)] | None = None
    plan: Plan | None = None
    """Private to the command, which reads the config itself."""

    def __post_init__(self) -> None:
        _require_plain(id=self.id, path=self.path, revision=self.revision or "")
        if not self.path.startswith("/"):
            raise ValueError("`path` has to be absolute")


class RollbackRequest(Struct, tag_field="command", tag="rollback", forbid_unknown_fields=True):
    id: _Id
    release: _Release | None = None

    def __post_init__(self) -> None:
        _require_plain(id=self.id)


def _require_plain(**fields: str) -> None:
    for name, text in fields.items():
        if not text.isprintable():
            raise ValueError(f"give `{name}` in plain characters")


Request = DeployRequest | RollbackRequest
