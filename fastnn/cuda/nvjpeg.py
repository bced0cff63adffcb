"""nvJPEG, on the JPEG engines that data-centre GPUs have from the A100 on."""

import ctypes
import logging
import weakref

import numpy as np

from fastnn.errors import OutOfMemoryError

logger = logging.getLogger("fastnn")

# From nvjpeg.h.
_BACKEND_HARDWARE, _OUTPUT_RGB_INTERLEAVED, _ALLOCATOR_FAILURE = 3, 5, 5
_INTERPOLATE_CHROMA = 1 << 5  # as libjpeg does. Without it, pixels differ from Pillow's by up to 7 levels
_IMAGE = np.dtype([("planes", np.uintp, 4), ("pitches", np.uintp, 4)])


class JpegDecoder:
    def __init__(self, library: ctypes.CDLL, handle: ctypes.c_void_p) -> None:
        self._library, self._handle, self._state = library, handle, ctypes.c_void_p()
        library.nvjpegJpegStateCreate(handle, ctypes.byref(self._state))
        weakref.finalize(self, _destroy, library, handle, self._state).atexit = False

    def decode(
        self, files: np.ndarray, lengths: np.ndarray, images: np.ndarray, widths: np.ndarray, stream: int
    ) -> bool:
        """Queue the JPEGs at the host addresses `files`, to become RGB at the device addresses `images`.

        False if any of them is refused.
        """
        outputs = np.zeros(len(files), _IMAGE)
        outputs["planes"][:, 0], outputs["pitches"][:, 0] = images, 3 * widths
        tables = files.astype(np.uintp), lengths.astype(np.uintp), outputs
        library, context = self._library, (self._handle, self._state)
        status = library.nvjpegDecodeBatchedInitialize(*context, len(files), 1, _OUTPUT_RGB_INTERLEAVED)
        status = status or library.nvjpegDecodeBatched(
            *context, *(each.ctypes for each in tables), ctypes.c_void_p(stream)
        )
        if status == _ALLOCATOR_FAILURE:
            raise OutOfMemoryError("the GPU has no memory left for decoding JPEGs: set data.nvjpeg=false")
        return not status


def _destroy(library: ctypes.CDLL, handle: ctypes.c_void_p, state: ctypes.c_void_p) -> None:
    library.nvjpegJpegStateDestroy(state)
    library.nvjpegDestroy(handle)


def open_decoder() -> JpegDecoder | None:
    """For the current GPU, if it can have one."""
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        library = ctypes.CDLL(load_nvidia_dynamic_lib("nvjpeg").abs_path)
    except DynamicLibNotFoundError:
        logger.warning("nvJPEG is not installed, so the CPU decodes all photos. Install fastnn's `cuda` extra again.")
        return None
    handle = ctypes.c_void_p()
    if status := library.nvjpegCreateEx(_BACKEND_HARDWARE, None, None, _INTERPOLATE_CHROMA, ctypes.byref(handle)):
        logger.info("This GPU offers no JPEG engine (nvJPEG's status is %d), so the CPU decodes all photos.", status)
        return None
    return JpegDecoder(library, handle)
