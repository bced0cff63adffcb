"""Batches of photos, which workers load ahead of the step."""

import functools
import logging
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fastnn.core import dtypes
from fastnn.core.backend import Array, Backend
from fastnn.core.random import Noise
from fastnn.core.tensor import Tensor
from fastnn.data import labels
from fastnn.data.base import IGNORED, Batches, ValidationBatches
from fastnn.data.images.frames import Frames
from fastnn.data.images.framing import CROP_DRAWS
from fastnn.data.images.packing import Packing, Request
from fastnn.data.images.preprocessor import ImagePreprocessor
from fastnn.data.images.reading import MissingImageError, UnreadableImageError
from fastnn.data.images.renderer import SITE, Renderer
from fastnn.data.images.settings import AugmentSettings, PhotoSettings
from fastnn.data.images.workers import Buffer, Workers
from fastnn.data.order import InTurn, Order
from fastnn.data.prefetch import Job, Prefetcher
from fastnn.data.resident import Samples
from fastnn.errors import LoaderError, UserError
from fastnn.ops.crops import FILTERS, Piece, open_crop_feed

logger = logging.getLogger("fastnn")

_RESIDENT_BYTES = {"cpu": 64 << 20, "cuda": 2 << 30}  # of frames that stay on the device, by default
_SAMPLES_IN_A_JOB = 8
_MOST_DAMAGED = 0.05  # of the training photos, before a run stops
_CROP_SITE = SITE - 1
_ADVICE = "Raise data.workers if cores are free, set data.cache=true, or save the photos smaller."


@dataclass(frozen=True)
class Loading:
    """How the samples of one split are loaded. Their inputs are rows of file names: a photo, and any mask."""

    samples: Samples
    frames: Frames
    workers: Workers
    settings: PhotoSettings
    allows_nvjpeg: bool


@dataclass
class _Load:
    """What the workers bring for one step."""

    ids: np.ndarray  # the batch's samples. In evaluation, -1 pads it
    wanted: np.ndarray  # those that are not on the device
    buffer: Buffer
    pieces: np.ndarray  # a `Piece` for each of those
    problems: dict[int, UnreadableImageError] = field(default_factory=dict)


class PhotoBatches(Batches):
    """Frames go to the rows of an array on the device, from which the step renders: to a row for each place in the
    batch or, if all frames fit, for each sample. The last row is padding.

    A sample that proves damaged gives way to the next one, so a batch does not depend on when that was found.
    """

    def __init__(
        self, backend: Backend, loading: Loading, images: ImagePreprocessor, augment: AugmentSettings, order: Order
    ) -> None:
        self._backend, self._loading, self._order = backend, loading, order
        self._render = Renderer(backend, images, augment, order)
        self.specs, self.first_sample = self._render.specs, order.first_sample
        self._packing = Packing(loading.frames, order.size + self._render.partners, images.framing)
        self._damaged: set[int] = set()
        self._spare: list[Buffer] = []

        samples, framing = loading.samples, self._packing.framing
        fits = len(samples.inputs) * self._packing.room <= _RESIDENT_BYTES[backend.device.partition(":")[0]]
        stays = not loading.frames.whole and (fits if loading.settings.stream is None else not loading.settings.stream)
        self._is_resident = np.zeros(len(samples.inputs), bool) if stays else None
        rows = 1 + (len(samples.inputs) if stays else self._packing.count)
        target_shape = framing.kept if loading.frames.legend else samples.targets.shape[1:]
        self._pixels = backend.empty((rows, *framing.kept, framing.channels), framing.dtype)
        self._targets = backend.empty((rows, *target_shape), self._render.target_dtype)
        self._rows = backend.upload(np.full((1, self._packing.count), rows - 1, dtypes.int64))
        backend.write(self._pixels[-1:], np.zeros(1, framing.dtype))
        backend.write(self._targets[-1:], np.array([0 if dtypes.is_float(self._targets.dtype) else IGNORED]))
        if stays and not loading.frames.legend:
            backend.write(self._targets[:-1], samples.targets)

        end = order.steps if isinstance(order, InTurn) else None
        self._loader = Prefetcher(self._plan, loading.workers.count, end, _ADVICE)

    def _ids(self, step: int) -> np.ndarray:
        ids = self._order.ids(step, 1, self._render.partners)[0]
        while self._damaged and (is_damaged := np.isin(ids, list(self._damaged))).any():
            ids = (ids + is_damaged) % len(self._loading.samples.inputs)
        return ids

    def _requests(self, step: int, ids: np.ndarray) -> list[Request]:
        return [*map(Request, self._loading.samples.inputs[ids].tolist())]

    def _plan(self, step: int) -> tuple[_Load, list[Job]]:
        ids = self._ids(step)
        wanted = ids[ids >= 0]
        if self._is_resident is not None:
            wanted = np.unique(wanted[~self._is_resident[wanted]])
        buffer = self._spare.pop() if self._spare else self._loading.workers.buffer(self._packing.size)
        load = _Load(ids, wanted, buffer, np.empty((len(wanted), len(Piece._fields)), np.int64))
        weakref.finalize(load, self._spare.append, buffer)  # a job that was left behind by a jump may still write to it
        requests, size = self._requests(step, wanted), _SAMPLES_IN_A_JOB
        return load, [
            functools.partial(self._fill, load, at, requests[at : at + size]) for at in range(0, len(wanted), size)
        ]

    def _fill(self, load: _Load, first: int, requests: Sequence[Request]) -> None:
        try:
            results = self._loading.workers.call(self._packing.pack, load.buffer, first, requests)
        except LoaderError as error:
            files = labels.listed([each.files[0] for each in requests])
            raise LoaderError(f"{error}. It was reading one of {files}") from None
        for row, result in enumerate(results, first):
            if isinstance(result, UnreadableImageError):
                load.problems[int(load.wanted[row])] = result
            else:
                load.pieces[row] = result

    def _loaded(self, step: int) -> _Load:
        while (load := self._loader.get(step)).problems:
            for sample in sorted(load.problems.keys() - self._damaged):
                self._leave_out(sample, load.problems[sample])
        return load

    def _leave_out(self, sample: int, problem: UnreadableImageError) -> None:
        """Once work is under way, one bad file must not end it. A disk that has gone, or a wrong setting, must."""
        skips, samples = self._loading.settings.skip_unreadable, len(self._loading.samples.inputs)
        if isinstance(problem, MissingImageError) and not skips:
            raise UserError(f"{problem}. Put it back, or set data.skip_unreadable=true", ("data",))
        if len(self._damaged) + 1 >= min(samples, math.inf if skips else max(20, _MOST_DAMAGED * samples)):
            raise UserError(f"{problem}. That makes {len(self._damaged) + 1:,} of {samples:,} photos", ("data",))
        # Ranks other than the first show only errors, and the first may never meet this file.
        level = logging.WARNING if logger.isEnabledFor(logging.WARNING) else logging.ERROR
        logger.log(level, "Leaving out %s, which cannot be read: %s.", problem.file, problem.reason.rstrip("."))
        self._damaged.add(sample)

    def prepare(self, step: int) -> None:
        load = self._loaded(step)
        self._send(load)
        self._point_at(load)

    def _send(self, load: _Load) -> None:
        parts = [(self._pixels, self._packing.pixels(load.buffer))]
        if self._loading.frames.legend:
            parts.append((self._targets, self._packing.masks(load.buffer)))
        for rows, values in parts:
            if self._is_resident is None:
                self._backend.write(rows[: len(load.wanted)], values[: len(load.wanted)])
            else:
                for sample, frame in zip(load.wanted.tolist(), values, strict=False):
                    self._backend.write(rows[sample], frame)

    def _point_at(self, load: _Load) -> None:
        if self._is_resident is not None:
            self._is_resident[load.wanted] = True
        elif not self._loading.frames.legend:
            self._backend.write(self._targets[: len(load.wanted)], self._loading.samples.targets[load.wanted])
        rows = np.arange(len(load.ids)) if self._is_resident is None else load.ids
        self._backend.write(self._rows, np.where(load.ids < 0, len(self._pixels) - 1, rows)[None])

    def batch(self, key: Array) -> dict[str, Tensor]:
        return self._render(self._pixels, self._targets, self._rows, key)

    def close(self) -> None:
        self._loader.close()
        self._loading.workers.rest()


