"""Writing a result so that a failure leaves what was there before."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastnn.errors import UserError


def require_file_name(path: Path, suffix: str) -> None:
    if path.suffix.lower() != suffix or path.is_dir():
        raise UserError(f"--out must name a {suffix} file, and {path} does not")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Where to write `path`, and any files that go beside it. They are moved into place if all goes well."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".partial-", dir=path.parent))
    try:
        yield scratch / path.name
        for written in scratch.iterdir():
            if written.is_dir() and path.is_dir():  # keep the folder itself: it may be someone's working folder
                for file in written.iterdir():
                    file.replace(path / file.name)
            else:
                written.replace(path.with_name(written.name))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
