"""The `data:` block of a config."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from fastnn.config.base import ConfigPath, NameOrPath, Settings


def _rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if not 0 < bounds[0] <= bounds[1] <= 1:
        raise ValueError("give [smallest, largest], as shares of the image's area: above 0 and at most 1")
    return bounds


def _one_character(delimiter: str) -> str:
    delimiter = "\t" if delimiter.lower() in ("\\t", "tab") else delimiter
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ValueError("give one character, such as `;`, or the word `tab`")
    return delimiter


Probability = Annotated[float, Field(ge=0, le=1)]
Fraction = Annotated[float, Field(gt=0, le=1)]  # 1 is for `eval`
AreaBounds = Annotated[tuple[float, float], AfterValidator(_rising)]
Side = Annotated[int, Field(gt=0, le=4096)]
SupervisedTask = Literal["auto", "classification", "regression"]


class AugmentSettings(Settings):
    """Random changes to each training image, made on the device."""

    crop_padding: NonNegativeInt = 0
    """Pad by this many pixels on each side, then crop back at a random place."""
    padding_mode: Literal["zeros", "reflect"] = "zeros"
    """What `crop_padding` pads with."""
    resized_crop: AreaBounds | None = None
    """Crop a share of the area between these two, with sides from 3:4 to 4:3, and resize it: [0.08, 1]."""
    flip: bool = False
    """Mirror half of the images, left to right."""
    color_jitter: Probability = 0.0
    """Multiply brightness, contrast and saturation each by a factor within 1 ± this."""
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """Turn the hue by up to this share of a full circle, either way."""
    erase: Probability = 0.0
    """The probability of filling a random rectangle with the mean colour."""
    erase_area: AreaBounds = (0.02, 0.33)
    """The smallest and the largest share of the area that `erase` fills."""
    mixup: Annotated[float, Field(ge=0)] = 0.0
    """Blend each image and its label with another's, by a share drawn from Beta(this, this)."""
    cutmix: Annotated[float, Field(ge=0)] = 0.0
    """Paste in a rectangle of another image, its area drawn from Beta(this, this). With `mixup`, half get each."""
    mix_probability: Probability = 1.0
    """The share of images that get `mixup` or `cutmix`."""

    @model_validator(mode="after")
    def _one_kind_of_crop(self) -> Self:
        if self.crop_padding and self.resized_crop:
            raise ValueError("crop_padding and resized_crop are two ways to crop: keep one")
        return self


class ImageSettings(Settings):
    size: Side | None = None
    """The side of the square that the model sees. Default: a published model's, else the data's own."""
    mean: tuple[float, ...] | None = None
    """To subtract from each channel, with pixels from 0 to 1. Default: a published model's, else measured."""
    std: tuple[PositiveFloat, ...] | None = None
    """To divide each channel by. Default: a published model's, else measured."""
    augment: AugmentSettings = Field(default_factory=AugmentSettings)
    """Random changes to each training image."""


class SplitSettings(Settings):
    val_fraction: Fraction = 0.1
    """The share of the samples, and of each class, that is held out for validation. For `eval`, 1 is all."""
    split_seed: NonNegativeInt | None = None
    """Decides which samples are held out. Default: the run's `seed`."""


class TokenizedSettings(Settings):
    tokenizer: NameOrPath | None = None
    """`char`, `byte`, `bpe`, `hf:OWNER/NAME`, or a folder with a tokenizer.json. Default: a published model's."""
    vocab_size: Annotated[int, Field(ge=258)] = 4096
    """How many tokens `bpe` learns, at most."""
    context: PositiveInt | None = None
    """Tokens in a sample. Default: the model's context."""


class DigitsSettings(ImageSettings):
    """1,797 handwritten digits of 8×8, shipped in the package."""

    type: Literal["digits"]


class PublishedImagesSettings(ImageSettings):
    """A published set of small images. Its test set is the validation set."""

    type: Literal["mnist", "fashion_mnist", "cifar10", "cifar100"]
    path: ConfigPath | None = None
    """A folder with the published files. Without it they are downloaded once, and cached."""