class CropBatches(PhotoBatches):
    """Random crops of whole frames. A GPU resizes them: it gets a plain JPEG whole, and of other photos the crop."""

    def __init__(
        self, backend: Backend, loading: Loading, images: ImagePreprocessor, augment: AugmentSettings, order: Order
    ) -> None:
        images = replace(images, kept=images.size, seen=images.size, fit="pad" if images.fit == "pad" else "stretch")
        super().__init__(backend, loading, images, augment.model_copy(update={"resized_crop": None}), order)
        self._feed = None
        if images.fit != "pad" and images.interpolation in FILTERS and images.channels == 3 and not images.value_range:
            keep = not loading.settings.stream
            self._feed = open_crop_feed(self._pixels[:-1], images.interpolation, loading.allows_nvjpeg, keep)
        self._packing = replace(self._packing, crop_areas=augment.resized_crop, device_resizes=bool(self._feed))
        self._refused: set[int] = set()  # by the GPU's decoder
        self._in_flight: _Load | None = None

    def _requests(self, step: int, ids: np.ndarray) -> list[Request]:
        draws = Noise(np.array([self._order.seed, step]), _CROP_SITE, 0, (self._order.whole, CROP_DRAWS)).to_numpy()
        draws = draws[(self.first_sample + np.arange(len(ids))) % len(draws)].tolist()
        on_gpu = [
            bool(self._feed and self._feed.decodes_jpegs) and sample not in self._refused for sample in ids.tolist()
        ]
        return [*map(Request, self._loading.samples.inputs[ids].tolist(), draws, on_gpu)]

    def prepare(self, step: int) -> None:
        if self._feed is None:
            super().prepare(step)
            return
        while refused := self._feed.send((load := self._loaded(step)).buffer.bytes, load.pieces, load.ids):
            if not self._refused:
                file = self._loading.samples.inputs[load.ids[refused[0]]][0]
                logger.warning("nvJPEG refused %s. Pillow gets that file, and any other that is refused.", file)
            self._refused.update(load.ids[refused].tolist())
        if self._loading.frames.legend:
            self._backend.write(self._targets[:-1], self._packing.masks(load.buffer))
        self._point_at(load)
        self._in_flight = load

    def close(self) -> None:
        super().close()
        if self._feed:
            self._feed.close()


class PhotoEvaluation(PhotoBatches, ValidationBatches):
    """A sample that proves damaged is left out, so `sample_ids` are final only once their step is prepared."""

    def __init__(self, backend: Backend, loading: Loading, images: ImagePreprocessor, order: InTurn) -> None:
        super().__init__(backend, loading, images, AugmentSettings(), order)
        self._steps = order.steps

    def __len__(self) -> int:
        return self._steps

    def sample_ids(self, step: int) -> np.ndarray:
        ids = self._order.ids(step, 1)[0]
        return ids[(ids < len(self._loading.samples.inputs)) & ~np.isin(ids, list(self._damaged))]

    def _ids(self, step: int) -> np.ndarray:
        ids = self.sample_ids(step)
        return np.pad(ids, (0, self._order.size - len(ids)), constant_values=-1)
