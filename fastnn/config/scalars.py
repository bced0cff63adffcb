"""What a scalar's text can mean. This is YAML 1.2, in which `1e-3` is a number and `no` is a word."""

import math
import re
import unicodedata
from decimal import Decimal
from typing import Any

NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "True": True, "TRUE": True, "false": False, "False": False, "FALSE": False}
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SPECIAL = {".inf": math.inf, "+.inf": math.inf, "-.inf": -math.inf, ".nan": math.nan}

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_BASED = re.compile(r"0x[0-9a-fA-F]+|0o[0-7]+")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?")
_LONGEST_NUMBER = 400


def _with_ascii_minus(text: str) -> str:
    """Papers and word processors write 1e−3 with a longer dash."""
    return text.strip().replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-")


def number(text: str) -> int | float | None:
    text = _with_ascii_minus(text)
    if len(text) > _LONGEST_NUMBER:
        return None
    if _INTEGER.fullmatch(text):
        return int(text)
    if _BASED.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    return _SPECIAL.get(text.lower())


def whole_number(text: str) -> int | None:
    """Also `1e4` and `2.5e3`, exactly."""
    value = number(text)
    if not isinstance(value, float):
        return value
    if not value.is_integer():
        return None
    try:
        exact = Decimal(_with_ascii_minus(text))
    except ArithmeticError:
        return None
    return int(exact) if exact == exact.to_integral_value() else None


def switch(text: str) -> bool | None:
    return _SWITCHES.get(text.strip().lower())


def untyped(text: str) -> Any:
    """The value of an unquoted scalar where no field's type decides."""
    if text in NULLS:
        return None
    if text in _BOOLEANS:
        return _BOOLEANS[text]
    value = number(text)
    return text if value is None else value


def spelling(name: str) -> str:
    """The same for `AdamW` and `adamw`, and for `Fashion-MNIST` and `fashion_mnist`."""
    return re.sub(r"[-_\s]", "", unicodedata.normalize("NFKC", name)).lower()
