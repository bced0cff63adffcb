import pytest
import yaml

from fastnn.config import validate
from fastnn.errors import UserError
from fastnn.zoo import ModelSettings, describe_layers
from tests.zoo.helpers import batch, build, build_and_check, images, text

EXAMPLE = """
- conv2d: {out_channels: 32, kernel_size: 3, padding: 1, bias: false}
- batch_norm2d
- relu
- max_pool2d: {kernel_size: 2}
- residual:
    - conv2d: {out_channels: 32, kernel_size: [3, 3], padding: 1}
    - relu
- repeat: {times: 2, layers: [{dropout: {p: 0.1}}, {conv2d: {out_channels: 8, kernel_size: 2}}]}
- flatten
- linear
"""


def test_input_sizes_come_from_the_data():
    model = build(images(), layers=yaml.safe_load(EXAMPLE))
    assert model(batch(images())).shape == (3, 10)
    assert describe_layers(model, images())[3:] == [
        ("3 (MaxPool2d)", (32, 4, 4), 0),
        ("4 (Residual)", (32, 4, 4), 32 * 32 * 9 + 32),
        ("5 (Sequential)", (8, 2, 2), 32 * 8 * 4 + 8 + 8 * 8 * 4 + 8),
        ("6 (Flatten)", (32,), 0),
        ("7 (Linear)", (10,), 330),
    ]


def test_a_language_model_from_layers():
    model = build(text(), context=8, layers=[{"embedding": {"embedding_dim": 4}}, "layer_norm", "linear"])
    assert model(batch(text())).shape == (3, 8, 11)


def test_the_arguments_type_decides_and_pytorchs_spelling_is_taken():
    layers = ["Flatten", {"dropout": {"p": "0.25"}}, "ReLU", {"linear": {"bias": "no", "out_features": 1e1}}]
    model = build(images(), layers=layers)
    assert (model[1].p, model[3].bias, model[3].weight.shape) == (0.25, None, (10, 64))


def test_all_wrong_names_come_at_once_without_the_data():
    with pytest.raises(UserError) as caught:
        validate(ModelSettings, {"layers": ["rellu", {"residual": [{"dropout": {"q": 1}}]}]})
    keys = [problem.key for problem in caught.value.problems]
    assert keys == [("layers", 0), ("layers", 1, "residual", 0, "dropout", "q")]


@pytest.mark.parametrize("causal", [True, False])
def test_a_language_model_that_sees_its_targets_is_named(causal, caplog):
    attention = {"multihead_attention": {"num_heads": 2, "causal": causal}}
    build(text(), layers=[{"embedding": {"embedding_dim": 4}}, attention, "linear"])
    assert ("sees later tokens" in caplog.text) != causal


@pytest.mark.parametrize(
    ("layers", "key", "message"),
    [
        ("[flatten, rellu]", (1,), "Did you mean `relu`"),
        ("[conv2d: {out_channel: 3, kernel_size: 3}]", (0, "conv2d", "out_channel"), "Did you mean `out_channels`"),
        ("[conv2d: {out_channels: 3}]", (0, "conv2d"), "needs `kernel_size`"),
        ("[conv2d: {out_channels: 3, kernel_size: 9}, linear]", (0, "conv2d"), r"\(batch, 1, 8, 8\)"),
        ("[conv2d: {out_channels: 2.5, kernel_size: 1}]", (0, "conv2d", "out_channels"), "2.5"),
        ("[flatten, linear: {bias: maybe}]", (1, "linear", "bias"), "maybe"),
        ("[flatten, linear: {in_features: 3}]", (1, "linear"), r"\(batch, 64\)"),
        ("[flatten, linear: 10]", (1, "linear"), "by name"),
        ("[flatten, linear: {out_features: 7}]", (1,), "with 10 classes"),
        ("[linear]", (0,), "end with flatten"),
        ("[dropout: {p: 2}, flatten, linear]", (0, "dropout"), "2"),
        ("[{relu: null, flatten: null}]", (0,), "one name"),
        ("[residual: [flatten]]", (0, "residual"), r"turns \(batch, 1, 8, 8\) into \(batch, 64\)"),
        ("[residual: []]", (0, "residual"), "one or more layers"),
        ("[repeat: {times: 0, layers: [relu]}]", (0, "repeat", "times"), "1"),
        (
            "[repeat: {times: 9999, layers: [repeat: {times: 50, layers: [identity]}]}]",
            (0, "repeat", "times"),
            "10,000 layers",
        ),
    ],
)
def test_an_error_names_its_layer(layers, key, message):
    with pytest.raises(UserError, match=message) as caught:
        build_and_check(images(), layers=yaml.safe_load(layers))
    assert caught.value.key == ("model", "layers", *key)
