"""A projection: a named fold over a log's events, checked when it is defined."""

import inspect
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, Generic, TypeVar

from durafold.core import notices
from durafold.core.errors import DefinitionError, Error, HistoryCompacted, UsageError
from durafold.core.forms import Form
from durafold.core.machine import AnyMachine
from durafold.core.messages import Record
from durafold.log.base import Base
from durafold.log.entry import Entry
from durafold.log.fold import Fold
from durafold.log.restore import from_base
from durafold.log.revisions import Lineage

T = TypeVar("T")


class ProjectionFailed(Error):
    """`fold`, `seed` or `erase` raised or gave what can't be kept, or `erase` is missing."""

    code = "projection_failed"
    _entry: Entry | None = None


class _Unseeded(HistoryCompacted):
    def __init__(self, name: str, first_kept: int) -> None:
        super().__init__(first_kept)
        self._name = name

    def __str__(self) -> str:
        return (
            f"projection {self._name!r} needs events before {self.first_kept}, which were "
            "compacted away: give it seed=, to start from the states that compaction left"
        )


class Projection(Generic[T]):
    """`fold` is given the result so far and each event of `machines`, and returns the next result.

    `result` is its type, and `result()` its initial value. With no `machines`, `fold` is given
    every event, undecoded. Raise `version` to have a kept result rebuilt. Where compaction has
    taken the first events, `seed` is given each instance's key and state in their place. `erase`
    is given each `Erased` event in place of `fold`; without it, an event that was erased before
    it was folded is an error.
    """

    def __init__(
        self,
        name: str,
        result: type[T],
        fold: Callable[[T, Record], T],
        machines: Iterable[AnyMachine] = (),
        *,
        version: int = 1,
        seed: Callable[[T, str, Any], T] | None = None,
        erase: Callable[[T, Record], T] | None = None,
    ) -> None:
        if not (isinstance(name, str) and name and name.isprintable()):
            raise DefinitionError(f"{name!r} can't name a projection: use printable text")
        problem = None
        if not callable(result):
            problem = f"its result must be a type, such as dict[str, int], not {result!r}"
        elif not _takes(fold, 2):
            problem = "fold must be a plain function of (result, record)"
        elif seed is not None and not _takes(seed, 3):
            problem = "seed must be a plain function of (result, key, state)"
        elif erase is not None and not _takes(erase, 2):
            problem = "erase must be a plain function of (result, record)"
        elif not isinstance(machines, Iterable):
            problem = "machines takes a list"
        elif type(version) is not int or version < 1:
            problem = f"version must be 1 or more, not {version!r}"
        if problem:
            raise DefinitionError(f"projection {name!r}: {problem}")
        self.name = name
        self.result = result
        self.fold = fold
        self.machines = tuple(machines)
        self.version = version
        self.seed = seed
        self.erase = erase
        try:
            self._names = Fold(self.machines).tables.keys()
        except Error as error:
            raise DefinitionError(f"projection {name!r}: {error}") from None

    def __repr__(self) -> str:
        return f"<Projection {self.name}>"

    @property
    def _edition(self) -> str:
        """Changes when a kept result is to be rebuilt."""
        return str(self.version)

    def _initial(self) -> T:
        try:
            return self.result()
        except Exception as error:
            raise UsageError(
                f"projection {self.name!r} has no initial result ({error}): "
                "give every field a default, or run it with the keeper that holds its result"
            ) from error

    def _wants(self, entry: Entry) -> bool:
        return not self.machines or entry.machine in self._names

    def _apply(self, result: T, entries: list[Entry], lineage: Lineage) -> T:
        decoding = Fold(self.machines, lineage=lineage)
        for entry in filter(self._wants, entries):
            record, fold = decoding.record(entry), self.fold
            if entry.type in notices.GONE and self.erase is not None:
                if entry.type == notices.PLACEHOLDER:
                    continue
                fold = self.erase
            elif entry.type == notices.PLACEHOLDER:
                raise ProjectionFailed(
                    f"projection {self.name!r} needs event {entry.seq}, of {entry.machine} "
                    f"{entry.key!r}, which has been erased: give it erase=, to go on without such "
                    "events and to be told of each erasure"
                )
            try:
                result = _returned(fold(result, record))
            except Exception as error:
                failure = self._failure(f"event {entry.seq} ({entry.type})", error)
                failure._entry = entry
                raise failure from error
        return result

    def _start(self, result: T, base: Base, lineage: Lineage) -> T:
        if self.machines and not set(base.machines) & self._names:
            return result  # None of the events that are gone were its own.
        if self.seed is None:
            raise _Unseeded(self.name, base.seq + 1)
        left = from_base(base, self.machines, lineage=lineage)
        for machine in self.machines:
            for key, state in left.states(machine).items():
                try:
                    result = _returned(self.seed(result, key, state))
                except Exception as error:
                    raise self._failure(f"the state of {machine.name} {key!r}", error) from error
        return result

    def _encode(self, result: T) -> bytes:
        try:
            data = self._form.dump(result)[0]
        except Exception as error:
            raise ProjectionFailed(
                f"the result of projection {self.name!r} can't be kept as JSON: {error}. "
                "Make fold's values match the result's type"
            ) from error
        return data

    def _decode(self, data: bytes) -> T:
        result: T = self._form.read(data)
        return result

    @cached_property
    def _form(self) -> Form:
        return Form(self.result)

    def _failure(self, subject: str, error: Exception) -> ProjectionFailed:
        return ProjectionFailed(
            f"projection {self.name!r} failed on {subject}: {type(error).__name__}: {error}"
        )


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # A built-in that does not tell.
        return True
    return not (inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function))


def _returned(result: T) -> T:
    if result is None:
        raise TypeError("it returned None: return the result, even if it was changed in place")
    return result
