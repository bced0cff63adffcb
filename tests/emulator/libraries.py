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


def gemm(problem, given):
    def matrices(pointer, matrix):
        assert pointer % matrix.alignment == 0
        assert matrix.stride >= (matrix.rows if matrix.column_major else matrix.columns)
        strides = (1, matrix.stride) if matrix.column_major else (matrix.stride, 1)
        return view(
            pointer, (problem.batch, matrix.rows, matrix.columns), (matrix.batch_stride, *strides), matrix.dtype
        )

    out = matrices(given.out, problem.out)
    result = given.scale * wide(matrices(given.a, problem.a)) @ wide(matrices(given.b, problem.b))
    if problem.a.dtype.itemsize == 1:
        assert problem.b.column_major and not problem.a.column_major, "FP8 has only this layout"
        assert problem.a.stride % 16 == problem.b.stride % 16 == problem.out.stride % 8 == 0
        assert min(each.alignment for each in (problem.a, problem.b, problem.out)) >= 16
        for scale in (given.a_scale, given.b_scale):
            result *= wide(view(scale, (1,), (1,), np.dtype(np.float32)))
    if problem.add:
        result += wide(out)
    if problem.has_bias:
        result += wide(view(given.bias, (problem.out.columns,), (1,), problem.out.dtype))
    out[...] = result.numpy()


def _operands(problem, pointers):
    assert all(pointer % 16 == 0 for pointer in pointers)
    return [view(pointer, *layout) for pointer, layout in zip(pointers, problem.layouts, strict=True)]


def convolution(problem, pointers):
    first, second, out = _operands(problem, pointers)
    images, filters = {"forward": (first, second), "images": (out, second), "filters": (first, out)}[problem.direction]
    window = problem.window
    geometry = (window.stride, window.padding, window.dilation, images.shape[1] // filters.shape[1])
    if problem.direction == "forward":
        result = F.conv2d(wide(first), wide(second), None, *geometry)
    elif problem.direction == "images":
        result = torch.nn.grad.conv2d_input(out.shape, wide(second), wide(first), *geometry)
    else:
        result = torch.nn.grad.conv2d_weight(wide(first), out.shape, wide(second), *geometry)
    assert result.shape == out.shape
    out[...] = result.numpy()


def attention(problem, pointers):
    operands = _operands(problem, pointers)
    inputs, outputs = operands[: -problem.output_count], operands[-problem.output_count :]
    q, k, v = (wide(each).requires_grad_() for each in inputs[:3])
    with torch.enable_grad():
        settings = {"is_causal": problem.causal, "scale": problem.scale}
        result = F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **settings)
    if not problem.backward:
        scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * problem.scale
        hidden = torch.ones(scores.shape[2:], dtype=bool).triu(1) & problem.causal
        outputs[1][...] = scores.masked_fill(hidden, -torch.inf).logsumexp(3, keepdim=True).detach().numpy()
    results = torch.autograd.grad(result, (q, k, v), wide(inputs[4])) if problem.backward else [result]
    for out, values in zip(outputs, results, strict=False):
        out[...] = values.detach().numpy()
