"""What a user, or the other end of a move, may ask about an instance."""

from typing import Annotated, Any

from msgspec import Meta, Struct

_Host = Annotated[str, Meta(max_length=300)]
_MoveId = Annotated[str, Meta(pattern=r"^[0-9a-f-]{8,64}\Z")]
_Id = Annotated[str, Meta(min_length=1, max_length=200)]


class _Request(Struct, tag_field="command", forbid_unknown_fields=True):
    pass


class ListRequest(_Request, tag="instance.list"):
    pass


class AddRequest(_Request, tag="instance.add"):
    host: _Host
    settings: dict[str, Any]
    replace: bool = False
    id: _Id | None = None


class RemoveRequest(_Request, tag="instance.remove"):
    host: _Host
    force: bool = False
    id: _Id | None = None


class WakeRequest(_Request, tag="instance.wake"):
    host: _Host
    force: bool = False


class ParkRequest(_Request, tag="instance.park"):
    host: _Host


class MoveRequest(_Request, tag="instance.move"):
    host: _Host
    to: Annotated[str, Meta(pattern=r"^/[^\x00]*\Z", max_length=4096)]
    id: _MoveId | None = None
    replace: bool = False


class CancelRequest(_Request, tag="instance.cancel"):
    host: _Host


class ExpectRequest(_Request, tag="instance.expect"):
    host: _Host
    move: _MoveId
    store: Annotated[str, Meta(max_length=4096)]
    replace: bool


class ArriveRequest(_Request, tag="instance.arrive"):
    host: _Host
    move: _MoveId
    txid: Annotated[int, Meta(ge=1, le=(1 << 63) - 1)]


class WithdrawRequest(_Request, tag="instance.withdraw"):
    host: _Host
    move: _MoveId


Request = (ListRequest | WakeRequest | ParkRequest | MoveRequest | CancelRequest) | (
    AddRequest | RemoveRequest | ExpectRequest | ArriveRequest | WithdrawRequest
)
