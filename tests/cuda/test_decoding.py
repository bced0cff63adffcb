"""The kernels of generation: against NumPy, and a row's bits against those that it gets alone."""

import numpy as np
import pytest

import fastnn
import fastnn.nn.functional as F
from fastnn.core.arrays import Destination
from fastnn.core.backend import get_backend
from fastnn.ops.sampling import NOT_FINITE, Sampling, choose_tokens

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("outputs", "inner", "dtype"), [(37, 576, fastnn.bfloat16), (16, 2112, fastnn.float16)])
def test_a_linear_layer_gives_a_row_the_same_bits_in_any_small_batch(outputs, inner, dtype):
    generator = np.random.default_rng(0)
    values = [generator.normal(size=shape).astype(dtype) for shape in ((32, inner), (outputs, inner), outputs)]
    x, weight, bias = (fastnn.tensor(each, device="cuda") for each in values)
    whole = F.linear(x, weight, bias).numpy()
    exact = values[0].astype(float) @ values[1].astype(float).T + values[2].astype(float)
    np.testing.assert_allclose(whole.astype(float), exact, rtol=2**-8, atol=1e-3)
    for rows in (slice(31, 32), slice(3, 14)):
        assert F.linear(x[rows], weight, bias).numpy().tobytes() == whole[rows].tobytes()


def chosen(device, logits, sampling, draw, seen):
    backend = get_backend(device)
    marks = backend.upload(seen)
    tokens = choose_tokens(backend.upload(logits), sampling, backend.upload(np.array(draw)), Destination(marks))
    return backend.download(tokens).tolist(), backend.download(marks).tolist()


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(temperature=0),
        Sampling(3.0, temperature=0),
        Sampling(temperature=0.7),
        Sampling(top_k=7),
        Sampling(top_p=0.6),
        Sampling(top_p=1e-300),
        Sampling(1.5, 1.3, 200, 0.9),
    ],
    ids=str,
)
@pytest.mark.parametrize(("width", "vocabulary", "dtype"), [(9000, 8995, fastnn.bfloat16), (11, 11, np.float32)])
def test_the_device_chooses_the_tokens_that_the_host_does(sampling, width, vocabulary, dtype):
    generator = np.random.default_rng(0)
    logits = (3 * generator.normal(size=(2, width))).astype(dtype)
    logits[:, vocabulary:], logits[0, 3], logits[1, 5] = 100, -np.inf, np.nan
    seen = generator.random((2, vocabulary)) < 0.5
    for draw in (0.0, 0.37, 0.93):
        tokens, marks = chosen("cuda", logits, sampling, draw, seen)
        assert (tokens, marks) == chosen("cpu", logits.astype(np.float32), sampling, draw, seen)
        assert tokens[1] == NOT_FINITE != tokens[0]
