"""A Hypothesis strategy for a command class, which gives only values that can be stored."""

import datetime as dt
import functools
from typing import Any

from hypothesis import strategies as st
from msgspec import inspect as info

from durafold.core import shapes
from durafold.testing import samples

_LARGEST = 2**63 - 1
_LONGEST = 4


@functools.lru_cache(maxsize=1024)
def values_of(cls: type) -> st.SearchStrategy[Any]:
    return _any_of_type(shapes.type_of(cls), ())


def _of_type(node: Any, within: tuple[type, ...]) -> st.SearchStrategy[Any]:
    """The small samples come first: they are what shrinking ends at, and they often coincide."""
    few = samples.of_type(node, within)
    return st.sampled_from(few) | _any_of_type(node, within) if few else st.nothing()


def _any_of_type(node: Any, within: tuple[type, ...]) -> st.SearchStrategy[Any]:
    kind = type(node)
    if kind in samples.COLLECTIONS:
        items = st.lists(_of_type(node.item_type, within), **_sizes(node))
        least = node.min_length or 0
        return items.map(samples.COLLECTIONS[kind]).filter(lambda it: len(it) >= least)
    if kind in samples.RECORDS:
        fields = {it.name: _of_type(it.type, (*within, node.cls)) for it in node.fields}
        records = st.fixed_dictionaries(fields).map(functools.partial(samples.build, node.cls))
        return records.filter(lambda record: record is not None)
    match node:
        case info.Metadata():
            return _any_of_type(node.type, within)
        case info.IntType() | info.FloatType() if node.multiple_of is None:
            low = next((it for it in (node.ge, node.gt) if it is not None), -_LARGEST)
            high = next((it for it in (node.le, node.lt) if it is not None), _LARGEST)
            numbers: st.SearchStrategy[float] = (
                st.integers(int(low), int(high))
                if kind is info.IntType
                else st.floats(float(low), float(high))
            )
            return numbers.filter(functools.partial(samples.fits, node))
        case info.StrType():
            return st.text(st.characters(codec="utf-8"), **_sizes(node))
        case info.BytesType():
            return st.binary(**_sizes(node))
        case info.UUIDType():
            return st.uuids()
        case info.DateTimeType():
            return st.datetimes(timezones=st.just(None if node.tz is False else dt.UTC))
        case info.UnionType():
            return st.one_of([_of_type(member, within) for member in node.types])
        case info.TupleType():
            return st.tuples(*(_of_type(item, within) for item in node.item_types))
        case info.DictType():
            keys, values = _of_type(node.key_type, within), _of_type(node.value_type, within)
            return st.dictionaries(keys, values, **_sizes(node))
    return st.nothing()


def _sizes(node: Any) -> dict[str, Any]:
    least = node.min_length or 0
    most = least + _LONGEST if node.max_length is None else min(node.max_length, least + _LONGEST)
    return {"min_size": least, "max_size": most}
