"""A JSON Schema of configs as they are written, which is looser than the settings that they become."""

from typing import cast

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from fastnn.config.annotations import accepts, fields, help_texts
from fastnn.files import JsonObject

_TEXT = {"type": "string"}


class _AsWritten(GenerateJsonSchema):
    def field_is_required(self, field: object, total: bool) -> bool:
        return False  # the file that this one extends may have it

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        described, block = super().model_schema(schema), cast(type[BaseModel], schema["cls"])
        for name, text in help_texts(block).items():
            described["properties"].get(name, {}).setdefault("description", text)
        if implier := getattr(block, "implied_by", None):  # it takes any key, so it must not pass for a misspelt block
            described["anyOf"] = [{"required": [implier]}, {"required": ["type"]}]
        return described

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        """A block without `type` fits several members, so anyOf; and `optimizer: sgd` is short for its type."""
        members = super().tagged_union_schema(schema)["oneOf"]
        return {"anyOf": [*members, {"enum": list(schema["choices"])}]}


def json_schema(settings: type[BaseModel]) -> JsonObject:
    schema = settings.model_json_schema(schema_generator=_AsWritten)
    for name, info in fields(settings).items():
        block = schema["properties"][name]
        if "$ref" in block and accepts(info).kind_key:
            block["anyOf"] = [{"$ref": block.pop("$ref")}, _TEXT]
    schema["properties"] = {
        "$schema": _TEXT,
        "extends": {
            "description": "A file or a recipe to start from, or a list of them. Later ones win, and this file last.",
            "anyOf": [_TEXT, {"type": "array", "items": _TEXT}],
        },
        **schema["properties"],
    }
    return {"$schema": _AsWritten.schema_dialect, **schema}
