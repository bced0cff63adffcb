"""Check values from a config against the signature of a layer or of the user's class."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from fastnn.errors import Key, UserError
from fastnn.zoo.cards import did_you_mean

_STRICT = ConfigDict(strict=True, allow_inf_nan=False)
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@functools.cache
def parameters_of(factory: Any) -> dict[str, inspect.Parameter]:
    try:
        signature = inspect.signature(factory, eval_str=True)
    except NameError:  # an annotation that only a type checker can read
        signature = inspect.signature(factory)
    return {name: each for name, each in signature.parameters.items() if each.kind in _NAMED}


def check_arguments(factory: Any, owner: str, given: Mapping[str, Any], key: Key) -> dict[str, Any]:
    """`given`, with each value of the type that `factory` declares for it."""
    parameters = parameters_of(factory)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in inspect.signature(factory).parameters.values())
    for name in given:
        if name not in parameters and not takes_any:
            hint = did_you_mean(str(name), parameters)
            raise UserError(
                f"{owner} has no argument `{name}`.{hint} It takes: {', '.join(parameters) or 'none'}", (*key, name)
            )
    if missing := [name for name, each in parameters.items() if each.default is each.empty and name not in given]:
        raise UserError(f"{owner} needs `{'` and `'.join(missing)}`", key)
    return {
        name: _typed(value, parameters[name], owner, (*key, name)) if name in parameters else value
        for name, value in given.items()
    }


def _typed(value: Any, parameter: inspect.Parameter, owner: str, key: Key) -> Any:
    annotation = parameter.annotation
    if annotation is parameter.empty or isinstance(annotation, str) or value is parameter.default:
        return value
    try:
        adapter = TypeAdapter(annotation, config=_STRICT)
    except PydanticUserError:  # a type that YAML cannot write, so the class itself must judge
        return value
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        if isinstance(value, list):  # YAML has no tuples
            return _typed(tuple(value), parameter, owner, key)
        reason = error.errors()[0]["msg"].replace("Input", f"`{parameter.name}`")
        raise UserError(f"{owner}: {reason}, not {value!r}", key) from None
