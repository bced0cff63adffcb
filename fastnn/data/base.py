"""What the rest of fastnn knows of a data set."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from fastnn.core.backend import Array, Backend
from fastnn.core.op import Spec
from fastnn.core.tensor import Tensor
from fastnn.errors import UserError
from fastnn.files import JsonObject

if TYPE_CHECKING:
    from PIL.Image import Image

TaskName = str  # the `name` of a task in `fastnn.tasks`, which says what its targets look like
Split = Literal["train", "val", "test"]
Fields = Mapping[str, np.ndarray]  # a batch on the host
Sample: TypeAlias = "np.ndarray | Image"  # one input, in memory
IGNORED = -100  # a class target that does not count


class TargetForm(NamedTuple):
    """All that readers and models, which lie below the tasks, may ask of one."""

    per: Literal["sample", "token", "pixel"] | None = None  # what the model gives a row of outputs for
    holds: Literal["class", "labels", "amounts"] | None = None


TARGET_FORMS: Mapping[TaskName, TargetForm] = {
    "classification": TargetForm("sample", "class"),
    "multi_label": TargetForm("sample", "labels"),
    "regression": TargetForm("sample", "amounts"),
    "segmentation": TargetForm("pixel", "class"),
    "language_model": TargetForm("token", "class"),
    "custom": TargetForm(),
}


@dataclass(frozen=True)
class DataInfo:
    """What a model must fit. Plain JSON values, since a checkpoint stores it."""

    task: TaskName
    input_kind: Literal["image", "features", "tokens"]
    input_shape: tuple[int, ...]  # of one sample: (C, H, W), (features, ...) or (length,)
    outputs: int  # classes, regression targets, or the vocabulary
    vocabulary: int | None = None  # for tokens
    pad_id: int | None = None  # for texts of uneven length, which are padded on the right
    separator_id: int | None = None  # for pairs of texts: the tokens after the first of these are of type 1

    @property
    def target(self) -> TargetForm:
        return TARGET_FORMS[self.task]


@dataclass(frozen=True)
class ModelNeeds:
    """What a model asks of the data, before the data is read."""

    context: int | None = None
    tokenizer: str | None = None  # a published model's: `hf:OWNER/NAME` or a folder
    # A published model's size, crop_fraction, interpolation, mean, std and rounds_down.
    image: JsonObject = field(default_factory=dict)
    earlier: "Preprocessor | None" = None  # of the run that the model starts from: inputs are prepared as there
    any_targets: bool = False  # a task of the user's own reads them
    packs: bool = False  # it takes `positions` and `documents`, so that a row may hold several texts


class Preprocessor(ABC):
    """From raw inputs to a model's, exactly as for validation. It is saved in every checkpoint."""

    class_names: Sequence[str] | None = None
    target_names: Sequence[str] = ()  # a regression's
    tokenizer: Any = None  # has encode(text) -> ids, decode(ids) -> text, size, end_of_text

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """What to store in a checkpoint folder, for `data.load_preprocessor` to read back."""

    @abstractmethod
    def read(self, inputs: Sequence[str], batch_size: int) -> Iterator[tuple[list[str], np.ndarray | Fields]]:
        """For `predict`: names and model-ready batches, from paths to images, folders and tables, or texts."""

    def convert(self, samples: Sequence[Sample]) -> np.ndarray | Fields:
        """A model-ready batch of samples that are in memory, prepared as `read` would."""
        raise UserError("this model takes no arrays or images: give it paths or texts")

    def reading_with(self, **keys: object) -> "Preprocessor":
        """With some keys of the `data` block changed, to read files that are written another way."""
        raise UserError("predict reads this model's inputs as it was trained on them", ("data", next(iter(keys))))

    def class_map(self, scores: np.ndarray, source: "str | Sample") -> np.ndarray:
        """For segmentation: from (classes, h, w) scores to class numbers at the size of `source`, which is a name
        that `read` gave, or a sample that `convert` got."""
        return scores.argmax(0)

    def target_values(self, outputs: np.ndarray) -> np.ndarray:
        """A regression model's outputs, in the target's own units."""
        return outputs


class Batches(ABC):
    """Batches of one fixed shape, gathered on the device, so that they can be part of a replayed graph.

    The built-in tasks read the fields "input" and "target", and give the model any other that it has an argument for.
    """

    specs: Mapping[str, Spec]
    first_sample: int = 0  # where this rank's samples start in the whole batch

    @abstractmethod
    def prepare(self, step: int) -> None:
        """On the host, before each step. Steps count from 0."""

    @abstractmethod
    def batch(self, key: Array) -> dict[str, Tensor]:
        """On the device, inside the step. `key` is int64 (seed, step)."""

    def close(self) -> None:  # noqa: B027 - most have no workers to stop
        """Stop any workers."""


class ValidationBatches(Batches):
    """Steps 0 to `len(self) - 1` give each of this rank's samples once. The last batch is padded."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def sample_ids(self, step: int) -> np.ndarray:
        """The split's samples that fill this batch from the front; the rest of it is padding."""


class Shard(NamedTuple):
    rank: int = 0
    ranks: int = 1


class Question(NamedTuple):
    """Put to a chat model as it trains."""

    text: str
    ids: list[int]  # through the chat template
    stop: tuple[int, ...]


class Dataset(ABC):
    info: DataInfo
    preprocessor: Preprocessor
    fingerprint: str  # changes when the data does
    source: Path | None = None
    sizes: dict[Split, int]  # samples, of one epoch for "train"; there may be no "test"
    brings_validation = False  # its `path` holds a validation set, so that nothing is held out
    names: Mapping[Split, Sequence[str]] = {}  # where each sample is in the user's files, if it has such a place

    @property
    def train_samples(self) -> int:
        return self.sizes["train"]

    @property
    def val_samples(self) -> int:
        return self.sizes["val"]

    @abstractmethod
    def steps_per_epoch(self, batch_size: int) -> int: ...

    @abstractmethod
    def train_batches(self, backend: Backend, batch_size: int, seed: int, shard: Shard) -> Batches:
        """This rank's slice of each batch of `batch_size`. The order is a pure function of seed and epoch."""

    @abstractmethod
    def eval_batches(self, split: Split, backend: Backend, batch_size: int, shard: Shard) -> ValidationBatches: ...

    def picture(self, split: Split, sample_id: int) -> np.ndarray | None:
        """A sample's image as uint8 (H, W, C), for reports."""
        return None

    def require(self, split: Split) -> None:
        if not self.sizes.get(split):
            raise UserError(
                f"this data has no {split} split. A table's is data.test_path; a folder of images has test/ beside "
                "val/; an .npz file has x_test beside x_val",
                ("data",),
            )

    def verify(self) -> None:  # noqa: B027 - most are checked whole when they are opened
        """For `check`: read whatever is otherwise checked only as it is loaded."""

    def count(self, split: Split, sample_ids: np.ndarray) -> int:
        """How many of the user's samples these are. A packed row holds several."""
        return len(sample_ids)

    def summary(self) -> str | None:
        """For `check`: what the numbers of samples leave unsaid."""
        return None

    def show(self, count: int) -> Iterator[str]:
        """For `check --show`: the first training samples, as the model gets them."""
        raise UserError("--show prints text, so it is for data of the types chat and text")

    def question(self, text: str | None) -> Question | None:
        """For conversations: `text`, or else the first question of the validation set."""
        return None

    def targets(self, split: Split) -> np.ndarray | None:
        """Every sample's target, where they are at hand."""
        return None
