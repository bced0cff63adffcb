"""The compiler: from the kernel calls that a function makes to a schedule of fused kernels. See `pipeline.py`."""
