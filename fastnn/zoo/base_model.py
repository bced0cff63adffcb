"""base.json: the published model that an adapter's checkpoint leaves out, named by revision and checksums."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from fastnn import nn
from fastnn.core.cache import cache_root
from fastnn.core.tensor import Tensor
from fastnn.data.cache import fingerprint
from fastnn.errors import UserError
from fastnn.files import atomic
from fastnn.zoo.config_file import KEY
from fastnn.zoo.published.files import weight_files
from fastnn.zoo.settings import ModelSettings

FILE = "base.json"


@dataclass(frozen=True)
class Base:
    source: str
    revision: str | None  # a commit, for a model from the Hub
    sha256: dict[str, str]  # by file

    @classmethod
    def at(cls, source: str) -> "Base":
        paths = weight_files(source)
        paths.append(paths[0].with_name("config.json"))
        with ThreadPoolExecutor() as pool:
            checksums = dict(zip((path.name for path in paths), pool.map(_checksum, paths), strict=True))
        return cls(source, paths[0].parent.name if source.startswith("hf:") else None, checksums)

    @classmethod
    def of_checkpoint(cls, folder: Path) -> "Base":
        try:
            return cls(**json.loads((folder / FILE).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"cannot read {folder / FILE}: {error}. Copy the whole checkpoint folder") from None

    @property
    def pinned(self) -> str:
        return f"{self.source.partition('@')[0]}@{self.revision}" if self.revision else self.source


def _checksum(path: Path) -> str:
    """It is remembered for as long as the file system says that the file is the same."""
    status = path.stat()
    identity = f"{path.resolve()} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    note = cache_root() / "checksums" / fingerprint(identity)
    with suppress(OSError):
        return note.read_text()
    with path.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    with suppress(OSError), atomic(note) as partial:
        partial.write_text(checksum)
    return checksum


def files(settings: ModelSettings) -> dict[str, bytes]:
    """What a checkpoint holds in place of the base."""
    if not settings.has_base:
        return {}
    return {FILE: json.dumps(asdict(Base.at(str(settings.pretrained))), indent=1).encode()}


def own_state(model: nn.Module) -> dict[str, Tensor]:
    """The part of `model.state_dict()` that its checkpoints hold."""
    return {name: tensor for name, tensor in model.state_dict().items() if not getattr(tensor, "in_base", False)}


def with_its_base(settings: ModelSettings, checkpoint: Path) -> ModelSettings:
    """`settings`, naming a base that is to the byte the one that the checkpoint's adapter was trained on."""
    if not settings.has_base:
        return settings
    wanted, source = Base.of_checkpoint(checkpoint), str(settings.pretrained)
    mend = "Put that model back, or name a copy of it: --base FOLDER, or model.pretrained=FOLDER for train and eval"
    try:
        found = Base.at(source)
        if found.sha256 != wanted.sha256 and source == wanted.source and wanted.revision:  # the Hub has moved on
            found = Base.at(wanted.pinned)
    except (UserError, OSError) as error:
        problem = f"{checkpoint} holds only an adapter, and its base model, {wanted.pinned}, is missing: {error}"
        raise UserError(f"{problem}\n{mend}", KEY) from None
    if changed := [name for name in wanted.sha256 | found.sha256 if wanted.sha256.get(name) != found.sha256.get(name)]:
        raise UserError(
            f"the base model has changed: {changed[0]} of {source} does not match the checksum in {checkpoint / FILE}, "
            f"so the adapter would give wrong results. {mend}",
            KEY,
        )
    return settings.model_copy(update={"pretrained": found.source})
