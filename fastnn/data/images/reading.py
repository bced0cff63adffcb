"""Image files, as cameras, microscopes and editors write them."""

import functools
import io
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile, get_sampling
from PIL.TiffImagePlugin import TiffImageFile

from fastnn.errors import UserError

MAX_PIXELS = 300_000_000
_FORMATS = {
    "JPEG": ".jpg .jpeg .jpe .jfif .mpo",
    "PNG": ".png",
    "WEBP": ".webp",
    "AVIF": ".avif",
    "HEIF": ".heic .heif",
    "GIF": ".gif",
    "BMP": ".bmp",
    "TIFF": ".tif .tiff",
    "PPM": ".ppm .pgm .pbm .pnm",
}
SUFFIXES = tuple(" ".join(_FORMATS.values()).split())
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SMALLEST_PLAIN = 32  # pixels, of a side
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # in a JPEG's scan, other than a restart
_SIDEWAYS = (5, 6, 7, 8)  # of EXIF's orientations
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class UnreadableImageError(UserError):
    def __init__(self, file: str, reason: str) -> None:
        super().__init__(f"cannot read {file}: {reason}")
        self.file, self.reason = file, reason

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (self.file, self.reason)


class MissingImageError(UnreadableImageError):
    """The file system's fault, which may pass, and not the content's."""


class Header(NamedTuple):
    height: int  # when upright
    width: int
    is_deep: bool


class PlainJpeg(NamedTuple):
    data: bytes
    size: tuple[int, int]  # height and width


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