class ImageFolderSettings(ImageSettings, SplitSettings):
    """Photos, in a folder for each class."""

    type: Literal["image_folder"]
    path: ConfigPath
    """Holds the class folders, or `train/` and `val/`, which hold them."""
    size: Side | None = None
    """The side of the square that the model sees. Default: a published model's, else 224."""
    crop_fraction: Annotated[float, Field(ge=0.25, le=1)] | None = None
    """The share of a photo's shorter side that validation sees. Default: a published model's, else 1."""
    skip_unreadable: bool = False
    """Leave out damaged images with a warning, instead of stopping."""
    stream: bool | None = None
    """Decode images as they are needed, instead of keeping all on the device. Default: above 2 GiB of pixels."""
    workers: NonNegativeInt | None = None
    """Threads that decode images; 0 decodes in the training thread. Default: one for each core, up to 32."""


class CsvSettings(TokenizedSettings, SplitSettings):
    """A table with a header row, as CSV or TSV."""

    type: Literal["csv"]
    path: ConfigPath
    """The table."""
    val_path: ConfigPath | None = None
    """A second table, for validation, in place of `val_fraction`."""
    target: str
    """The column to predict."""
    task: SupervisedTask = "auto"
    """`auto` is classification for words and for up to 20 different whole numbers, else regression."""
    standardize_targets: bool = True
    """Train a regression on targets of mean 0 and variance 1. Predictions are in the target's units either way."""
    text: str | None = None
    """A column to tokenize. It is then the model's only input."""
    ignore: tuple[str, ...] = ()
    """Columns to leave out, such as ids."""
    categorical: tuple[str, ...] = ()
    """Columns whose cells are names, even where they look like numbers."""
    delimiter: Annotated[str, AfterValidator(_one_character)] | None = None
    """What separates the cells: a character, or `tab`. Default: found from the file."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. Default: found from the file."""
    encoding: str | None = None
    """The file's encoding. Default: UTF-8 or UTF-16, else Windows-1252."""
    day_first: bool | None = None
    """Whether 01/02/2024 is in February. Default: found from the file."""


class NpzSettings(ImageSettings):
    """NumPy arrays `x_train`, `y_train`, `x_val` and `y_val`, in one file."""

    type: Literal["npz"]
    path: ConfigPath
    """The .npz file."""
    task: SupervisedTask = "auto"
    """`auto` is classification for one integer or name a sample, else regression."""
    standardize_targets: bool = True
    """Train a regression on targets of mean 0 and variance 1. Predictions are in the target's units either way."""
    classes: PositiveInt | None = None
    """How many classes there are. Default: the largest training label, plus 1."""
    layout: Literal["auto", "nchw", "nhwc", "features"] = "auto"
    """The axes of `x_train`. `auto` takes three or four axes as images, with 1 to 4 channels first or last."""
    standardize: bool = True
    """Give each feature or channel mean 0 and variance 1, as measured on `x_train`."""


class TextSettings(TokenizedSettings):
    """Plain text, for a language model."""

    type: Literal["text"]
    path: ConfigPath | None = None
    """A file, a folder or a glob."""
    corpus: Literal["tiny_shakespeare"] | None = None
    """A published text, downloaded once and cached. `path` takes its place."""
    val_fraction: Fraction = 0.1
    """The share of the text, at its end, that is held out for validation. For `eval`, 1 is all."""
    encoding: str | None = None
    """The files' encoding. Default: UTF-8 or UTF-16, else Windows-1252."""

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if self.path is None and self.corpus is None:
            raise ValueError("text needs `path`: a file, a folder or a glob")
        return self


class TokensSettings(Settings):
    """Token ids in nanoGPT or llm.c `.bin` shards, which are read as needed."""

    type: Literal["tokens"]
    path: ConfigPath
    """A folder, a file or a glob. Shards with `val` in their names are the validation set."""
    tokenizer: NameOrPath | None = None
    """What made the ids: `byte`, `hf:OWNER/NAME` or a folder. Default: a published model's, or one by the shards."""
    vocab_size: PositiveInt | None = None
    """How many ids there are. Default: the tokenizer's number."""
    context: PositiveInt | None = None
    """Tokens in a sample. Default: the model's context."""
    dtype: Literal["uint16", "uint32"] | None = None
    """Of shards without a header. Default: uint16, or uint32 for more than 65,536 ids."""
    val_fraction: Fraction = 0.01
    """The share of the tokens, at their end, that is held out if no shard is named `val`. For `eval`, 1 is all."""
    val_tokens: PositiveInt | None = None
    """Evaluate on only the first so many validation tokens."""


DataSettings = Annotated[
    DigitsSettings
    | PublishedImagesSettings
    | ImageFolderSettings
    | CsvSettings
    | NpzSettings
    | TextSettings
    | TokensSettings,
    Field(discriminator="type"),
]
