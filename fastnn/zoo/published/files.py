"""A published model's safetensors files, mapped into memory."""

import json
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from fastnn.core import dtypes
from fastnn.errors import UserError
from fastnn.zoo.config_file import KEY, ConfigFile

Weights = dict[str, np.ndarray]

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES: dict[str, DTypeLike] = {
    "F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": dtypes.bfloat16,
    "I64": np.int64, "I32": np.int32, "U8": np.uint8, "BOOL": np.bool_,
}  # fmt: skip


def weight_files(source: str) -> list[Path]:
    from fastnn.data import hub

    folder = hub.resolve(source, ["config.json", _SINGLE, _INDEX, "model-*-of-*.safetensors"], KEY)
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE]
    if (folder / _INDEX).exists():
        shards = ConfigFile.read(source, folder / _INDEX).get("weight_map", {}).values()
        return sorted({folder / Path(name).name for name in shards})
    raise UserError(f"{source} has no {_SINGLE}. Pickled weights (.bin, .pth) are never read: convert them", KEY)


def read_weights(source: str) -> Weights:
    """Read-only views of the files, in the dtypes that they are stored in."""
    return {name: values for path in weight_files(source) for name, values in mapped_tensors(path).items()}


def mapped_tensors(path: Path) -> Weights:
    """safetensors checks the file, but would copy each tensor out of it."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy"):
            whole = np.asarray(np.memmap(path, np.uint8, "r"))
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read {path}: {error}. Download it again", KEY) from None
    start = 8 + int(whole[:8].view("<u8")[0])
    header, tensors = json.loads(whole[8:start].tobytes()), {}
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise UserError(f"{path} holds {name} as {entry['dtype']}: quantized weights are not supported", KEY)
        first, end = entry["data_offsets"]
        tensors[name] = whole[start + first : start + end].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
    return tensors
