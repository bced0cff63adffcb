"""Where a command may write its result."""

import os
import re
from pathlib import Path

import numpy as np

from fastnn.errors import UserError


def require_file_name(path: Path, suffix: str, option: str = "--out") -> None:
    if path.suffix.lower() != suffix or path.is_dir():
        raise UserError(f"{option} must name a {suffix} file, and {path} does not")


class MaskFolder:
    """Writes STEM.png for each input, into a folder that `files.atomic` then moves to `destination`."""

    def __init__(self, scratch: Path, destination: Path) -> None:
        self.scratch, self.destination = scratch, destination
        self._inputs: dict[str, str] = {}
        scratch.mkdir()

    def write(self, name: str, mask: np.ndarray) -> Path:
        from PIL import Image

        file, row = re.fullmatch(r"(.*?)(?:\[(\d+)\])?", name, re.DOTALL).groups()  # type: ignore[union-attr]
        stem = Path(file).stem + (f"-{row}" if row else "")
        path = self.destination / f"{stem}.png"
        if (other := self._inputs.setdefault(stem.casefold(), name)) != name:
            raise UserError(
                f"{other} and {name} would both be written as {path}: predict them in turn, with another --out"
            )
        if path.exists() and os.path.exists(file) and path.samefile(file):
            raise UserError(f"the mask of {name} would overwrite it: choose another --out")
        Image.fromarray(mask).save(self.scratch / path.name)
        return path
