"""Checks parsed JSON against a schema. It runs no code.

A schema is a type or a union of types, a `range` of integers, a set of words, `[item]` for a list,
a tuple for a list of that length, a dict for an object, or one of the classes below.
"""

import contextlib
import json
import typing
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from qgemm.errors import Error

T = TypeVar("T")

COUNT, POSITIVE = range(2**63), range(1, 2**31)
_DAMAGE = ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError


class Nullable(NamedTuple):
    schema: Any


class Later(NamedTuple):
    """A key that older documents lack, and what they mean by that."""

    schema: Any
    default: Any


class Closed(dict[str, Any]):
    """An object in which an unknown key could change the result, and so is refused."""


def conform(value: Any, schema: Any, key: str = "") -> Any:
    """`value` with its lists as tuples, its defaults filled in, and only the schema's keys."""
    match schema:
        case Nullable():
            return None if value is None else conform(value, schema.schema, key)
        case Later():
            return conform(value, schema.schema, key)
        case dict():
            if isinstance(value, dict):
                return _conform_object(value, schema, key)
            needs = "an object"
        case list():
            if isinstance(value, list | tuple):
                return tuple(conform(item, schema[0], key) for item in value)
            needs = "a list"
        case tuple():
            if isinstance(value, list) and len(value) == len(schema):
                return tuple(conform(*pair, key) for pair in zip(value, schema, strict=True))
            needs = f"a list of {len(schema)}"
        case range():
            if type(value) is int and value in schema:
                return value
            needs = f"an integer from {schema[0]} to {schema[-1]}"
        case set():
            if isinstance(value, str) and value in schema:
                return value
            needs = f"one of {', '.join(sorted(schema))}"
        case _:
            if schema is float and type(value) is int:  # as JavaScript and jq write 3.0
                return float(value)
            if type(value) in (typing.get_args(schema) or (schema,)):
                return value
            needs = getattr(schema, "__name__", str(schema))
    raise ValueError(f"{key} is {value!r:.60}, where it needs {needs}")


def _conform_object(value: dict[str, Any], schema: dict[str, Any], key: str) -> dict[str, Any]:
    inside = f"{key}." if key else ""
    if isinstance(schema, Closed) and (unknown := value.keys() - schema.keys()):
        raise ValueError(f"{inside}{min(unknown)} is unknown; a later qgemm may have written it")
    for name, part in schema.items():
        if name not in value and not isinstance(part, Later):
            raise ValueError(f"{name!r} is missing" + f" from {key}" * bool(key))
    return {
        name: conform(value[name], part, inside + name) if name in value else part.default
        for name, part in schema.items()
    }


def record_of(value: Any, schema: Iterable[str], **converted: Any) -> dict[str, Any]:
    """The schema's keys, in its order: those in `converted`, and else `value`'s attributes."""
    return {key: converted[key] if key in converted else getattr(value, key) for key in schema}


def built(kind: Callable[..., T], record: dict[str, Any], **converted: Any) -> T:
    """Undoes `record_of`, for a record that conforms to its schema."""
    return kind(**record | converted)


def without_defaults(record: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    """Drops `Later` keys at their defaults, so that older releases can open the document."""
    defaults = {name: part.default for name, part in schema.items() if isinstance(part, Later)}
    return {name: x for name, x in record.items() if name not in defaults or x != defaults[name]}


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"{name!r} appears twice in one object")
    return record


def parse(text: str | bytes) -> Any:
    """Bytes may be UTF-8, 16 or 32, and either may start with a byte-order mark."""
    unmarked = text.removeprefix("\ufeff") if isinstance(text, str) else text
    return json.loads(unmarked, object_pairs_hook=_unique_keys)


def read_document(document: Any, name: str, latest: int, schema: dict[str, Any]) -> dict[str, Any]:
    """`conform`, for a whole document of a format and a version that this release knows."""
    if not isinstance(document, dict) or document.get("format") != name:
        raise ValueError(f'it lacks "format": "{name}"')
    if (version := conform(document, {"version": POSITIVE})["version"]) > latest:
        raise ValueError(f"its format version is {version}, and this qgemm reads up to {latest}")
    return conform(document, schema)


@contextlib.contextmanager
def refusing(error: type[Error], refusal: str) -> Iterator[None]:
    """Whatever a damaged document raises becomes `error`."""
    try:
        yield
    except _DAMAGE as damage:
        cause = f"{damage} is missing" if isinstance(damage, KeyError) else damage
        raise error(f"{refusal}: {cause}") from damage
