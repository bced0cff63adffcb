"""The CUDA form of each kernel, in files named as in `fastnn.ops`. The backend imports them all."""
