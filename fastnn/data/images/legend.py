"""Which class each grey level, palette index or colour of a mask stands for."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor

from fastnn.data import labels
from fastnn.data.base import IGNORED
from fastnn.data.images.reading import blamed_on, deep_values, file_bytes, open_image, upright
from fastnn.errors import UserError

logger = logging.getLogger("fastnn")

# A pixel's code is its grey level or its palette index; or, for a colour that is not grey, this plus 0xRRGGBB.
_COLOUR = 1 << 24
_WHITE = 255
_MOST_CLASSES = 2**15  # a mask is held as int16
_MOST_FOUND = 256  # more kinds of pixel than this are no classes, unless the config lists them
_CLASSES = ("data", "classes")
Spelling = int | str | tuple[int, int, int]  # of a code, in a config


@dataclass(frozen=True)
class Legend:
    codes: tuple[int, ...]  # for each class
    ignored: int | None = None
    indexed: bool = True  # a palette's indices count, and not its colours

    def ignoring(self, value: Spelling | None) -> Legend:
        return self if value is None else replace(self, ignored=_code(value))

    def classes_in(self, data: bytes) -> np.ndarray:
        """A mask file's class numbers, as int16 (H, W)."""
        pixels = _codes(_opened(data), self.indexed)
        number_of = dict(zip(self.codes, range(len(self.codes)), strict=True))
        number_of |= {} if self.ignored is None else {self.ignored: IGNORED}
        codes, numbers = np.array(sorted(number_of.items())).T
        at = codes.searchsorted(pixels).clip(max=len(codes) - 1)
        if (strange := codes[at] != pixels).any():
            row, column = divmod(int(strange.argmax()), strange.shape[1])
            raise ValueError(
                f"it has {_spelled(pixels.item(row, column))} at x={column}, y={row}, and the classes are "
                f"{_listed(self.codes)}: see data.classes and data.ignore_index"
            )
        return numbers.astype(np.int16)[at]


def _opened(data: bytes) -> Image.Image:
    if (values := deep_values(data)) is None:
        image = open_image(data)
        assert isinstance(image, Image.Image)
        if image.format == "JPEG":
            raise ValueError("JPEG blurs the values that stand for classes: save it as PNG, from the original labels")
        return upright(image)
    if not np.array_equal(whole := np.nan_to_num(values).astype(np.int32), values):
        raise ValueError("its values are not all whole numbers, as those of classes are")
    if whole.shape[2:] == (3,):  # class numbers as they are, or colours of 16 bits
        return Image.fromarray((whole >> 8 if whole.max() > _WHITE else whole).astype(np.uint8))
    return Image.fromarray(whole.reshape(whole.shape[:2]))


def _codes(image: Image.Image, indexed: bool) -> np.ndarray:
    if image.mode in ("L", "I") or (image.mode == "P" and indexed):
        return np.asarray(image)
    return _colour_codes(np.asarray(image.convert("RGB")))


