"""Published models and tokenizers, by name."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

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
    download = functools.partial(hub.snapshot_download, name, revision=revision or None, allow_patterns=list(patterns))
    # The network is left alone if the library can vouch for its copy, which takes its listing of the repository.
    with suppress(Exception):
        hub.get_cached_repo_tree(name, revision=revision or None)
        return Path(download(local_files_only=True))
    try:
        return Path(download())
    except Exception as error:  # its HTTP library, and so the classes of its errors, change between releases
        mend = "Check the name and the network, or give a folder that holds its files"
        if isinstance(error, hub.errors.RepositoryNotFoundError | hub.errors.GatedRepoError):
            mend = (
                "Check the name. For a gated or private model, get access on its page, then log in with "
                "`hf auth login` or set HF_TOKEN"
            )
        reason = "\n".join(filter(None, str(error).splitlines())) or type(error).__name__
        raise UserError(f"cannot fetch {source}: {reason}\n{mend}", key) from error
