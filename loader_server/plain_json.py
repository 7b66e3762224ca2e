"""Typed values as JSON. Python's own codec does the text, since a path may hold surrogates."""

import json
from typing import TypeVar

import msgspec

_Value = TypeVar("_Value")


def dumps(value: object) -> str:
    return json.dumps(msgspec.to_builtins(value))


def loads(text: str, kind: type[_Value]) -> _Value:
    return msgspec.convert(json.loads(text), kind, str_keys=True)