def _colour_codes(colours: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(colours.astype(np.int32), -1, 0)
    return np.where((red == green) & (green == blue), red, _COLOUR | red << 16 | green << 8 | blue)


def _code(spelling: Spelling) -> int:
    if isinstance(spelling, int):
        return spelling
    try:
        return int(_colour_codes(np.array(ImageColor.getrgb(spelling)[:3] if isinstance(spelling, str) else spelling)))
    except ValueError:
        raise UserError(f'{spelling!r} is no colour: write "#804080" or [128, 64, 128]', _CLASSES) from None


def _spelled(code: float) -> str:
    return f'"#{int(code) - _COLOUR:06x}"' if code >= _COLOUR else f"{code:g}"


def _listed(codes: Sequence[int]) -> str:
    return labels.listed([*map(_spelled, codes)])


class Kind(NamedTuple):
    """Of pixel. Only a palette makes the two codes differ."""

    by_index: int
    by_colour: int
    in_palette: bool


def kinds_of_pixel(path: str) -> set[Kind]:
    with blamed_on(path):
        image = _opened(file_bytes(path))
        pixels = _codes(image, indexed=True).ravel()
        found = np.unique(np.append(pixels[:-1][pixels[1:] != pixels[:-1]], pixels[-1])).astype(np.int64)
        if image.mode != "P":
            return {Kind(code, code, False) for code in found[: _MOST_CLASSES + 1].tolist()}
        palette = np.zeros((256, 3), np.uint8)
        colours = image.getpalette() or []
        palette.flat[: len(colours)] = colours
        return {Kind(index, int(_colour_codes(palette[index])), True) for index in found.tolist()}


def choose_legend(
    kinds: set[Kind], classes: Sequence[str] | Mapping[str, Spelling] | None, ignore: Spelling | None
) -> tuple[Legend, tuple[str, ...]]:
    """The legend and the classes' names, from the config and from the `kinds_of_pixel` of some of the masks."""
    ignored = None if ignore is None else _code(ignore)
    if isinstance(classes, Mapping):
        legend = Legend(
            tuple(map(_code, classes.values())), ignored, all(isinstance(each, int) for each in classes.values())
        )
        if len({*legend.codes, ignored}) <= len(classes):
            raise UserError("two classes, or a class and data.ignore_index, have the same value", _CLASSES)
        return legend, tuple(classes)

    indexed = isinstance(ignore, int | None) and _indices_count(kinds)
    found = sorted({kind.by_index if indexed else kind.by_colour for kind in kinds} - {ignored})
    if len(found) > max(_MOST_FOUND, len(classes or ())):
        raise UserError(
            f"the masks have {len(found):,} different values. A mask has one for each class: save it as PNG, "
            "with no smoothing at the edges",
            ("data", "masks"),
        )
    count = len(classes) if classes else _count_of(found)
    if found == [0, _WHITE] and count == 2:
        codes = found
    elif _are_numbers(set(found), count, ignored):
        codes = list(range(count))
        if ignored is None and count <= _WHITE and _WHITE in found:
            logger.info("Pixels of 255 in the masks are ignored, as with data.ignore_index=255.")
            ignored = _WHITE
    elif len(found) == count:
        codes = found
        if classes:
            logger.warning(
                "The masks do not hold class numbers, so their values are given to the classes in rising order. If "
                "that is wrong, correct this: data.classes: {%s}",
                ", ".join(f"{name}: {_spelled(code)}" for name, code in zip(classes, codes, strict=True)),
            )
    else:
        raise UserError(
            f"the masks hold {_listed(found)}, and there are {count} classes. List every class, give each its value "
            'as in `classes: {sky: 7, road: "#804080"}`, or set data.ignore_index',
            _CLASSES,
        )
    if count < 2 or (found == [0] and any(kind.by_colour == _WHITE for kind in kinds)):
        raise UserError(
            f"only one class is in the masks, {_listed(found)}. If white marks the second, remove data.ignore_index",
            _CLASSES,
        )
    if len(found) < 2:
        logger.warning("The masks that were looked at hold only one class, %s.", _listed(found))
    if not classes:
        logger.info("The masks have %d classes, which data.classes can name: %s.", count, _listed(codes))
    return Legend(tuple(codes), ignored, indexed), tuple(classes or (_spelled(code).strip('"') for code in codes))


def _indices_count(kinds: set[Kind]) -> bool:
    """Not where a program that shrinks PNG files has given each a palette of its own colours or grey levels."""
    entries = [kind for kind in kinds if kind.in_palette]
    if len({kind.by_index for kind in entries}) < len(entries):
        return False
    greys = {kind.by_colour for kind in entries}
    are_class_numbers = len(greys) == len(entries) and greys != {0, _WHITE} and _are_numbers(greys, len(greys), None)
    return not (entries and are_class_numbers)


def _are_numbers(codes: set[int], count: int, ignored: int | None) -> bool:
    return all(0 <= code < count for code in codes - {_WHITE if ignored is None else ignored})


def _count_of(found: Sequence[int]) -> int:
    """With no classes listed: values that leave few gaps are class numbers, and each of any others is a class."""
    numbers = [code for code in found if code != _WHITE]
    return max(numbers) + 1 if len(numbers) > 1 and max(numbers) < 2 * len(numbers) + 16 else len(found)
