"""A machine and a flow whose values are pydantic models."""

from decimal import Decimal
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator

from durafold import Attempt, Command, Effect, Event, Machine, State, replace
from durafold.flows import Run, flow, step


class Card(BaseModel):
    kind: Literal["card"] = "card"
    last_four: str = Field(alias="lastFour")


class Invoice(BaseModel):
    kind: Literal["invoice"] = "invoice"
    days: int = Field(30, ge=7)


class Order(BaseModel):
    customer: str
    payment: Card | Invoice = Invoice()
    total: Decimal = Decimal("0.00")
    tags: list[str] = []

    @field_validator("customer")
    @classmethod
    def titled(cls, name):
        return f"Dr {name}"


class Login(BaseModel):
    model_config = ConfigDict(frozen=True)
    password: SecretStr


class Shop(State):
    order: Order | None = None
    posted: bool = False


class Place(Command):
    order: Order
    login: Login | None = None


class ConfirmPosted(Command):
    pass


class Placed(Event):
    order: Order


class Posted(Event):
    pass


class Post(Effect):
    order: Order
    body: dict[str, list[str]]


def decide(state, command: Place | ConfirmPosted, ctx):
    if isinstance(command, ConfirmPosted):
        return [Posted()] if state.order and not state.posted else []
    return [] if state.order else [Placed(command.order)]


def evolve(state, event: Placed | Posted):
    if isinstance(event, Posted):
        return replace(state, posted=True)
    return Shop(event.order)


def pending(state) -> list[Post]:
    return [Post(state.order, {"to": ["ada"]})] if state.order and not state.posted else []


shop = Machine("shop", Shop, decide, evolve, pending, index=("order.customer",))


@step
def pay(attempt: Attempt, order: Order) -> Card | Invoice:
    return order.payment


@flow
async def purchase(run: Run, order: Order) -> list[Card | Invoice]:
    return [await pay(order), await pay(order.model_copy(update={"payment": Invoice(days=9)}))]
