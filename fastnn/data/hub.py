"""Published models and tokenizers, by name."""

import json
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from fastnn.core.cache import cache_root
from fastnn.data import cache
from fastnn.errors import Key, UserError
from fastnn.optional import require


def resolve(source: str | Path, patterns: Sequence[str], key: Key = ()) -> Path:
    """The local folder of `hf:OWNER/NAME[@REVISION]`, with its files that match `patterns`; or `source`, a folder."""
    if not str(source).startswith("hf:"):
        folder = Path(source).expanduser()
        if not folder.is_dir():
            raise UserError(f"{source} is not a folder. For a published model, write hf:OWNER/NAME", key)
        return folder

    # A receipt lists what was fetched. While that is there, the network is left alone and the run starts at once.
    receipt = cache_root() / "hub" / cache.fingerprint(str(source), *patterns)
    with suppress(OSError, ValueError):
        paths = [Path(path) for path in json.loads(receipt.read_bytes())]
        if all(path.exists() for path in paths):
            return paths[0]

    name, _, revision = str(source).removeprefix("hf:").partition("@")
    hub = require("huggingface_hub", str(source))
    try:
        folder = Path(hub.snapshot_download(name, revision=revision or None, allow_patterns=list(patterns)))
    except Exception as error:  # its HTTP library, and so the classes of its errors, change between releases
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise UserError(
            f"cannot fetch {source}: {reason}\nCheck the name and the network, or give a folder that holds its files",
            key,
        ) from error
    with suppress(Exception):  # offline, what the library had cached may be only a part, so it gets no receipt
        files = hub.list_repo_files(name, revision=revision or None)
        wanted = [str(folder / file) for file in files if any(fnmatch(file, pattern) for pattern in patterns)]
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.write_text(json.dumps([str(folder), *wanted]))
    return folder
