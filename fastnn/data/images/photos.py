"""What all data made of photo files shares: how they are framed, checked, measured and cached."""

import logging
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

from fastnn.core.backend import Backend
from fastnn.core.cache import cache_root
from fastnn.core.cpu import usable_cores
from fastnn.data import cache, labels
from fastnn.data.base import Batches, ModelNeeds, Shard, Split, ValidationBatches
from fastnn.data.images.dataset import picture
from fastnn.data.images.frames import Frames
from fastnn.data.images.framing import Fit
from fastnn.data.images.legend import Legend
from fastnn.data.images.preprocessor import (
    ImagePreprocessor,
    Published,
    chosen_size,
    inherited_from,
    kept_size,
    measured_ids,
    statistics,
)
from fastnn.data.images.reading import UnreadableImageError
from fastnn.data.images.renderer import check_augment
from fastnn.data.images.settings import PhotoSettings
from fastnn.data.images.streaming import CropBatches, Loading, PhotoBatches, PhotoEvaluation
from fastnn.data.images.survey import Survey, share_shown
from fastnn.data.order import InTurn, Order
from fastnn.data.resident import ArrayDataset, Samples
from fastnn.errors import UserError

logger = logging.getLogger("fastnn")
_COUNTED_MASKS = 512
_MOST_WORKERS = 32  # by default
_LEAST_SHOWN = 0.6  # of a photo: a square shows more of 3:2, and less of 16:9


def survey_of(files: np.ndarray, settings: PhotoSettings) -> Survey:
    return Survey(files, min(_MOST_WORKERS, usable_cores()) if settings.workers is None else settings.workers)


class Photos:
    """The photos for training and validation, before they are split.

    A small set is decoded whole, and `usable` leaves out what is unreadable. So is any set of a run by fastnn 0.1,
    whose fingerprint and split stand on that. Of `images`, only the framing is final unless it is the `known` one.
    """

    def __init__(
        self,
        survey: Survey,
        settings: PhotoSettings,
        needs: ModelNeeds,
        known: ImagePreprocessor | None,
        legend: Legend | None = None,
    ) -> None:
        self.survey, self.settings, self._is_fitted = survey, settings, known is not None
        self._inherited = inherited_from(needs)
        self.images = known.overridden(settings) if known else self._unmeasured(legend)
        self._digests = None
        self.usable = np.arange(len(survey.files))
        if survey.is_small or self.images.legacy:
            self._digests = survey.digests(self.frames("train"), settings.skip_unreadable)
            self.usable = np.flatnonzero(self._digests)

    def _unmeasured(self, legend: Legend | None) -> ImagePreprocessor:
        settings, inherited = self.settings, self._inherited
        size, (fit, fraction) = (
            chosen_size(settings, inherited, (224, 224)),
            _fitting(settings, inherited, bool(legend)),
        )
        channels = 1 if len(inherited.get("mean") or ()) == 1 else 3
        if fit == "crop" and (shown := share_shown(self.survey.headers, size)) < _LEAST_SHOWN:
            logger.warning(
                "Cropping to the shape of %d×%d hides %.0f%% or more of most photos. To keep all of them, set data.fit "
                "to pad or stretch, or give data.size their shape, as [height, width].",
                *size,
                100 * (1 - shown),
            )
        return ImagePreprocessor(
            *(kept_size(size, fraction), size, size),
            mean=(0.0,) * channels,
            std=(1.0,) * channels,
            interpolation=settings.interpolation or inherited.get("interpolation") or "bicubic",
            fit=fit,
            value_range=settings.value_range or inherited.get("value_range") or self.survey.value_range(),
            legend=legend,
            rounds_down=inherited.get("rounds_down", False),
        )

    def frames(self, split: Split, count: int | None = None) -> Frames:
        """How that split is loaded. It has `count` photos, or else may have all."""
        images, survey = self.images, self.survey
        whole = split == "train" and bool(self.settings.augment.resized_crop) and not images.legacy
        frames = Frames(images.framing, images.legend, whole)
        if self.settings.cache is False:
            return frames
        folder = cache_root() / "data" / "frames"
        frame_bytes, count = frames.bytes_for(survey.pixels), count or len(survey.files)
        fills = self.settings.cache or _is_worth_caching(count * frame_bytes, count * survey.file_bytes, folder)
        return replace(frames, cache=str(folder), fills_cache=fills)

    def dataset(
        self,
        rows: Mapping[Split, np.ndarray],
        targets: np.ndarray,
        test: Samples | None,
        images: ImagePreprocessor,
        root: Path,
    ) -> "PhotoDataset":
        """`rows` index the files and `targets`. `images` is this one's own, with what the targets mean filled in."""
        if not len(rows["val"]):
            raise UserError("no photo is left for validation", ("data",))
        if self._digests is None:
            content = self.survey.outline()
        else:
            content = [self._digests[self.usable]]
            self.warn_of_copies(self._digests, rows)
        held = self.usable.searchsorted(rows["val"])
        fingerprint = cache.fingerprint(*content, targets[self.usable], held, *images.class_names or ())
        if not self._is_fitted:
            mean, std = statistics(self.settings, self._inherited, self._measured_pixels(rows["train"]))
            images = replace(images, mean=mean, std=std)
        self.images = images
        splits = {split: Samples(self.survey.files[each], targets[each]) for split, each in rows.items()}
        splits |= {"test": test} if test else {}
        return PhotoDataset(self, rows, splits, fingerprint, root)

    def _measured_pixels(self, train: np.ndarray) -> np.ndarray:
        is_given = (self.settings.mean and self.settings.std) or self._inherited.get("mean")
        files = self.survey.sample(train, 8 if is_given else len(measured_ids(len(train), self.images.kept)))
        if not (pixels := [frame.pixels for frame in self.survey.readable(self.frames("val").load, files)]):
            self.survey.digests(self.frames("val"), self.settings.skip_unreadable)
            raise UserError("too few of the training photos can be read", ("data",))
        return np.stack(pixels)

    def warn_of_copies(self, digests: np.ndarray, rows: Mapping[Split, np.ndarray]) -> None:
        val = rows["val"][digests[rows["val"]] != 0]
        if (repeated := val[np.isin(digests[val], digests[rows["train"]])]).size:
            logger.warning(
                "Validation images with an exact copy in training flatter the score: %s.",
                labels.listed(self.survey.files[repeated, 0].tolist(), 3),
            )

    def verify(self, rows: Mapping[Split, np.ndarray]) -> None:
        if self._digests is None:
            self.warn_of_copies(self.survey.digests(self.frames("train"), self.settings.skip_unreadable), rows)


