"""The `data:` block, for images."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, model_validator

from fastnn.config.base import ConfigPath, Settings
from fastnn.data.settings import BalanceSettings, DataType, Probability, SplitSettings


def _rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if not 0 < bounds[0] <= bounds[1] <= 1:
        raise ValueError("give [smallest, largest], as shares of the image's area: above 0 and at most 1")
    return bounds


AreaBounds = Annotated[tuple[float, float], AfterValidator(_rising)]
Side = Annotated[int, Field(gt=0, le=4096)]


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


class ImageSettings(DataType):
    preprocessors: ClassVar[Mapping[str, str]] = {"image": "fastnn.data.images.preprocessor:ImagePreprocessor"}

    size: Side | None = None
    """The side of the square that the model sees. Default: a published model's, else the data's own."""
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


class ImageFolderSettings(ImageSettings, SplitSettings, BalanceSettings):
    """Photos, in a folder for each class."""

    opener: ClassVar[str] = "fastnn.data.images.folder:open_image_folder"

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
