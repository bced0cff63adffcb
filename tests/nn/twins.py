"""One layer built twice, here and in PyTorch, with the same weights."""

import numpy as np
import torch

import fastnn
from tests.ops.reference import normal


def twins(make):
    """`make(nn)` builds the layer. Loading strictly also proves that names and shapes agree."""
    torch.manual_seed(0)
    ours, theirs = make(fastnn.nn).double(), make(torch.nn).double()
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter += 0.1 * torch.randn_like(parameter)  # no weight of 1 or bias of 0 may hide a fault
    ours.load_state_dict({name: value.numpy() for name, value in theirs.state_dict().items()})
    return ours, theirs


def flattened(results):
    if isinstance(results, tuple):
        return [each for part in results for each in flattened(part)]
    return [] if results is None else [results]


def outcome(layer, call, values, tensor):
    inputs = [tensor(each).requires_grad_(each.dtype.kind == "f") for each in values]
    outputs = flattened(call(layer, *inputs))
    sum((each * tensor(normal(*each.shape, seed=9 + n))).sum() for n, each in enumerate(outputs)).backward()
    results = {f"output {n}": each for n, each in enumerate(outputs)}
    results |= {f"input {n}": each.grad for n, each in enumerate(inputs) if each.grad is not None}
    results |= {name: each.grad for name, each in layer.named_parameters()}
    results |= {name: each for name, each in layer.named_buffers() if "num_batches" not in name}
    return {name: each.detach().double().cpu().numpy() for name, each in results.items()}


def assert_twins_agree(make, *inputs, call=lambda layer, *x: layer(*x), device="cpu", half=False):
    """Outputs, every gradient and the buffers. The GPU computes in float32, or under autocast."""
    ours, theirs = twins(make)
    values = [normal(*each, seed=n) if isinstance(each, tuple) else each for n, each in enumerate(inputs)]
    dtype, tolerance = (np.float64, 1e-9) if device == "cpu" else (np.float32, 4e-2 if half else 2e-5)
    expected = outcome(theirs, call, values, torch.tensor)

    def tensor(each):
        return fastnn.tensor(each, dtype if each.dtype.kind == "f" else None, device)

    def autocasting(layer, *inputs):
        with fastnn.autocast(enabled=half):
            return call(layer, *inputs)

    found = outcome(ours.to(device, dtype), autocasting, values, tensor)
    assert found.keys() == expected.keys()
    for name, wanted in expected.items():
        assert found[name].shape == wanted.shape, name
        assert np.linalg.norm(found[name] - wanted) <= tolerance * max(1, np.linalg.norm(wanted)), name
