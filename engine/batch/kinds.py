"""The type of a table's column: the narrowest that holds all its values exactly."""

import datetime
import functools
from typing import NamedTuple

import numpy as np


class Kind(NamedTuple):
    name: str
    is_list: bool = False


UNKNOWN = Kind("unknown")  # it has no value yet
TEXT = Kind("text")
BOOL = Kind("bool")
INT = Kind("int")  # that a float holds too
LONG = Kind("long")
FLOAT = Kind("float")
BYTES = Kind("bytes")
DATE = Kind("date")
DATETIME = Kind("datetime")
INSTANT = Kind("instant")  # a datetime with a time zone
TIME = Kind("time")
DURATION = Kind("duration")
VECTOR = Kind("vector")
OTHER = Kind("other")  # mixed or nested. A format with types has it as text

_BY_TYPE = {
    str: TEXT,
    bool: BOOL,
    float: FLOAT,
    bytes: BYTES,
    datetime.date: DATE,
    datetime.timedelta: DURATION,
    np.ndarray: VECTOR,
}
_WIDER = {frozenset((INT, LONG)): LONG, frozenset((INT, FLOAT)): FLOAT}


def kind_of(value: object) -> Kind:
    if value is None:
        return UNKNOWN
    if isinstance(value, int) and not isinstance(value, bool):
        if abs(value) <= 2**53:
            return INT
        return LONG if -(2**63) <= value < 2**63 else OTHER
    if isinstance(value, datetime.datetime):
        return INSTANT if value.tzinfo else DATETIME
    if isinstance(value, datetime.time):
        return OTHER if value.tzinfo else TIME
    if isinstance(value, list):
        return list_of(functools.reduce(joined, map(kind_of, value), UNKNOWN))
    return next((kind for each, kind in _BY_TYPE.items() if isinstance(value, each)), OTHER)


def list_of(item: Kind) -> Kind:
    return OTHER if item == OTHER or item.is_list else Kind(item.name, is_list=True)


def joined(first: Kind, second: Kind) -> Kind:
    if second in (first, UNKNOWN):
        return first
    if first == UNKNOWN:
        return second
    if first.is_list and second.is_list:
        return list_of(joined(Kind(first.name), Kind(second.name)))
    return _WIDER.get(frozenset((first, second)), OTHER)
