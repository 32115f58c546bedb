"""The stored form of one type: JSON that gives the very value back, or an error with the field.

Nearly every value takes msgspec's encoder and decoder alone. The rest go by way of a tree of Python
values: those with marks (marks.py), those of an older version, those that hold a pydantic model,
and those whose fields in the JSON are not the fields of today's classes.
"""

import contextlib
from collections.abc import Callable
from datetime import tzinfo
from functools import cached_property, lru_cache
from typing import Any, Literal

import msgspec
from msgspec import Raw
from msgspec import inspect as info

from durafold.core import assembling, first_defaults, marks, models, shapes
from durafold.core.annotations import kind_of
from durafold.core.defaults import varies
from durafold.core.first_defaults import FirstDefaults, Recorded
from durafold.core.marks import MARKS, VALUE
from durafold.core.positions import Positions
from durafold.core.sameness import Difference, Path, difference, spell_path

_MARKED = f'"{MARKS}":'.encode()

_encode = msgspec.json.Encoder().encode
_parse = msgspec.json.Decoder().decode
_RECORDS = (info.StructType, info.DataclassType, info.TypedDictType, info.NamedTupleType)


class Inexact(Exception):
    """A value would not come back as it is. The message begins with the field's path."""


class Misfit(msgspec.ValidationError):
    """Stored JSON is sound, but reading it as this type would lose or invent something."""


def has_marks(data: Any) -> bool:
    """False is certain."""
    return _MARKED in bytes(data)


