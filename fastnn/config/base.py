"""The base of every block of settings, and the types whose value depends on where it was written."""

import os
from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, model_validator

from fastnn.errors import UserError


class Settings(BaseModel):
    """A field's docstring is its help text, in the JSON Schema and the reference."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    # Groups of keys that replace one another, such as steps and epochs: an override of one drops the others.
    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = ()

    def given(self, names: tuple[str, ...]) -> list[str]:
        """Those of `names` that were set, to something other than null."""
        return [name for name in names if name in self.model_fields_set and getattr(self, name) is not None]

    @model_validator(mode="after")
    def _one_of_each_alternative(self) -> Self:
        for group in self.alternatives:
            if len(given := self.given(group)) > 1:
                raise UserError(f"{' and '.join(given)} replace one another: keep only one", (given[-1],))
        return self


class RelativeToFile:
    """Marks a value that the loader makes absolute, from the folder of the file that holds it."""


def absolute(path: Path) -> Path:
    if "\0" in str(path):
        raise ValueError("a path cannot hold \\0; inside double quotes a backslash starts an escape, so use /")
    return Path(os.path.abspath(os.path.expanduser(path)))


# Always absolute: in a file it is relative to that file, and anywhere else to the working folder.
ConfigPath = Annotated[Path, AfterValidator(absolute), RelativeToFile()]

# Text such as `bpe` or `hf:OWNER/NAME`, or a path, which is made absolute if something is there.
NameOrPath = Annotated[str, RelativeToFile()]
