"""Random numbers.

Inside a step, each is a pure function of (seed, step, call site, position in the whole batch), the same in
NumPy and CUDA (`kernels/random.cuh`). So no mask is stored and no generator state is saved. Initial weights
come from the host, as a function of the seed and the order in which they are asked for.
"""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Generic, cast

import numpy as np

from fastnn.core.backend import A_co, Array, Backend, Shape
from fastnn.core.modes import modes, using

_MASK_64 = 2**64 - 1
_HOST_CHUNK = 1 << 18


@dataclass(frozen=True)
class Noise(Generic[A_co]):
    """Uniform numbers in [0, 1) that exist only inside kernels. `pointwise` takes one as an operand."""

    key: A_co  # int64 (seed, step), on the device
    site: int
    first: int  # position of the first element in the whole batch
    shape: Shape
    per_sample: int = 0  # `first` is this many for each sample before the micro-batch

    def to_numpy(self) -> np.ndarray:
        """The numbers themselves, as float32. The key must be a NumPy array."""
        return self.at(np.arange(math.prod(self.shape))).reshape(self.shape)

    @property
    def stream(self) -> int:
        seed, step = (int(word) & _MASK_64 for word in cast(np.ndarray, self.key))
        return _mix(_mix(_mix(seed) + step) + self.site)

    def at(self, positions: np.ndarray) -> np.ndarray:
        stream, bits = self.stream, positions.astype(np.uint32)
        bits += np.uint32(self.first & 0xFFFFFFFF)
        high: np.ndarray | np.uint32 = np.uint32(stream >> 32)
        if self.first + positions.max(initial=0) >= 2**32:
            high = high + (self.first + positions >> 32).astype(np.uint32)
        bits *= np.uint32(0x9E3779B1)
        bits += np.uint32(stream & 0xFFFFFFFF)
        bits ^= bits >> 16
        bits *= np.uint32(0x21F0AAAD)
        bits ^= high
        bits ^= bits >> 15
        bits *= np.uint32(0x735A2D97)
        bits >>= 8
        return np.multiply(bits, 2.0**-24, dtype=np.float32)


def _mix(word: int) -> int:
    """SplitMix64's finaliser."""
    word = (word + 0x9E3779B97F4A7C15) & _MASK_64
    word = ((word ^ (word >> 30)) * 0xBF58476D1CE4E5B9) & _MASK_64
    word = ((word ^ (word >> 27)) * 0x94D049BB133111EB) & _MASK_64
    return word ^ (word >> 31)


def _unmix(word: int) -> int:
    for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
        word &= _MASK_64
        word = (word ^ word >> shift ^ word >> 2 * shift) * pow(factor, -1, 2**64)
    return (word - 0x9E3779B97F4A7C15) & _MASK_64


@dataclass
class Stream:
    seed: int = 0
    next_site: int = 0
    first_sample: int = 0
    samples: int = 1
    keys: dict[Backend, Array] = field(default_factory=dict)
    is_keyed: bool = False


# These two are the process's, like PyTorch's default generator, so that threads draw different numbers.
_plain = Stream()
_host_seeds = np.random.SeedSequence(0)
_counting = threading.Lock()


def _stream() -> Stream:
    return modes.random_stream or _plain


def manual_seed(seed: int) -> None:
    """Restart initial weights, dropout masks and the `rand` family from `seed`."""
    global _plain, _host_seeds
    _plain = Stream(seed % 2**63)
    _host_seeds = np.random.SeedSequence(seed % 2**63)
    if not is_keyed():
        modes.random_stream = None


def keyed(
    backend: Backend, key: Array, first_site: int = 0, first_sample: int = 0, samples: int = 1
) -> AbstractContextManager[None]:
    """Draw from a step's `key`, for `samples` samples of the whole batch, from `first_sample` on."""
    return using(random_stream=Stream(_plain.seed, first_site, first_sample, samples, {backend: key}, is_keyed=True))


def is_keyed() -> bool:
    return _stream().is_keyed


def samples() -> int:
    return _stream().samples


def sites_used() -> int:
    return _stream().next_site


def next_site(count: int = 1) -> int:
    """The first of `count` numbers for random calls. A step counts from a fixed start; plain code counts on."""
    stream = _stream()
    with _counting:
        stream.next_site += count
        return stream.next_site - count


def from_site(site: int) -> AbstractContextManager[None]:
    """Draw from `site` on, and then go on as if nothing had been drawn."""
    return using(random_stream=replace(_stream(), next_site=site))


def key_that_moves(sites: range) -> np.ndarray:
    """A key under which recorded `sites` draw what plain code would draw next. It uses those numbers up."""
    seed, shift = _stream().seed, next_site(len(sites)) - sites.start
    step = _unmix(_mix(_mix(seed)) + shift) - _mix(seed)
    return np.array([seed, step & _MASK_64], np.uint64).view(np.int64)


def noise(backend: Backend, site: int, shape: Sequence[int], shared: bool = False) -> Noise:
    """Noise whose outermost axis runs over the samples, or, if `shared`, that is one for the whole batch."""
    return noise_at(backend, site, 0 if shared else math.prod(shape) // samples(), tuple(shape))


def noise_at(backend: Backend, site: int, per_sample: int, shape: Shape, skipped: int = 0) -> Noise:
    stream = _stream()
    if backend not in stream.keys:
        stream.keys[backend] = backend.upload(np.array([stream.seed, 0], np.int64))
    return Noise(stream.keys[backend], site, stream.first_sample * per_sample + skipped, shape, per_sample)


def skipped_by(noise: Noise) -> int:
    """How far into the micro-batch's numbers it starts."""
    return noise.first - _stream().first_sample * noise.per_sample


def host_values(shape: Sequence[int], fill: Callable[[np.random.Generator, np.ndarray], object]) -> np.ndarray:
    """A float32 array that `fill(generator, chunk)` fills in chunks, on all cores."""
    values = np.empty(math.prod(shape), np.float32)
    chunks = [values[start : start + _HOST_CHUNK] for start in range(0, values.size, _HOST_CHUNK)]
    with _counting:
        (seeds,) = _host_seeds.spawn(1)
    generators = [np.random.default_rng(seed) for seed in seeds.spawn(len(chunks))]
    if len(chunks) == 1:
        fill(generators[0], chunks[0])
    else:
        with ThreadPoolExecutor() as pool:
            list(pool.map(fill, generators, chunks))
    return values.reshape(shape)
