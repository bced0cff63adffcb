"""CuPy, as the backend uses it."""


def count_devices() -> tuple[int, str]:
    import cupy

    try:
        return cupy.cuda.runtime.getDeviceCount(), ""
    except cupy.cuda.runtime.CUDARuntimeError as error:
        return 0, f"no usable NVIDIA driver or GPU was found ({error})"
