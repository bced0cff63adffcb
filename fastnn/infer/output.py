"""Where a command may write its result."""

from pathlib import Path

from fastnn.errors import UserError


def require_file_name(path: Path, suffix: str) -> None:
    if path.suffix.lower() != suffix or path.is_dir():
        raise UserError(f"--out must name a {suffix} file, and {path} does not")
