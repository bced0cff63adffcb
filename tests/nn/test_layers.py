import copy
import json

import numpy as np
import pytest
import torch

import fastnn
import fastnn.nn.functional as F
from fastnn import nn
from fastnn.core.modes import using
from fastnn.errors import ShapeError
from fastnn.step.trace import trace
from tests.nn.twins import assert_twins_agree
from tests.ops.reference import assert_like_torch, image, normal

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

ROWS, LINES, IMAGES = (5, 6), (2, 6, 9), (2, 6, 7, 5)
WIDE = normal(6, 20) * 4

LAYERS = [
    ("Linear", (6, 3), {}, ROWS),
    ("Embedding", (7, 4), {"padding_idx": 1}, np.array([[1, 3, 3], [6, 0, 1]])),
    ("Conv2d", (6, 4, (3, 2), 2, 1), {"groups": 2}, IMAGES),
    ("Conv2d", (6, 4, (4, 3)), {"padding": "same", "dilation": (1, 2)}, IMAGES),
    ("Conv2d", (6, 4, 3), {"padding": "valid", "bias": False}, IMAGES),
    ("Conv2d", (6, 4, 3), {"padding": (2, 1), "padding_mode": "reflect"}, IMAGES),
    ("Conv2d", (6, 6, 3, 2, 1), {"groups": 6}, IMAGES),
    ("Conv2d", (6, 6, (5, 2), 1, (3, 0), 2), {"groups": 6, "bias": False}, IMAGES),
    ("Conv2d", (6, 12, 3), {"groups": 6}, IMAGES),
    ("Conv1d", (6, 4, 3, 2, 2, 2), {}, LINES),
    ("Conv1d", (6, 6, 4), {"padding": "same", "groups": 6}, LINES),
    ("Conv1d", (6, 4, 3), {"padding": 2, "padding_mode": "circular"}, LINES),
    ("ConvTranspose1d", (6, 4, 4, 3, 1, 2), {}, LINES),
    ("ConvTranspose2d", (6, 4, (3, 2), 2, (1, 0), 1), {"groups": 2, "dilation": 2}, IMAGES),
    ("BatchNorm1d", (6,), {}, ROWS),
    ("BatchNorm1d", (6,), {"momentum": 0.3}, LINES),
    ("BatchNorm2d", (6,), {"affine": False}, IMAGES),
    ("GroupNorm", (2, 6), {}, IMAGES),
    ("GroupNorm", (3, 6), {"affine": False}, ROWS),
    ("LayerNorm", ((6, 9),), {}, LINES),
    ("RMSNorm", (9,), {}, LINES),
    ("PReLU", (6,), {}, IMAGES),
    ("PReLU", (), {}, ROWS),
    *((name, (), {}, WIDE) for name in ("ReLU", "ReLU6", "Hardswish", "Hardtanh", "Mish", "GLU")),
    *((name, (), {}, WIDE) for name in ("GELU", "SiLU", "Sigmoid", "Tanh", "LeakyReLU", "Identity")),
    ("ELU", (0.5,), {}, WIDE),
    ("Softplus", (2.0, 5.0), {}, WIDE),
    ("Softmax", (0,), {}, ROWS),
    ("MaxPool1d", (3, 2, 1), {}, LINES),
    ("AvgPool1d", (2,), {}, LINES),
    ("AdaptiveAvgPool1d", (4,), {}, LINES),
    ("MaxPool2d", (2,), {}, IMAGES),
    ("Unflatten", (1, (2, 3)), {}, LINES),
    ("Upsample", (), {"scale_factor": 2}, IMAGES),
    ("Upsample", (), {"scale_factor": 1.7}, LINES),
    ("Upsample", ((10, 3),), {"mode": "nearest-exact"}, IMAGES),
    ("Upsample", (20,), {"mode": "linear", "align_corners": True}, LINES),
    ("Upsample", (), {"scale_factor": (2.5, 0.7), "mode": "bilinear"}, IMAGES),
    ("Upsample", ((9, 8),), {"mode": "bicubic"}, IMAGES),
    ("LSTM", (9, 4), {}, LINES),
    ("LSTM", (9, 4, 2), {"batch_first": True, "bidirectional": True}, LINES),
    ("LSTM", (6, 4), {"bias": False}, ROWS),
    ("GRU", (9, 4, 2), {"bidirectional": True}, LINES),
    ("RNN", (9, 4, 2), {"bidirectional": True}, LINES),
    ("RNN", (6, 4, 1, "relu"), {"bias": False}, ROWS),
    ("GRU", (6, 4), {"bias": False, "batch_first": True}, ROWS),
]


