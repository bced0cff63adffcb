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
from fastnn.data.images.frames import Frames, Packing
from fastnn.data.images.framing import CROP_DRAWS
from fastnn.data.images.preprocessor import ImagePreprocessor
from fastnn.data.images.reading import MissingImageError, UnreadableImageError
from fastnn.data.images.renderer import SITE, Renderer
from fastnn.data.images.settings import AugmentSettings, PhotoSettings
from fastnn.data.images.workers import Buffer, Workers
from fastnn.data.order import InTurn, Order
from fastnn.data.prefetch import Job, Prefetcher
from fastnn.data.resident import Samples
from fastnn.errors import RunError, UserError
from fastnn.ops.crops import FILTERS, resize_crops

logger = logging.getLogger("fastnn")

_RESIDENT_BYTES = {"cpu": 64 << 20, "cuda": 2 << 30}  # of frames that stay on the device, by default
_SAMPLES_IN_A_JOB = 8
_LARGEST_CROP = 6  # in inputs, that is sent to the device at its own size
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


@dataclass
class _Load:
    """What the workers bring for one step."""

    ids: np.ndarray  # the batch's samples. In evaluation, -1 pads it
    wanted: np.ndarray  # those that are not on the device
    buffer: Buffer
    places: np.ndarray  # for each of those: its first byte in the buffer, its height and its width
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
        self._packing = self._choose_packing(order.size + self._render.partners, images)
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

    def _choose_packing(self, count: int, images: ImagePreprocessor) -> Packing:
        return Packing(self._loading.frames, count, images.framing)

    def _ids(self, step: int) -> np.ndarray:
        ids = self._order.ids(step, 1, self._render.partners)[0]
        while self._damaged and (is_damaged := np.isin(ids, list(self._damaged))).any():
            ids = (ids + is_damaged) % len(self._loading.samples.inputs)
        return ids

    def _draws(self, step: int) -> list[list[float]]:
        return []

    def _plan(self, step: int) -> tuple[_Load, list[Job]]:
        ids = self._ids(step)
        wanted = ids[ids >= 0]
        if self._is_resident is not None:
            wanted = np.unique(wanted[~self._is_resident[wanted]])
        buffer = self._spare.pop() if self._spare else self._loading.workers.buffer(self._packing.size)
        load, draws = _Load(ids, wanted, buffer, np.empty((len(wanted), 3), np.int64)), self._draws(step)
        weakref.finalize(load, self._spare.append, buffer)  # a job that was left behind by a jump may still write to it
        firsts = range(0, len(wanted), _SAMPLES_IN_A_JOB)
        return load, [functools.partial(self._fill, load, first, draws[first:][:_SAMPLES_IN_A_JOB]) for first in firsts]

    def _fill(self, load: _Load, first: int, draws: Sequence[Sequence[float]]) -> None:
        files = self._loading.samples.inputs[load.wanted[first : first + _SAMPLES_IN_A_JOB]].tolist()
        try:
            results = self._loading.workers.call(self._packing.pack, load.buffer, first, files, draws)
        except RunError as error:
            raise RunError(f"{error}. It was reading one of {labels.listed([each[0] for each in files])}") from None
        for row, result in enumerate(results, first):
            if isinstance(result, UnreadableImageError):
                load.problems[int(load.wanted[row])] = result
            else:
                load.places[row] = result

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
        logger.warning("Leaving out %s, which cannot be read: %s.", problem.file, problem.reason.rstrip("."))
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
    """Random crops of whole frames. A worker cuts each out; a GPU gets it at that size, and resizes it."""

    def __init__(
        self, backend: Backend, loading: Loading, images: ImagePreprocessor, augment: AugmentSettings, order: Order
    ) -> None:
        self._areas = augment.resized_crop
        images = replace(images, kept=images.size, seen=images.size, fit="pad" if images.fit == "pad" else "stretch")
        super().__init__(backend, loading, images, augment.model_copy(update={"resized_crop": None}), order)
        self._ahead: tuple[int, _Load] | None = None
        if self._packing.largest_crop:
            self._landing = backend.empty((self._packing.count * self._packing.room,), dtypes.uint8)

    def _choose_packing(self, count: int, images: ImagePreprocessor) -> Packing:
        is_plain = images.fit != "pad" and images.interpolation in FILTERS and not images.value_range
        on_device = self._backend.device != "cpu" and is_plain and images.channels == 3
        largest = _LARGEST_CROP * math.prod(images.size) if on_device else 0
        return Packing(self._loading.frames, count, images.framing, self._areas, largest)

    def _draws(self, step: int) -> list[list[float]]:
        draws = Noise(np.array([self._order.seed, step]), _CROP_SITE, 0, (self._order.whole, CROP_DRAWS)).to_numpy()
        return draws[(self.first_sample + np.arange(self._packing.count)) % len(draws)].tolist()

    def prepare(self, step: int) -> None:
        if not self._packing.largest_crop:
            return super().prepare(step)
        backend = self._backend
        backend.join()
        load = self._ahead[1] if self._ahead and self._ahead[0] == step else self._land(self._loaded(step))
        resize_crops(self._landing, backend.upload(load.places), self._packing.framing.interpolation, self._pixels[:-1])
        if self._loading.frames.legend:
            backend.write(self._targets[:-1], self._packing.masks(load.buffer))
        self._point_at(load)
        self._ahead, following = None, self._loaded(step + 1)
        with backend.side_stream():  # the next step's crops cross the bus while this step runs
            self._ahead = step + 1, self._land(following)
        return None

    def _land(self, load: _Load) -> _Load:
        """Each job has packed its crops with no gaps."""
        starts, heights, widths = load.places.T
        ends = starts + heights * widths * 3
        for first in range(0, len(starts), _SAMPLES_IN_A_JOB):
            span = slice(int(starts[first]), int(ends[first : first + _SAMPLES_IN_A_JOB][-1]))
            self._backend.write(self._landing[span], load.buffer.bytes[span])
        return load

    def close(self) -> None:
        self._backend.join()
        super().close()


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
