"""Published models and tokenizers, by name."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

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
    name, _, revision = str(source).removeprefix("hf:").partition("@")
    hub = require("huggingface_hub", str(source))
    request = {"repo_id": name, "revision": revision or None, "allow_patterns": list(patterns)}
    # Once these patterns have been fetched the network is left alone, so a run starts at once and stays the same.
    receipt = cache.folder() / "hub" / cache.fingerprint(repr(request), str(hub.constants.HF_HUB_CACHE))
    with suppress(OSError, ValueError):
        folder, *files = map(Path, json.loads(receipt.read_bytes()))
        if all(file.exists() for file in (folder, *files)):
            return folder
    try:
        folder = Path(hub.snapshot_download(**request))
    except Exception as error:  # its HTTP library, and so the classes of its errors, change between releases
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise UserError(
            f"cannot fetch {source}: {reason}\nCheck the name and the network, or give a folder that holds its files",
            key,
        ) from error
    files = sorted({file for pattern in patterns for file in folder.glob(pattern)})
    if files:  # with no network the library returns what it has, which may be none of them
        with suppress(OSError):
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.write_text(json.dumps([str(path) for path in (folder, *files)]))
    return folder
