"""Check values from a config against the signature of a layer or of the user's class."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import PydanticUserError

from fastnn.config.loader import validate
from fastnn.config.problems import ConfigError, Problem, likely
from fastnn.errors import Key, UserError

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    close = likely(word, choices)
    return f" Did you mean `{close}`?" if close else ""


class Problems(list[Problem]):
    """Gathers errors, so that all are shown at once."""

    @contextmanager
    def noted(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.extend(getattr(error, "problems", [Problem(error.key, str(error))]))

    def raise_any(self) -> None:
        if self:
            raise ConfigError(list(self))


def parameters_of(factory: Any) -> dict[str, inspect.Parameter]:
    try:
        signature = inspect.signature(factory, eval_str=True)
    except NameError:  # an annotation that only a type checker can read
        signature = inspect.signature(factory)
    return {name: each for name, each in signature.parameters.items() if each.kind in _NAMED}


def typed_arguments(factory: Any, owner: str, given: Mapping[str, Any], key: Key) -> dict[str, Any]:
    """`given`, with each value of the type that `factory` declares for it."""
    parameters, typed, problems = parameters_of(factory), dict(given), Problems()
    takes_any = any(each.kind is each.VAR_KEYWORD for each in inspect.signature(factory).parameters.values())
    for name, value in given.items():
        with problems.noted():
            if name in parameters:
                typed[name] = _typed(value, parameters[name], (*key, name))
            elif not takes_any:
                hint, known = did_you_mean(str(name), parameters), ", ".join(parameters) or "none"
                raise UserError(f"{owner} has no argument `{name}`.{hint} It takes: {known}", (*key, name))
    problems.raise_any()
    return typed


def require_arguments(factory: object, owner: str, given: Mapping[str, object], key: Key) -> None:
    required = [name for name, each in parameters_of(factory).items() if each.default is each.empty]
    if missing := [name for name in required if name not in given]:
        raise UserError(f"{owner} needs `{'` and `'.join(missing)}`", key)


def _typed(value: object, parameter: inspect.Parameter, key: Key) -> Any:
    annotation = parameter.annotation
    if annotation is parameter.empty or isinstance(annotation, str) or value is parameter.default:
        return value
    try:
        return validate(annotation, value, key)
    except PydanticUserError:  # a type that YAML cannot write, so the class itself must judge
        return value
