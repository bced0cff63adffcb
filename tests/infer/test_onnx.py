from dataclasses import dataclass, replace

import numpy as np
import pytest

import fastnn
import fastnn.nn.functional as F
from fastnn import infer, nn
from fastnn.core.op import OPS, FusedOp
from fastnn.core.tensor import apply
from fastnn.data.base import DataInfo
from fastnn.errors import UserError
from fastnn.infer.onnx.export import to_onnx
from fastnn.infer.onnx.graph import Graph
from fastnn.infer.onnx.ops import TRANSLATIONS
from fastnn.infer.onnx.pointwise import FORMULAS
from tests.zoo.helpers import batch, build, images, text

onnxruntime = pytest.importorskip("onnxruntime")
FEATURES = DataInfo("classification", "features", (4, 6), 3)
TEXTS = DataInfo("classification", "tokens", (8,), 3, vocabulary=11, pad_id=5)
SMALL = {"depth": 1, "heads": 2, "width": 8}


class Function(nn.Module):
    def __init__(self, function):
        self.forward = function


def check(model, info, inputs=None):
    """Returns the input's declared shape."""
    exported = to_onnx(model, info, graph := Graph())
    graph.onnx.checker.check_model(exported, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(exported.SerializeToString(), options)
    for x in inputs or [batch(info, 1), batch(info, 7)]:
        np.testing.assert_allclose(session.run(None, {"input": x.numpy()})[0], model.eval()(x).numpy(), 1e-4, 1e-5)
    return session.get_inputs()[0].shape


def stirred(model):
    for name, tensor in model.state_dict().items():
        nn.init.uniform_(tensor, *((0.5, 1.5) if name.endswith("running_var") else (-0.4, 0.4)))
    return model


@pytest.mark.parametrize(
    "model",
    [
        {"name": "mlp", "hidden": [8]},
        {"name": "convnet", "channels": [4]},
        {"name": "resnet", "block": "bottleneck", "depths": [1, 1], "width": 4},
        {"name": "mobilenet-v2", "width_multiplier": 0.1},
        {"name": "vit-tiny", "patch": 4, **SMALL},
        {"name": "dinov2", "patch": 4, "registers": 2, "class_position": False, "gated_mlp": True, **SMALL},
        {"name": "convnext", "patch": 2, "depths": [1, 1], "widths": [4, 8], "drop_path": 0.1},
        {
            "name": "efficientnet",
            "width_multiplier": 0.1,
            "stages": [[1, 3, 1, 8, 1], [2, 5, 2, 8, 2]],
            "padding": "same",
        },
    ],
    ids=lambda model: model["name"],
)
def test_image_models_take_any_batch(model):
    assert check(stirred(build(images(3), **model)), images(3)) == ["batch", 3, 8, 8]


def test_a_unet():
    info = DataInfo("segmentation", "image", (3, 18, 12), 4)
    model = build(info, name="unet", width=2, encoder={"name": "resnet", "depths": [1, 1], "width": 4})
    assert check(stirred(model), info) == ["batch", 3, 18, 12]


@pytest.mark.parametrize(
    ("info", "model"),
    [
        (text(), {"name": "gpt"}),
        (text(), {"name": "llama", "kv_heads": 1}),
        (text(), {"name": "llama", "window": 3, "qk_norm": True, "qkv_bias": True}),
        (TEXTS, {"name": "llama"}),
        (TEXTS, {"name": "text-classifier"}),
        (replace(TEXTS, separator_id=2), {"name": "bert"}),
        (TEXTS, {"name": "roberta-base"}),
    ],
)
def test_transformers_take_any_batch_and_length(info, model):
    inputs = [batch(replace(info, input_shape=(length,)), samples) for samples, length in [(1, 1), (3, 8), (6, 2)]]
    inputs.append(fastnn.tensor([[5, 5, 5], [1, 5, 5]]))  # a text of padding alone
    assert check(stirred(build(info, context=8, **SMALL, **model)), info, inputs) == ["batch", "length"]


def test_weights_beside_the_file_are_overwritten_by_the_next_export(tmp_path, monkeypatch):
    monkeypatch.setattr("fastnn.infer.onnx.export._ONE_FILE_BYTES", 0)
    monkeypatch.chdir(tmp_path)
    for hidden in (64, 32):
        train = {"steps": 1, "report": False}
        config = {
            "model": {"name": "mlp", "hidden": [hidden]},
            "data": {"type": "digits"},
            "train": train,
            "device": "cpu",
        }
        fastnn.train(config, out=f"run-{hidden}")
        trained = infer.load(f"run-{hidden}", "cpu")
        infer.export_onnx(trained, "model.onnx")
    data = tmp_path / "model.onnx.data"
    assert data.stat().st_mode == (tmp_path / "model.onnx").stat().st_mode
    assert data.stat().st_size < 64 * 64 * 4
    x = batch(images())
    outputs = onnxruntime.InferenceSession("model.onnx").run(None, {"input": x.numpy()})[0]
    np.testing.assert_allclose(outputs, trained.model(x).numpy(), atol=1e-5)


def test_recurrent_layers():
    assert check(stirred(build(text(), name="lstm", width=4)), text()) == ["batch", "length"]
    gru, lstm = nn.GRU(6, 5, bidirectional=True, batch_first=True), nn.LSTM(10, 3, batch_first=True)
    check(Function(lambda x: lstm(gru(x)[0])[1][1][0]), FEATURES)
    tanh, relu = nn.RNN(6, 5, batch_first=True), nn.RNN(5, 3, nonlinearity="relu", batch_first=True)
    check(Function(lambda x: relu(tanh(x)[0])[0]), FEATURES)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layers_on_samples_of_different_lengths(kind):
    layer = kind(6, 5, bidirectional=True, batch_first=True)

    def function(x):
        lengths = (x[:, 0, :3] > 0).sum(1) + 1
        outputs, states = layer(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        last = states[1] if kind is nn.LSTM else states
        return outputs.padded.transpose(0, 1) + fastnn.cat([last[0], last[1]], 1)[:, None]

    check(Function(function), FEATURES)


def test_a_model_of_one_length_keeps_it():
    model = build(TEXTS, layers=[{"embedding": {"embedding_dim": 4}}, "flatten", "linear"])
    assert check(model, TEXTS) == ["batch", 8]


@pytest.mark.parametrize("name", FORMULAS)
def test_each_pointwise_formula(name):
    op = OPS[name]()

    def function(x):
        x = x.abs() + 0.1 if name in ("log", "log1p", "sqrt", "rsqrt", "pow") else x * 4
        operands = {"where": [x > 0, x, 0.5], "hardtanh": [x, -1.0, 2.0], "softplus": [x, 0.7, 3.0]}
        if name.startswith("bitwise"):
            return apply(op, x.long(), x[:, :1].long())
        return apply(
            op,
            *operands.get(name, [x.floor() if op.result == "bool" else x, x[:, :1].floor() + 0.0, 2])[
                : len(op.value.arguments)
            ],
        )

    check(Function(function), FEATURES)


def as_image(x):
    return x.reshape(-1, 2, 3, 4)


def overwritten(x):
    y = x * 2
    y[:, 1::2, 3] = x[:, :2, 0]
    y[..., 0] = 7
    return y


KERNEL = fastnn.tensor(np.random.default_rng(0).normal(size=(2, 1, 2, 2)).astype(np.float32))
FUNCTIONS = {
    "slices": lambda x: x[:, None, -1, ::-2] + x[..., 1:4][:, :1] + x[len(x) - 1, 0, 0],
    "sums": lambda x: x.sum(1) + x.mean((1, 2))[:, None] + x.amax(1) * x.amin(1) + (x > 0).sum(1),
    "extremes": lambda x: x.max(1).values + x.min(1, keepdim=True).indices[:, 0] + x.argmax(1),
    "softmax": lambda x: x.softmax(1) + x.log_softmax(2),
    "products": lambda x: (x @ x.mT).baddbmm(x, x.mT, beta=0.5, alpha=2),
    "made": lambda x: fastnn.cat([x[:, 0], fastnn.ones(len(x), 2)], 1) * fastnn.arange(len(x))[:, None] / len(x),
    "picked": lambda x: (
        x.gather(2, x.argmax(2, keepdim=True)) + x.detach().index_select(1, fastnn.tensor([3, 0, 0, 1]))
    ),
    "sorted": lambda x: x.floor().argsort(1) + x.floor().argsort(2, descending=True) + x.topk(1).values,
    "scanned": lambda x: x.cumsum(1) + (x > 0).cumsum(2),
    "scattered": lambda x: x.scatter(2, x.argsort(2)[..., :2], x[..., :2]).scatter_add(2, (x > 0).long(), x),
    "overwritten": overwritten,
    "divided": lambda x: (x * 3) % -0.7 + (x * 3) // 0.7 + (x * 9).long() % 4 + (x * 9).long() // -4,
    "repeated": lambda x: x.repeat(1, 2, 1).flip(1).tril(),
    "pools": lambda x: F.avg_pool2d(F.max_pool2d(as_image(x), 2, 1, 1), 3, 2, 1, count_include_pad=False),
    "adaptive": lambda x: F.adaptive_avg_pool2d(as_image(x), (2, 7)),
    "patches": lambda x: F.fold(F.unfold(as_image(x), 2, padding=1, stride=2).tanh(), (3, 4), 2, padding=1, stride=2),
    "transposed": lambda x: F.conv_transpose2d(as_image(x), KERNEL, None, 2, 1, 1, groups=2),
    "padded": lambda x: F.pad(x, (1, 2), value=3.0).roll(1, 1),
    "norms": lambda x: F.layer_norm(x, (4, 6)) + F.rms_norm(x, 6) + F.group_norm(x, 2),
    "resized": lambda x: F.interpolate(as_image(x), scale_factor=2, mode="bilinear"),
    "documents": lambda x: F.scaled_dot_product_attention(
        x[:, None], x[:, None], x[:, None], is_causal=True, documents=fastnn.arange(4).expand(len(x), 4) // 2
    ),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, x[..., :4], scale=0.3),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_other_ops(name):
    check(Function(FUNCTIONS[name]), FEATURES)


def test_every_op_that_a_model_evaluates_has_a_translation():
    random, losses = {"dropout", "rand"}, {name for name in OPS if "entropy" in name or name == "huber"}
    own = {
        name for name, op in OPS.items() if op.__module__.startswith(("fastnn", "abc")) and not issubclass(op, FusedOp)
    }
    assert own - TRANSLATIONS.keys() - random - losses == {"assign", "transfer", "cached_attention"}


@dataclass(frozen=True)
class Strange(OPS["relu"]):
    name = "strange"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: apply(Strange(), x), "no ONNX form of the op strange"),
        (lambda x: F.dropout(x), "dropout"),
        (lambda x: x if x.sum() > 0 else -x, "reads a tensor's value"),
        (lambda x: fastnn.cat([each[None] for each in x]), "loops or branches"),
        (lambda x: x * (1 / len(x)), "computes a number in Python"),
        (lambda x: x[: len(x) // 2], "does not grow evenly"),
        (lambda x: x + fastnn.tensor(np.ones(x.shape)), "makes a tensor on the host"),
        (lambda x: F.batch_norm(x, None, None, training=True), "running statistics"),
    ],
)
def test_what_cannot_be_exported_is_refused(function, message):
    with pytest.raises(UserError, match=message):
        to_onnx(Function(function), FEATURES, Graph())