def _fitting(settings: PhotoSettings, inherited: Published, has_masks: bool) -> tuple[Fit, float]:
    """The fit and the crop fraction. A published model with no crop fraction takes a whole photo, stretched."""
    their_fit: Fit = inherited.get("fit") or ("stretch" if inherited and not inherited.get("crop_fraction") else "crop")
    if has_masks:  # a crop would leave part of each photo with no prediction
        return settings.fit or ("pad" if their_fit == "pad" else "stretch"), settings.crop_fraction or 1.0
    fit = settings.fit or ("crop" if settings.crop_fraction and "fit" not in inherited else their_fit)
    return fit, settings.crop_fraction or (fit == their_fit and inherited.get("crop_fraction")) or 1.0


def _is_worth_caching(frame_bytes: float, file_bytes: float, folder: Path) -> bool:
    """Reading frames beats decoding them only if they stay in the page cache, or are smaller than their files."""
    free = shutil.disk_usage(next(each for each in folder.absolute().parents if each.exists())).free
    return frame_bytes < min(free / 2, max(psutil.virtual_memory().total / 2, file_bytes))


class PhotoDataset(ArrayDataset):
    """Its inputs are rows of file names. Masks are read with their photos, and have placeholders among the targets."""

    def __init__(
        self,
        photos: Photos,
        rows: Mapping[Split, np.ndarray],
        splits: Mapping[Split, Samples],
        fingerprint: str,
        root: Path,
    ) -> None:
        check_augment(photos.settings.augment, photos.images)
        super().__init__(photos.images.info(), splits, photos.images, fingerprint, root)
        self._photos, self._rows = photos, rows
        self.names = {
            split: [file.removeprefix(f"{root}{os.sep}") for file in samples.inputs[:, 0]]
            for split, samples in splits.items()
            if split != "train"
        }

    def _loading(self, split: Split) -> Loading:
        photos = self._photos
        frames, survey = photos.frames(split, self.sizes[split]), photos.survey
        # A small set has been decoded already, and a mask takes a worker as long as its photo.
        allows_nvjpeg = photos.settings.nvjpeg and not survey.is_small and not frames.legend
        return Loading(self.splits[split], frames, survey.workers, photos.settings, allows_nvjpeg)

    def batches(self, backend: Backend, order: Order, split: Split) -> Batches:
        loading = self._loading(split)
        kind = CropBatches if loading.frames.whole else PhotoBatches
        return kind(backend, loading, self._photos.images, self._photos.settings.augment, order)

    def eval_batches(self, split: Split, backend: Backend, batch_size: int, shard: Shard) -> ValidationBatches:
        order = InTurn(self.sizes[split], batch_size, shard)
        return PhotoEvaluation(backend, self._loading(split), self._photos.images, order)

    def picture(self, split: Split, sample_id: int) -> np.ndarray | None:
        try:
            frame = self._photos.frames("val").load(self.splits[split].inputs[sample_id])
        except UnreadableImageError:
            return None
        return picture(frame.pixels, self._photos.images)

    def targets(self, split: Split) -> np.ndarray:
        """Of masks, an even spread: enough to count each class's share of the pixels."""
        if not self._photos.images.legend:
            return super().targets(split)
        files, frames, masks = self.splits[split].inputs, self._photos.frames("val"), []
        for row in files[:: -(-len(files) // _COUNTED_MASKS)]:
            with suppress(UnreadableImageError):
                masks.append(frames.load(row).mask)
        return np.array(masks)

    def verify(self) -> None:
        self._photos.verify(self._rows)
