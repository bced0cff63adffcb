"""What users were offered: Python names and their arguments, command-line flags, and config keys.

To record a release's, put its checkout first on the path:

    PYTHONPATH=CHECKOUT python tests/compat/surface.py > tests/compat/surface-VERSION.json
"""

import importlib
import inspect
import json

import click

MODULES = [
    "fastnn",
    "fastnn.cuda",
    "fastnn.infer",
    "fastnn.nn",
    "fastnn.nn.functional",
    "fastnn.nn.init",
    "fastnn.nn.utils",
    "fastnn.optim",
    "fastnn.optim.lr_scheduler",
]
# The manual names these in modules that are otherwise internal.
NAMES = [
    "fastnn.errors:RunError",
    "fastnn.errors:UserError",
    "fastnn.trainer:train",
    "fastnn.trainer.folder:Result",
    "fastnn.trainer.loggers:Logger",
    "fastnn.trainer.signals:Interrupted",
]
# How fastnn's own parts call each other: in neither the manual nor PyTorch, though they have no underscore.
INTERNAL = {
    *["backend", "gradient_destination", "read_as_copy", "viewed", "role"],
    *["dimensions", "gates", "state_count", "crosses"],
    *["rule", "settings_of", "slot", "state_tensors", "clip_value", "supervised", "in_trainer", "supervised_step"],
}
_LITERALS = (bool, int, float, str, tuple, type(None))


def resolve(name):
    module, _, path = name.partition(":")
    found = importlib.import_module(module)
    for part in path.split("."):
        if part in getattr(found, "__dataclass_fields__", ()):
            return None
        found = getattr(found, part)
    return found


def parameters(function):
    """As they are written in a `def`. A default that is not a literal is `...`."""
    try:
        declared = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    written = []
    for each in declared:
        if each.kind is each.KEYWORD_ONLY and not any(name.startswith("*") for name in written):
            written.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = repr(each.default) if isinstance(each.default, _LITERALS) else "..."
        written.append(stars + each.name + ("" if each.default is each.empty else f"={default}"))
    return written


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("fastnn")


def _exported(module):
    if module.__name__ == "fastnn":
        return [name for name in dir(module) if name[0] != "_" and not inspect.ismodule(getattr(module, name))]
    defined = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
    return getattr(module, "__all__", None) or [name for name in defined if name[0] != "_"]


def python_names():
    names = {f"{path}:{name}" for path in MODULES for name in _exported(importlib.import_module(path))} | {*NAMES}
    seen = set()  # a method is listed once, under the first class that has it
    for name in sorted(names, key=lambda name: (len(getattr(resolve(name), "__mro__", ())), name)):
        if inspect.isclass(value := resolve(name)) and _is_ours(value):
            for base in filter(_is_ours, value.__mro__):
                members = {*vars(base), *getattr(base, "__dataclass_fields__", ())} if base not in seen else ()
                names |= {f"{name}.{member}" for member in members if member[0] != "_" and member not in INTERNAL}
                seen.add(base)
    return {name: parameters(resolve(name)) for name in sorted(names)}


def flags():
    """Each command's options, with their choices and defaults."""
    from fastnn.cli import cli

    found = {}
    for name in cli.list_commands(click.Context(cli)):
        for each in cli.get_command(click.Context(cli), name).params:
            if isinstance(each, click.Option):
                facts = [f"choice {choice}" for choice in getattr(each.type, "choices", ())]
                facts += ["flag" if each.is_flag else "value"]
                facts += [f"default {each.default}"] if isinstance(each.default, int | float | str) else []
                found |= {f"{name} {flag}": facts for flag in each.opts + each.secondary_opts}
    return found


def _schema_keys(schema, definitions, key):
    if "$ref" in schema:
        yield from _schema_keys(definitions[schema["$ref"].rpartition("/")[2]], definitions, key)
    for member in schema.get("anyOf", []) + schema.get("oneOf", []):
        yield from _schema_keys(member, definitions, key)
    yield from ((key, f"choice {choice}") for choice in schema.get("enum", ()))
    if schema.get("type") == "string" and not {"enum", "const"} & schema.keys():
        yield key, "any text"
    if schema.get("default") is not None and not isinstance(schema["default"], dict):
        yield key, f"default {schema['default']}"
    properties = schema.get("properties", {})
    tag = properties.get("type", {})
    for kind in tag.get("enum") or [tag.get("const")]:
        for name, inner in properties.items():
            inner_key = f"{key}({kind}).{name}" if kind and name != "type" else f"{key}.{name}".lstrip(".")
            yield inner_key, "key"
            yield from _schema_keys(inner, definitions, inner_key)


def config_keys():
    """Each key of `fastnn schema`, with its choices and default. `data(csv).target` is a key of one type of block."""
    from fastnn.config.schema import json_schema
    from fastnn.trainer.settings import RunConfig

    schema, found = json_schema(RunConfig), {}
    for key, fact in _schema_keys(schema, schema["$defs"], ""):
        found.setdefault(key, set()).add(fact)
    return {key: sorted(facts) for key, facts in sorted(found.items())}


def config_names():
    """What a config can name, each with its own keys: layers, losses, architectures, cards and recipes."""
    from fastnn import shipped
    from fastnn.nn.loss_registry import LOSSES
    from fastnn.nn.registry import LAYERS
    from fastnn.zoo.architectures import ARCHITECTURES

    def keys(function):
        return [each for each in parameters(function) if each[0] != "*"]

    return (
        {f"layer {name}": keys(layer) for name, layer in LAYERS.items()}
        | {f"loss {name}": keys(loss.function)[2:] for name, loss in LOSSES.items()}
        | {f"architecture {name}": list(settings.model_fields) for name, settings in ARCHITECTURES.items()}
        | {f"{kind}/{name}": [] for kind in ("models", "configs") for name in shipped.files(kind)}
    )


if __name__ == "__main__":
    sections = {"python": python_names(), "flags": flags(), "config": config_keys(), "names": config_names()}
    bodies = {
        title: ",\n".join(f"  {json.dumps(name)}: {json.dumps(facts)}" for name, facts in section.items())
        for title, section in sections.items()
    }
    print("{" + ", ".join(f'"{title}": {{\n{body}\n}}' for title, body in bodies.items()) + "}")
