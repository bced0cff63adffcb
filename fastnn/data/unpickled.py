"""Plain values out of a pickle, found by reading its opcodes. Nothing in it is imported, built or called."""

import pickletools
from typing import Any

from fastnn.errors import UserError

END = object()  # stands where items were appended to a list


def literals(data: bytes, name: str) -> list[Any]:
    """Its integers and strings, in order. Bytes come as Latin-1 strings, as those of Python 2 do."""
    values: list[Any] = []
    try:
        for opcode, argument, _ in pickletools.genops(data):
            if opcode.name in ("APPEND", "APPENDS"):
                values.append(END)
            elif any(kind in opcode.name for kind in ("INT", "STRING", "UNICODE", "BYTE")):
                values.append(argument.decode("latin-1") if isinstance(argument, bytes | bytearray) else argument)
    except ValueError as error:
        raise UserError(f"{name} is damaged or cut short: {error}", ("data", "path")) from error
    return values


def after(values: list[Any], key: str) -> list[Any]:
    return values[values.index(key) + 1 :] if key in values else []
