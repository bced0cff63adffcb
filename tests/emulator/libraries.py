"""What cuBLASLt and cuDNN compute, in PyTorch, from the same descriptions and bare pointers."""

import ctypes

import numpy as np
import torch
import torch.nn.functional as F


def view(pointer, shape, strides, dtype):
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (extent * dtype.itemsize)).from_address(pointer)
    return np.ndarray(shape, dtype, memory, strides=[stride * dtype.itemsize for stride in strides])


def wide(array):
    return torch.from_numpy(array.astype(np.float64))


def gemm(launchable, given):
    def matrices(pointer, matrix):
        assert pointer % matrix.alignment == 0
        assert matrix.stride >= (matrix.rows if matrix.column_major else matrix.columns)
        strides = (1, matrix.stride) if matrix.column_major else (matrix.stride, 1)
        return view(
            pointer, (launchable.batch, matrix.rows, matrix.columns), (matrix.batch_stride, *strides), matrix.dtype
        )

    out = matrices(given.out, launchable.out)
    result = given.scale * wide(matrices(given.a, launchable.a)) @ wide(matrices(given.b, launchable.b))
    if launchable.a.dtype.itemsize == 1:
        assert launchable.b.column_major and not launchable.a.column_major, "FP8 has only this layout"
        assert launchable.a.stride % 16 == launchable.b.stride % 16 == launchable.out.stride % 8 == 0
        assert min(each.alignment for each in (launchable.a, launchable.b, launchable.out)) >= 16
        for scale in (given.a_scale, given.b_scale):
            result *= wide(view(scale, (1,), (1,), np.dtype(np.float32)))
    if launchable.add:
        result += wide(out)
    if launchable.has_bias:
        result += wide(view(given.bias, (launchable.out.columns,), (1,), launchable.out.dtype))
    out[...] = result.numpy()


def _operands(launchable, pointers):
    assert all(pointer % 16 == 0 for pointer in pointers)
    return [view(pointer, *layout) for pointer, layout in zip(pointers, launchable.layouts, strict=True)]


def convolution(launchable, pointers):
    first, second, out = _operands(launchable, pointers)
    images, filters = {"forward": (first, second), "images": (out, second), "filters": (first, out)}[
        launchable.direction
    ]
    window = launchable.window
    geometry = (window.stride, window.padding, window.dilation, images.shape[1] // filters.shape[1])
    if launchable.direction == "forward":
        result = F.conv2d(wide(first), wide(second), None, *geometry)
    elif launchable.direction == "images":
        result = torch.nn.grad.conv2d_input(out.shape, wide(second), wide(first), *geometry)
    else:
        result = torch.nn.grad.conv2d_weight(wide(first), out.shape, wide(second), *geometry)
    assert result.shape == out.shape
    out[...] = result.numpy()


def attention(launchable, pointers):
    operands = _operands(launchable, pointers)
    inputs, outputs = operands[: -launchable.output_count], operands[-launchable.output_count :]
    q, k, v = (wide(each).requires_grad_() for each in inputs[:3])
    with torch.enable_grad():
        settings = {"is_causal": launchable.causal, "scale": launchable.scale}
        result = F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **settings)
    if not launchable.backward:
        scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * launchable.scale
        hidden = torch.ones(scores.shape[2:], dtype=bool).triu(1) & launchable.causal
        outputs[1][...] = scores.masked_fill(hidden, -torch.inf).logsumexp(3, keepdim=True).detach().numpy()
    results = torch.autograd.grad(result, (q, k, v), wide(inputs[4])) if launchable.backward else [result]
    for out, values in zip(outputs, results, strict=False):
        out[...] = values.detach().numpy()