@pytest.mark.parametrize(("name", "args", "options", "x"), LAYERS, ids=[each[0] for each in LAYERS])
def test_like_pytorch(name, args, options, x):
    assert_twins_agree(lambda nn: getattr(nn, name)(*args, **options), x)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("make", "x"),
    [
        (lambda nn: nn.LSTM(8, 8, batch_first=True), (2, 4, 8)),
        (lambda nn: nn.Sequential(nn.Conv2d(24, 24, 5, 1, 2, groups=24), nn.GroupNorm(3, 24)), (3, 24, 16, 13)),
        (lambda nn: nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True), (2, 5, 16)),
    ],
    ids=["lstm", "depthwise", "encoder"],
)
def test_under_autocast_on_the_gpu(make, x):
    assert_twins_agree(make, x, device="cuda", half=True)


def test_recurrent_layers_take_first_states_and_pass_gradients_to_them():
    state = (4, 6, 3)
    options = {"num_layers": 2, "bidirectional": True}
    assert_twins_agree(lambda nn: nn.LSTM(9, 3, **options), LINES, state, state, call=lambda m, x, *hx: m(x, hx))
    assert_twins_agree(lambda nn: nn.LSTM(9, 3), LINES, call=lambda m, x: m(x)[1][1])  # the cell alone
    assert_twins_agree(lambda nn: nn.GRU(9, 3, **options), LINES, state)
    with pytest.raises(ShapeError, match=r"state\(s\) of shape \(1, 6, 3\)"):
        nn.GRU(9, 3)(fastnn.zeros(LINES), fastnn.zeros(state))


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
def test_recurrent_layers_stop_at_each_samples_length(name):
    layer = getattr(nn, name)(3, 4, 2, batch_first=True, bidirectional=True)
    x, lengths = fastnn.randn(3, 5, 3), [2, 5, 1]
    packed, states = layer(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True))
    outputs, _ = nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)
    for sample, length in enumerate(lengths):
        alone, its_states = layer(x[sample, :length])
        np.testing.assert_allclose(outputs[sample, :length].numpy(), alone.numpy(), atol=1e-6)
        assert not outputs[sample, length:].numpy().any()
        for state, expected in zip(states, its_states, strict=True):
            np.testing.assert_allclose(state[..., sample, :].numpy(), expected.numpy(), atol=1e-6)


def test_activations_at_their_corners():
    corners = np.array([-3.0, -1, 0, 1, 3, 6, 100, -100])
    assert_like_torch(lambda F, x: (F.relu6(x), F.hardtanh(x), F.elu(x), F.softplus(x), F.logsigmoid(x)), corners)
    for x in (corners, WIDE):  # PyTorch's hardsigmoid has a float32 sixth, even in float64
        assert_like_torch(lambda F, x: (F.hardswish(x), F.hardsigmoid(x)), x, dtypes=[np.float32])


def test_a_causal_convolution_pads_on_the_left():
    assert_like_torch(
        lambda F, x, w: F.conv1d(x, w, padding="causal", dilation=2),
        LINES,
        (4, 6, 3),
        theirs=lambda F, x, w: F.conv1d(F.pad(x, (4, 0)), w, dilation=2),
    )


def test_depthwise_convolution_has_its_own_op_unless_the_explicit_form_is_asked_for():
    layer, x = nn.Conv2d(4, 4, 3, groups=4), fastnn.zeros(1, 4, 5, 5)
    assert [node.op.name for node in trace(layer, x).nodes] == ["depthwise_conv2d"]
    with using(explicit_convolution=True):
        assert [node.op.name for node in trace(layer, x).nodes] == ["conv2d"]
    many = image(5, 32, 32, 24)  # more than is taken at a time
    assert_like_torch(lambda F, x, w: F.conv2d(x, w, None, 1, 1, 1, 32), many, (32, 1, 3, 3), dtypes=[np.float64])


