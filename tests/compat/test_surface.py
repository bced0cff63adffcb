"""A program, a command or a config that was written for a release keeps working. Additions are free."""

import json
from pathlib import Path

import pytest

from tests.compat import surface

RELEASED = json.loads((Path(__file__).parent / "surface-0.1.0.json").read_text())


def by_position(parameters):
    stars = next((at for at, each in enumerate(parameters) if each[0] == "*"), len(parameters))
    return [each.partition("=")[0] for each in parameters[:stars]]


def broken_calls(before, after):
    """What a call that fitted the parameters `before` finds wrong with those `after`."""
    old, new = (dict(each.partition("=")[::2] for each in side if each[0] != "*") for side in (before, after))
    had, has = ({each.count("*") for each in side if each != "*"} - {0} for side in (before, after))
    for name, default in old.items():
        if name not in new and 2 not in has:
            yield f"{name} is gone"
        elif name in new and default and new[name] != default:
            yield f"the default of {name} was {default}"
    shared = by_position(before)[: len(by_position(after)) if 1 in has else None]
    if by_position(after)[: len(shared)] != shared:
        yield "the order has changed"
    if not had:
        yield from (f"{name} is required" for name, default in new.items() if name not in old and not default)
    elif had - has and not new.keys() - old.keys():
        yield "*args or **kwargs is gone"


@pytest.mark.parametrize(
    ("after", "faults"),
    [
        (["x", "dim=0", "out=None"], []),
        (["*args", "**kwargs"], []),
        (["x"], ["dim is gone", "the order has changed"]),
        (["x", "dim=1"], ["the default of dim was 0"]),
        (["x", "*", "dim=0"], ["the order has changed"]),
        (["x", "dim=0", "*", "out"], ["out is required"]),
    ],
)
def test_a_changed_signature_is_noticed(after, faults):
    assert list(broken_calls(["x", "dim=0"], after)) == faults


def test_python_names_and_arguments():
    faults = {}
    for name, before in RELEASED["python"].items():
        try:
            after = surface.parameters(surface.resolve(name))
        except (AttributeError, ImportError) as error:
            faults[name] = error
            continue
        if before is not None and (broken := list(broken_calls(before, after or []))):
            faults[name] = broken
    assert not faults


@pytest.mark.parametrize(
    ("section", "read"), [("flags", surface.flags), ("config", surface.config_keys), ("names", surface.config_names)]
)
def test_flags_and_config_keys(section, read):
    today = read()
    lost = {}
    for name, facts in RELEASED[section].items():
        if name not in today:
            lost[name] = "all of it"
        elif missing := [fact for fact in facts if fact not in today[name] and not is_open(fact, today[name])]:
            lost[name] = missing
    assert not lost


def is_open(fact, today):
    """A choice stands where any text is taken."""
    return fact.startswith("choice ") and "any text" in today
