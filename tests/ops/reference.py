"""The one helper through which ops are compared with PyTorch."""

import numpy as np
import torch

import fastnn
import fastnn.nn.functional

TOLERANCES = {np.float64: 1e-10, np.float32: 2e-5}
FUNCTIONALS = {fastnn: fastnn.nn.functional, torch: torch.nn.functional}


class Library:
    """`F` in a test's function: `nn.functional`, and behind it the top level, of fastnn or of PyTorch."""

    def __init__(self, package):
        self.package = package

    def __getattr__(self, name):
        return getattr(FUNCTIONALS[self.package], name, None) or getattr(self.package, name)


def normal(*shape, seed=0, order=None):
    """Standard normal values, with their axes in `order` in memory."""
    order = order or range(len(shape))
    return np.random.default_rng(seed).normal(size=[shape[axis] for axis in order]).transpose(np.argsort(order))


def image(*shape, seed=0):
    return normal(*shape, seed=seed, order=(0, 2, 3, 1))


def assert_like_torch(function, *inputs, theirs=None, dtypes=(np.float64, np.float32), device="cpu", constant=()):
    """`function(F, *tensors)` must give PyTorch's float64 results and gradients, and change no input.

    An input is a shape, an array or anything else, which is passed as it is. Float arrays get gradients, except
    at the positions in `constant`. `theirs` stands for `function` where PyTorch spells it otherwise.
    """
    values = [normal(*each, seed=place) if isinstance(each, tuple) else each for place, each in enumerate(inputs)]
    for dtype in dtypes:
        rounded = [each.astype(dtype) if _is_float(each) else each for each in values]
        ours = _run(fastnn, function, rounded, constant, lambda each: fastnn.tensor(each, device=device))
        expected = _run(torch, theirs or function, rounded, constant, _torch_tensor)
        assert ours.keys() == expected.keys()
        for name, wanted in expected.items():
            assert (ours[name].shape, ours[name].dtype) == (wanted.shape, dtype if _is_float(wanted) else wanted.dtype)
            scale = max(1.0, np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
            np.testing.assert_allclose(ours[name], wanted, rtol=0, atol=TOLERANCES[dtype] * scale, err_msg=name)


def _is_float(value):
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _torch_tensor(values):
    return torch.from_numpy(values.astype(np.float64 if _is_float(values) else values.dtype, order="C"))


def _run(package, function, values, constant, tensor):
    inputs = [tensor(each) if isinstance(each, np.ndarray) else each for each in values]
    leaves = {place: each for place, each in enumerate(inputs) if _is_float(values[place]) and place not in constant}
    for leaf in leaves.values():
        leaf.requires_grad_()
    outputs = function(Library(package), *inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    for place, output in enumerate(outputs):
        if output.requires_grad:
            weights = normal(*output.shape, seed=100 + place).astype(np.float32)
            output.backward(tensor(weights), retain_graph=True)
    named = {f"output {place}": output for place, output in enumerate(outputs)}
    named |= {f"input {place} afterwards": each for place, each in enumerate(inputs) if hasattr(each, "shape")}
    results = {name: each.detach().numpy() for name, each in named.items()}
    for place, leaf in leaves.items():
        results[f"gradient {place}"] = np.zeros_like(leaf.detach().numpy()) if leaf.grad is None else leaf.grad.numpy()
    return results