@pytest.mark.parametrize(("layer", "axes"), [(nn.Dropout2d(0.25), (2, 3)), (nn.StochasticDepth(0.25), (1, 2, 3))])
def test_whole_channels_or_samples_are_dropped(layer, axes):
    x = fastnn.ones(1000, 2, 2, 3)
    kept = layer.train()(x).numpy()
    assert np.array_equal(kept.min(axes), kept.max(axes)) and np.allclose(np.unique(kept), [0, 4 / 3])
    assert abs((kept == 0).mean() - 0.25) < 0.04
    assert layer.eval()(x) is x


def test_swiglu_and_patches():
    assert_like_torch(lambda F, a, b: F.swiglu(a, b), ROWS, ROWS, theirs=lambda F, a, b: F.silu(a) * b)
    layer, x = nn.PatchEmbedding(3, 5, (2, 4)), normal(2, 3, 4, 8).astype(np.float32)
    weight, bias = (torch.tensor(each.numpy()) for each in layer.parameters())
    expected = torch.nn.functional.unfold(torch.tensor(x), (2, 4), stride=(2, 4)).mT @ weight.flatten(1).T + bias
    np.testing.assert_allclose(layer(fastnn.tensor(x)).numpy(), expected, atol=1e-5)
    with pytest.raises(ShapeError, match="2×4 patches"):
        layer(fastnn.zeros(1, 3, 4, 9))


def test_sinusoidal_and_learned_positions():
    x, places = fastnn.zeros(2, 4, 5, dtype=fastnn.float64), fastnn.tensor([3, 0, 1, 1])
    waves = [[(np.cos if i % 2 else np.sin)(t / 10000 ** (i // 2 * 2 / 5)) for i in range(5)] for t in range(4)]
    np.testing.assert_allclose(nn.SinusoidalPositions(5)(x)[1].numpy(), waves, atol=1e-12)
    for layer in (nn.SinusoidalPositions(5), nn.LearnedPositions(6, 5)):
        assert fastnn.allclose(layer(x, places), layer(x)[:, places])
    with pytest.raises(ShapeError, match="longer than the 3"):
        nn.LearnedPositions(3, 5)(x)


def test_rotary_positions_multiply_pairs_by_complex_numbers():
    def turned(F, x):
        angles = torch.arange(5.0).double()[:, None] * 100.0 ** -(torch.arange(4.0).double() / 4)
        pairs = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([pairs.real, pairs.imag], -1)

    layer = nn.RotaryPositions(100.0)
    assert_like_torch(lambda F, x: layer(x), (2, 3, 5, 8), theirs=turned)
    assert_like_torch(lambda F, x: layer(x, fastnn.arange(5).repeat(2, 1)), (2, 3, 5, 8), theirs=turned)


@pytest.mark.parametrize(
    "use",
    [
        lambda: nn.Embedding(3, 2, max_norm=1.0),
        lambda: nn.LSTM(3, 4, proj_size=2),
        lambda: nn.MultiheadAttention(4, 2, add_bias_kv=True),
        lambda: F.interpolate(fastnn.zeros(IMAGES), 3, mode="lanczos"),
        lambda: F.interpolate(fastnn.zeros(IMAGES), 3, mode="bilinear", antialias=True),
    ],
)
def test_an_unsupported_argument_is_never_ignored(use):
    with pytest.raises(NotImplementedError):
        use()


def test_a_windows_sizes_are_numbers_and_read_as_pytorchs_tuples():
    conv = copy.deepcopy(nn.Conv2d(2, 2, 3, stride=2, padding=1))
    (down, across), pool = conv.stride, nn.AvgPool1d(4)
    assert (down, across, conv.kernel_size[0], conv.dilation[-1], len(conv.padding)) == (2, 2, 3, 1, 2)
    assert conv.stride == (2, 2) and conv.stride != (1, 1) and pool.stride == (4,) and pool.kernel_size[0] == 4
    assert conv.stride == 2 and conv.stride != 1 and 8 // conv.stride == 4 and json.dumps(conv.padding) == "1"
    twin = nn.ConvTranspose1d(2, 2, 3, conv.stride, conv.padding)
    assert twin.stride == (2,) and twin(fastnn.ones(1, 2, 4)).shape == (1, 2, 7)
    assert nn.Conv2d(2, 2, 3, (1, 2), "valid").stride == (1, 2)