class Form:
    """`as_event` is as for `sameness.difference`. What it needs is worked out on first use.

    `recorded` are the first defaults of a log, in which this type has the name `place`.
    """

    def __init__(
        self, cls: Any, as_event: bool = False, place: str = "", recorded: Recorded | None = None
    ) -> None:
        self._place, self._recorded = place, recorded or {}
        self._cls = cls
        self._name = getattr(cls, "__name__", "it")
        self._as_event = as_event
        self._holds_model = models.in_use() and shapes.holds_model(self._root)
        self.decode: Callable[[Any], Any] = (
            self.read if self._holds_model else msgspec.json.Decoder(cls).decode
        )
        """Only for JSON that has just been encoded from this type."""

    @cached_property
    def _root(self) -> Any:
        return shapes.type_of(self._cls)

    @cached_property
    def first(self) -> FirstDefaults:
        return FirstDefaults(self._place, self._root, self._recorded)

    @cached_property
    def _positions(self) -> Positions:
        return Positions(self._place, self._root, self._recorded)

    @cached_property
    def _clash(self) -> str:
        return self._positions.clash if self._recorded else ""

    @property
    def unrecorded(self) -> dict[str, dict[str, bytes]]:
        """By place, what a log has yet to record of this type."""
        return {} if self._clash else self.first.unrecorded | self._positions.unrecorded

    def upcast_from(self, place: str) -> "Form":
        """For what was stored under that name. A record within it keeps its first defaults."""
        recorded = dict(self._recorded)
        for earlier, fields in self._recorded.items():
            if earlier.startswith(f"{place}."):
                present = self._place + earlier.removeprefix(place)
                recorded[present] = {**recorded.get(present, {}), **fields}
        return Form(self._cls, self._as_event, self._place, recorded)

    @cached_property
    def _changed(self) -> dict[int, dict[str, bytes]]:
        return self.first.changed if self._recorded else {}

    @cached_property
    def _has_marked_defaults(self) -> bool:
        defaults = (it for fields in self._changed.values() for it in fields.values())
        return any(map(first_defaults.has_marks, defaults))

    @cached_property
    def needs_tree(self) -> bool:
        """Whether no value may take the quick ways: with a model, a clash of positions, or a field
        that msgspec leaves out and that would be read as another default.

        It leaves out a dataclass's field that only the class has a value for, as after decoding
        JSON without it.
        """
        for node in shapes.walk(self._root) if self._changed else ():
            config = getattr(shapes.class_of(node), "__struct_config__", None)
            if config.omit_defaults if config else id(node) in self._changed:
                return True
        return self._holds_model or bool(self._clash)

    @cached_property
    def is_plain(self) -> Callable[[Any], bool]:
        """Whether a value is the same as a decoded copy that it is equal to."""
        from durafold.core.plainness import compile_test

        return compile_test(self._root, self._as_event)

    @cached_property
    def _holds_marks(self) -> bool:
        is_object = isinstance(self._root, info.StructType) and not self._root.array_like
        return is_object or type(self._root) is models.ModelType

    @cached_property
    def _varying(self) -> set[int]:
        """The ids of the fields whose default can't stand in for a value that was never stored."""
        fields = [it for node in shapes.walk(self._root) for it in getattr(node, "fields", ())]
        return {id(field) for field in fields if varies(field)}

    @cached_property
    def _has_hooks(self) -> bool:
        classes = [getattr(node, "cls", None) for node in shapes.walk(self._root)]
        hooks = ("__post_init__", "__attrs_post_init__")
        return any(hasattr(cls, hook) for cls in classes for hook in hooks) or any(
            getattr(cls, "__pydantic_post_init__", None) for cls in classes
        )

    @cached_property
    def read_quickly(self) -> Callable[[Any], Any]:
        """The value. It raises for all that `read` refuses, and may for more."""
        lenient = any(
            isinstance(node, (info.DataclassType, info.TypedDictType))
            or (isinstance(node, info.StructType) and not node.forbid_unknown_fields)
            for node in shapes.walk(self._root)
        )
        if self.needs_tree:
            return self.read
        if self._holds_marks and not (lenient or self._varying or self._has_hooks or self._changed):
            return self.decode
        decode, read = self.decode, self.read

        def read_unless_unchanged(data: Any) -> Any:
            value = decode(data)
            return value if Raw(_encode(value)) == data else read(data)

        return read_unless_unchanged

    def dump(self, value: Any) -> tuple[bytes, Any]:
        """The JSON, and the value that reading it gives."""
        if self._clash:
            raise Inexact(
                f"{self._name} has changed: {self._clash}. Undo that, or give {self._name} a "
                "higher version= and an Upcaster"
            )
        try:
            if not self.needs_tree:
                again = self.decode(data := _encode(value))
                same = (again == value and self.is_plain(value)) or not self._differ(value, again)
                if same and (self._holds_marks or _MARKED not in data):
                    return data, again
        except Exception:
            pass  # Marks may mend it. If not, the way below knows the field.
        try:
            tree, found = marks.detach(marks.Writer(self._as_event).write(value, self._root))
            if self._holds_marks:
                data = _encode({**tree, MARKS: found} if found else tree)
            elif found or _MARKED in (data := _encode(tree)):
                data = _encode({MARKS: found, VALUE: tree})
            again = self.read(data)
            changed = self._differ(value, again)
        except marks.Unwritable as error:
            raise Inexact(f"{spell_path(self._name, error.path)} {error.problem}") from None
        except Exception as error:
            raise Inexact(f"{self._name} would not be readable from the log: {error}") from None
        if changed:
            raise Inexact(f"{spell_path(self._name, changed.path)} {_how(changed)}")
        return data, again

    def check_type(self, value: Any) -> None:
        """Raises Inexact unless the value can be stored, at least as a look-alike."""
        try:
            self.decode(_encode(value))
        except (TypeError, msgspec.MsgspecError):
            self.dump(value)

    def _differ(self, given: Any, again: Any) -> Difference | None:
        return difference(given, again, self._as_event)

    def read(self, data: Any) -> Any:
        data = bytes(data) if type(data) is Raw else data
        if self.needs_tree:
            if self._holds_model and not (self._clash or self._has_hooks):
                with contextlib.suppress(Exception):  # The tree has the last word.
                    return self._read_models(data)
            return self.build(*self.parse(data))
        if _MARKED not in data:
            with contextlib.suppress(msgspec.ValidationError):  # The tree has the last word.
                value = self.decode(data)
                # The same bytes again show that no field was dropped and none filled in.
                if _encode(value) == data:
                    return value
        elif (value := self._read_zoned(data)) is not None:
            return value
        return self.build(*self.parse(data))

    @cached_property
    def _read_models(self) -> Callable[[Any], Any]:
        from durafold.core.quick_models import compile_reader

        return compile_reader(self._root, self._holds_marks)

    def _read_zoned(self, data: bytes) -> Any:
        """The usual marks, zones on the struct's own fields, in a fraction of the tree's time."""
        fields, found, tail = data.rpartition(b"," + _MARKED)
        if not found or not self._holds_marks or self._has_hooks:
            return None
        try:
            zones = _zones_in(tail)
            value = self.read(fields + b"}")
            for stored, zone, fold in zones:
                name = value.__struct_fields__[value.__struct_encode_fields__.index(stored)]
                moment = getattr(value, name).replace(tzinfo=zone, fold=fold)
                msgspec.structs.force_setattr(value, name, moment)
        except Exception:
            return None  # Other marks, or a fault that the tree will name.
        return value

    def parse(self, data: Any) -> tuple[Any, bool]:
        """The tree, with its marks on it, and whether there are any."""
        tree = _parse(data)
        if type(tree) is not dict or MARKS not in tree:
            return tree, False
        if not self._holds_marks and tree.keys() != {MARKS, VALUE}:
            return tree, False
        found = tree.pop(MARKS)
        return marks.attach(tree if self._holds_marks else tree[VALUE], found), True

    def build(self, tree: Any, marked: bool) -> Any:
        if self._clash:
            raise Misfit(self._clash)

        def once() -> Any:
            fitted = self._fit(tree, self._root, ())
            if self._holds_model:
                value = assembling.assemble(fitted, self._root, self._name)
                return marks.refit(tree, value, {}) if marked or self._changed else value
            if not (marked or self._has_marked_defaults):
                return self.decode(_encode(fitted))
            return marks.refit(tree, msgspec.convert(fitted, self._cls, str_keys=True), {})

        value = once()
        if self._has_hooks and (changed := self._differ(value, once())):
            place = spell_path(self._name, changed.path)
            hook = "model_post_init or a default_factory" if self._holds_model else "__post_init__"
            raise Misfit(f"{place} gets another value from {hook} each time it is read")
        return value

    def _fit(self, tree: Any, node: Any, path: Path) -> Any:
        """The tree as msgspec takes it. A wrong type is left for msgspec to report."""
        if not isinstance(tree, (dict, list)):
            return marks.leaf(tree, node) if isinstance(tree, marks.Marked) else tree
        node = shapes.member_for(node, tree)
        if isinstance(node, _RECORDS):
            return self._fit_record(tree, node, path)
        if isinstance(tree, list):
            return [
                self._fit(it, shapes.item_type(node, index), (*path, [index]))
                for index, it in enumerate(tree)
            ]
        keys, values = (getattr(node, it, shapes.ANY) for it in ("key_type", "value_type"))
        return {
            self._fit(key, keys, path): self._fit(it, values, (*path, [str(key)]))
            for key, it in tree.items()
        }

    def _fit_record(self, tree: Any, node: Any, path: Path) -> Any:
        fields = {field.encode_name: field for field in node.fields}
        tags = [node.tag_field] if getattr(node, "tag", None) is not None else []
        given = tree
        if type(node) is models.ModelType:
            tags = [models.CLASS, models.EXTRA, assembling.UNSET]
            kind, *unset = getattr(tree, "mark", None) or [None]
            missing = [it for it in fields if it not in tree]
            # Only the first time, since first defaults are added to the tree below.
            tree.setdefault(assembling.UNSET, [*missing, *unset] if kind == "unset" else missing)
        if isinstance(tree, list):
            names = [*tags, *fields, *self.first.foreign.get(id(node), ())]
            if len(tree) > len(names):
                place = spell_path(self._name, path)
                raise Misfit(f"{place} has {len(tree)} stored items, and takes {len(names)}")
            given = dict(zip(names, tree, strict=False))
        fitted = {}
        # With one of its own missing as well, a field that the class lacks may have been renamed.
        whole = fields.keys() <= given.keys()
        for name, it in given.items():
            if field := fields.pop(name, None):
                fitted[name] = self._fit(it, field.type, (*path, field.name))
            elif name in tags:
                fitted[name] = self._fit(it, shapes.ANY, path)
            elif not (whole and self.first.is_spare(node, name, it)):
                place = spell_path(self._name, path)
                raise Misfit(f"{place} was stored with the unknown field `{name}`")
        changed = self._changed.get(id(node), {})
        for name, field in fields.items():
            if name in changed:
                _append(tree, name, default := first_defaults.tree_of(changed[name]))
                fitted[name] = self._fit(default, field.type, (*path, field.name))
            elif changed and isinstance(tree, list) and field.default is not msgspec.NODEFAULT:
                fitted[name] = msgspec.to_builtins(field.default)  # It keeps the next in its place.
                _append(tree, name, fitted[name])
            elif id(field) in self._varying:
                place = spell_path(self._name, (*path, field.name))
                raise Misfit(
                    f"{place} was not stored, and its default_factory may give another value "
                    "each time"
                )
        return list(fitted.values()) if isinstance(tree, list) else fitted


def _append(record: Any, name: str, default: Any) -> None:
    """To the tree, where `marks.refit` finds the default's marks."""
    if isinstance(record, list):
        record.append(default)
    else:
        record[name] = default


@lru_cache(maxsize=1024)
def _zones_in(tail: bytes) -> list[tuple[str, tzinfo, int]]:
    from zoneinfo import ZoneInfo

    found = msgspec.json.decode(tail[:-1], type=list[tuple[tuple[str], Literal["zone"], int, str]])
    return [(name, ZoneInfo(key), fold) for (name,), _, fold, key in found]


def _how(changed: Difference) -> str:
    given, again = changed.given, changed.again
    if changed.is_private:
        return (
            "is private, so it is not stored, and would come back from the log changed: make it a "
            "field or a property"
        )
    if type(given) is not type(again):
        return (
            f"holds {kind_of(given)} that would come back from the log as {kind_of(again)}: "
            "make the value match the annotation"
        )
    if isinstance(given, (dict, list, tuple, set, frozenset)):
        return (
            f"holds {kind_of(given)} whose contents would come back from the log changed: "
            "annotate them exactly, or a tuple returns as a list, and a key or a date as text"
        )
    return f"holds {kind_of(given)} that would come back from the log as another one"