@functools.cache
def _formats() -> list[str]:
    """Those that Pillow may try. Some of its others start outside programs."""
    if Image.MAX_IMAGE_PIXELS is not None:  # its own limit is below what a phone takes
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    warnings.filterwarnings("ignore", module=r"PIL\.")  # about odd metadata, and with no file named
    try:
        import pillow_heif

        pillow_heif.register_heif_opener()
    except ImportError:
        pass
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def file_bytes(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise MissingImageError(path, str(error.strerror)) from error


@contextmanager
def blamed_on(file: str) -> Iterator[None]:
    """Decoders raise every kind of error on a damaged file."""
    try:
        yield
    except (MemoryError, UnreadableImageError):
        raise
    except Exception as error:
        raise UnreadableImageError(file, str(error).strip() or type(error).__name__) from error


def _check_size(pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels")


def open_image(data: bytes) -> ImageFile.ImageFile | np.ndarray:
    """With only its header read; or the values of a TIFF that Pillow cannot read, such as float RGB."""
    try:
        image = Image.open(io.BytesIO(data), formats=_formats())
    except Image.DecompressionBombError:
        _check_size(MAX_PIXELS + 1)
    except UnidentifiedImageError:
        if data.startswith(_TIFF_STARTS):
            return _tiff_values(data)
        if data[4:8] == b"ftyp" and "HEIF" not in _formats():
            raise ValueError("HEIC needs pillow-heif: run `pip install pillow-heif`") from None
        raise ValueError("it is not an image in a known format" if data else "it is empty") from None
    _check_size(image.width * image.height)
    return _tiff_values(data) if isinstance(image, TiffImageFile) and _is_misread(image) else image


def _is_misread(image: TiffImageFile) -> bool:
    """Pillow opens these kinds of deep TIFF, and gives wrong values."""
    tags = image.tag_v2
    is_swapped = tags.prefix == b"MM" and image.mode in ("I", "F") and tags.get(ExifTags.Base.Compression, 1) != 1
    is_plain = tags.get(ExifTags.Base.PlanarConfiguration, 1) == 1 and 1 not in tags.get(ExifTags.Base.ExtraSamples, ())
    return max(tags.get(ExifTags.Base.BitsPerSample, (1,))) > 8 and (
        is_swapped or not (is_plain or has_deep_mode(image))
    )


def _tiff_values(data: bytes) -> np.ndarray:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        page = tiff.pages.first
        _check_size(page.imagelength * page.imagewidth)
        bands = page.samplesperpixel - sum(map(bool, page.extrasamples))  # less any alpha
        if bands not in (1, 3):
            raise ValueError(f"it has {bands} bands, and a photo has 1 or 3: use data.type npz")
        return np.atleast_3d(np.moveaxis(page.asarray(), 0, 2) if page.axes == "SYX" else page.asarray())[..., :bands]


def header(data: bytes) -> Header:
    image = open_image(data)
    if isinstance(image, np.ndarray):
        return Header(image.shape[0], image.shape[1], True)
    is_deep = has_deep_mode(image) or _has_deep_colour(image)
    exif = Image.Image.getexif(image)  # a PNG's own method would decode it
    # A TIFF's size is upright already.
    is_sideways = image.format != "TIFF" and exif.get(ExifTags.Base.Orientation) in _SIDEWAYS
    return Header(*(image.size if is_sideways else image.size[::-1]), is_deep)


def plain_jpeg(data: bytes) -> PlainJpeg | None:
    """If it is one that a GPU's JPEG engine decodes as Pillow would: whole, baseline, upright, and grey or YCbCr."""
    if not (data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9")):
        return None
    image = open_image(data)
    if not isinstance(image, JpegImageFile) or image.format != "JPEG" or min(image.size) < _SMALLEST_PLAIN:
        return None
    is_rgb = image.info.get("adobe_transform") == 0 or bytes(layer[0] for layer in image.layer) == b"RGB"
    is_usual = image.mode == "L" or (get_sampling(image) >= 0 and not is_rgb)  # 4:4:4, 4:2:2 or 4:2:0
    # An engine would decode on past a stray marker, where Pillow reports the damage. Pillow has read up to the scan.
    if not image.fp or _MARKER.search(data, image.fp.tell(), len(data) - 2):
        return None
    is_upright = image.getexif().get(ExifTags.Base.Orientation) not in range(2, 9)
    return PlainJpeg(data, image.size[::-1]) if is_usual and is_upright and "progressive" not in image.info else None


def upright(image: Image.Image) -> Image.Image:
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return image


def has_deep_mode(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _raw_mode(arguments: str | tuple | None) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _has_deep_colour(image: ImageFile.ImageFile) -> bool:
    """Pillow has no mode for it, and keeps 8 bits."""
    if not image.tile:
        return False
    decoder, _, _, arguments = image.tile[0]
    if decoder == "ppm" and isinstance(arguments, tuple):
        return arguments[1] > 255
    return _raw_mode(arguments)[:-1] in ("RGB;16", "RGBA;16", "RGBX;16", "LA;16")


def deep_values(data: bytes) -> np.ndarray | None:
    """The upright values, as (H, W) or (H, W, 1 or 3), of a file with more than 8 bits for each."""
    image = open_image(data)
    if isinstance(image, np.ndarray):
        return image
    if has_deep_mode(image):
        return np.asarray(upright(image))
    if not _has_deep_colour(image):
        return None
    if image.format == "PPM":
        return np.ndarray((image.height, image.width, 3), ">u2", data, image.tile[0].offset)
    if _raw_mode(image.tile[0].args) == "LA;16B":  # taken for 8-bit RGBA, its four bytes come as they are
        image.tile = [tile._replace(args="RGBA") for tile in image.tile]
        return np.asarray(upright(image)).view(">u2")[..., 0]
    # Pillow keeps the high bytes. Told the other byte order, it keeps the low ones.
    swapped = Image.open(io.BytesIO(data), formats=_formats())
    swapped.tile = [tile._replace(args=_in_other_order(tile.args)) for tile in swapped.tile]
    high, low = (np.asarray(upright(each))[..., :3] for each in (image, swapped))
    return high.astype(np.uint16) << 8 | low


def _in_other_order(arguments: str | tuple | None) -> str | tuple:
    mode = _raw_mode(arguments)
    mode = mode[:-1] + _OTHER_BYTE[mode[-1]]
    return (mode, *arguments[1:]) if isinstance(arguments, tuple) else mode


def eight_bit(image: Image.Image | np.ndarray, mode: str) -> Image.Image:
    if isinstance(image, np.ndarray) or has_deep_mode(image):  # Pillow's own conversion would clip these at 255
        is_float = np.asarray(image).dtype.kind == "f"
        values = np.nan_to_num(np.asarray(image, np.float32))
        ranges = (1, 255, 65535) if is_float else (65535,)
        white = next((limit for limit in ranges if values.max() <= limit), values.max())
        levels = np.rint(values.clip(0) * (255 / white)).astype(np.uint8)
        image = Image.fromarray(levels[..., 0] if levels.shape[2:] == (1,) else levels)
    if image.has_transparency_data:  # on white, as viewers show it
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
