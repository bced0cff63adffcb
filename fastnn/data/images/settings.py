"""The `data:` block, for images."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, FiniteFloat, NonNegativeInt, PositiveFloat, model_validator

from fastnn.config.base import ConfigPath, Settings
from fastnn.data.settings import BalanceSettings, DataType, Probability, SplitSettings
from fastnn.data.tables.settings import LabelledTableSettings


def _rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if not 0 < bounds[0] <= bounds[1] <= 1:
        raise ValueError("give [smallest, largest], as shares of the image's area: above 0 and at most 1")
    return bounds


def _apart(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("give [black, white], the lower first")
    return bounds


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(names)) < max(len(names), 2):
        raise ValueError("give two or more different names, the background's too")
    return names


AreaBounds = Annotated[tuple[float, float], AfterValidator(_rising)]
Side = Annotated[int, Field(gt=0, le=4096)]
Byte = Annotated[int, Field(ge=0, le=255)]
MaskValue = Annotated[int, Field(ge=0, le=65535)] | str | tuple[Byte, Byte, Byte]


class RandAugmentSettings(Settings):
    ops: Annotated[int, Field(ge=1, le=16)] = 2
    """How many changes each image gets, one after another."""
    magnitude: Annotated[float, Field(ge=0, le=30)] = 9
    """How strong they are, from 0 to 30."""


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
    vertical_flip: bool = False
    """Mirror half of the images, top to bottom."""
    rotate: Annotated[float, Field(ge=0, le=180)] = 0.0
    """Turn each image by up to so many degrees, either way."""
    rand_augment: RandAugmentSettings | bool | None = None
    """Give each image `ops` of RandAugment's 14 changes, at `magnitude`. `true` is 2 changes at 9."""
    trivial_augment: bool = False
    """Give each image one of those changes, at a random magnitude in TrivialAugment's wide ranges."""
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
    def _one_of_each_kind(self) -> Self:
        if self.crop_padding and self.resized_crop:
            raise ValueError("crop_padding and resized_crop are two ways to crop: keep one")
        if self.rand_augment and self.trivial_augment:
            raise ValueError("rand_augment and trivial_augment are two policies for the same changes: keep one")
        return self


class ImageSettings(DataType):
    preprocessors: ClassVar[Mapping[str, str]] = {"image": "fastnn.data.images.preprocessor:ImagePreprocessor"}

    size: Side | tuple[Side, Side] | None = None
    """What the model sees: a square's side, or [height, width]. Default: a published model's, else the data's own."""
    mean: tuple[float, ...] | None = None
    """To subtract from each channel, with pixels from 0 to 1. Default: a published model's, else measured."""
    std: tuple[PositiveFloat, ...] | None = None
    """To divide each channel by. Default: a published model's, else measured."""
    augment: AugmentSettings = Field(default_factory=AugmentSettings)
    """Random changes to each training image."""


class DigitsSettings(ImageSettings):
    """1,797 handwritten digits of 8×8, shipped in the package."""

    opener: ClassVar[str] = "fastnn.data.images.published:open_digits"

    type: Literal["digits"]


class PublishedImagesSettings(ImageSettings, BalanceSettings):
    """A published set of small images. Its test set is the validation set."""

    opener: ClassVar[str] = "fastnn.data.images.published:open_published"

    type: Literal["mnist", "fashion_mnist", "cifar10", "cifar100"]
    path: ConfigPath | None = None
    """A folder with the published files. Without it they are downloaded once, and cached."""


class PhotoSettings(ImageSettings):
    size: Side | tuple[Side, Side] | None = None
    """What the model sees: a square's side, or [height, width]. Default: a published model's, else 224."""
    fit: Literal["crop", "pad", "stretch"] | None = None
    """How a photo of another shape gets that of `size`. Default: a published model's way, else `crop`."""
    crop_fraction: Annotated[float, Field(ge=0.25, le=1)] | None = None
    """The share of a fitted photo's sides that validation sees. Default: a published model's, else 1."""
    interpolation: Literal["bicubic", "bilinear", "nearest", "lanczos"] | None = None
    """How photos are resized. Default: a published model's, else `bicubic`."""
    value_range: Annotated[tuple[FiniteFloat, FiniteFloat], AfterValidator(_apart)] | None = None
    """The values of black and white in images of more than 8 bits, such as [0, 4095]. Default: measured."""
    skip_unreadable: bool = False
    """Leave out damaged images with a warning, instead of refusing to start."""
    stream: bool | None = None
    """Load every batch from the host, instead of keeping photos on the device. Default: above 2 GiB of pixels."""
    cache: bool | None = None
    """Keep decoded photos on disk. Default: if they take under half of the memory, or less than their files."""
    nvjpeg: bool = True
    """Let a GPU that has JPEG engines decode the JPEGs of a large set, for `augment.resized_crop`."""
    workers: NonNegativeInt | None = None
    """How many photos are decoded at once; 0 decodes in the training thread. Default: one for each core, up to 32."""

    @property
    def decodes_on_gpu(self) -> bool:
        return self.nvjpeg and self.augment.resized_crop is not None


class ImageFolderSettings(PhotoSettings, SplitSettings, BalanceSettings):
    """Photos, in a folder for each class."""

    opener: ClassVar[str] = "fastnn.data.images.folder:open_image_folder"

    type: Literal["image_folder"]
    path: ConfigPath
    """Holds the class folders; or `train/`, `val/` and perhaps `test/`, which hold them."""


class ImageTableSettings(PhotoSettings, LabelledTableSettings):
    """Photos, and a table with a row for each: its file name, and one label, several labels or numbers."""

    opener: ClassVar[str] = "fastnn.data.images.table:open_image_table"

    type: Literal["image_table"]
    image: str
    """The column of file names."""
    root: ConfigPath | None = None
    """The folder that those names start from. Default: the table's."""


class ImageMasksSettings(PhotoSettings, SplitSettings, BalanceSettings):
    """Photos with a mask each, for segmentation. They are paired by the stems of their file names."""

    opener: ClassVar[str] = "fastnn.data.images.masks:open_image_masks"

    type: Literal["image_masks"]
    task: Literal["auto", "segmentation"] = "auto"
    """Masks are always for segmentation."""
    images: ConfigPath
    """The folder of photos."""
    masks: ConfigPath
    """The folder of masks: grey, palette or colour PNG files."""
    val_images: ConfigPath | None = None
    """Photos for validation, in place of `val_fraction`."""
    val_masks: ConfigPath | None = None
    """Their masks. Default: `masks`."""
    test_images: ConfigPath | None = None
    """Photos for `eval --split test`."""
    test_masks: ConfigPath | None = None
    """Their masks. Default: `masks`."""
    mask_suffix: str = ""
    """What follows a photo's stem in its mask's name, such as `_mask`."""
    classes: Annotated[tuple[str, ...], AfterValidator(_distinct)] | dict[str, MaskValue] | None = None
    """The names, in the order of their numbers; or each name with its grey level, palette index or colour."""
    ignore_index: MaskValue | None = None
    """The value of pixels that count for neither the loss nor the metrics."""
    fit: Literal["crop", "pad", "stretch"] | None = None
    """How a photo of another shape gets that of `size`. Default: `stretch`, so that every pixel is predicted."""
