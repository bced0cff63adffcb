import numpy as np
import pytest

from fastnn.core.backend import get_backend
from fastnn.data.base import IGNORED, DataInfo, Shard
from fastnn.data.synthetic import SyntheticDataset
from fastnn.errors import UserError
from tests.data.helpers import draw, opened, read_all, stored_and_loaded, training, validation

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(5, 3, (12, 4)), np.arange(12) % 3


@pytest.fixture
def npz(tmp_path):
    def make(x=X, y=Y, x_val=None, y_val=None, **settings):
        x_val, y_val = x[:5] if x_val is None else x_val, y[:5] if y_val is None else y_val
        np.savez(tmp_path / "a.npz", x_train=x, y_train=y, x_val=x_val, y_val=y_val)
        return opened(type="npz", path=tmp_path / "a.npz", **settings)

    return make


def test_rows_keep_their_labels_and_padding_does_not_count(npz, device):
    dataset = npz(y=np.arange(12), standardize=False)
    inputs, targets = training(dataset, 4, [0, 1, 2, 256], device)
    np.testing.assert_array_equal(inputs, X.astype(np.float32)[targets])
    batches = dataset.eval_batches("val", get_backend(device), 4, Shard())
    assert (len(batches), batches.sample_ids(1).tolist()) == (2, [4])
    assert draw(batches, [0, 1], device)[1].ravel().tolist() == [0, 1, 2, 3, 4, *[IGNORED] * 3]


def test_regression_is_standardised_by_training_alone_and_undone_for_prediction(npz, tmp_path):
    y = np.stack([X[:, 0] + 1e9, X[:, 1]], 1)
    dataset = npz(X + 1e9, y, x_val=X[:5] + 1e9 + 1)
    inputs, targets = validation(dataset)
    np.testing.assert_allclose(inputs, (X[:5] + 1 - X.mean(0)) / X.std(0), atol=1e-5)
    loaded = stored_and_loaded(dataset, tmp_path / "checkpoint")
    np.testing.assert_allclose(loaded.target_values(targets), y[:5], rtol=0, atol=1e-5)
    np.testing.assert_array_equal(read_all(loaded, tmp_path / "a.npz")[1], inputs)


@pytest.mark.parametrize("y", [Y[:, None], np.eye(3)[Y], np.array(["a", "b", "c"])[Y]])
def test_labels_may_be_a_column_one_hot_or_names(npz, y):
    assert validation(npz(y=y))[1].tolist() == Y[:5].tolist()


@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
def test_images_are_the_same_with_channels_first_or_last(npz, tmp_path, dtype):
    x = RANDOM.integers(256, size=(12, 6, 7, 3)).astype(dtype)
    inputs = validation(npz(x))[0]
    first = npz(x.transpose(0, 3, 1, 2))
    assert first.info.input_shape == (3, 6, 7)
    np.testing.assert_array_equal(validation(first)[0], inputs)
    np.testing.assert_array_equal(read_all(stored_and_loaded(first, tmp_path / "c"), tmp_path / "a.npz")[1], inputs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y_val": np.array([0, 1, 2, 3, 0])}, "y_val: sample 3 has the label 3, and 3 classes"),
        ({"y": Y + 1, "classes": 3}, "y_train: sample 2 has the label 3"),
        ({"y": Y - 1}, "sample 0 has the label -1"),
        ({"y": np.full(12, IGNORED)}, "classes"),
        ({"y": Y / 2, "task": "classification"}, "sample 1 has the label 0.5"),
        ({"x": np.where(np.arange(12)[:, None] == 7, np.nan, X)}, "x_train: sample 7 holds nan"),
        ({"x": X * 1e60}, "not a finite float32"),
        ({"y": Y[:11]}, "shapes do not go together"),
        ({"x": X.astype(object)}, "never unpickled"),
        ({"x": np.zeros((12, 3, 3, 3))}, "set data.layout"),
        ({"augment": {"flip": True}}, "augment is for images"),
    ],
)
def test_bad_arrays_are_refused_with_the_sample(npz, arguments, message):
    with pytest.raises(UserError, match=message):
        npz(**arguments)


@pytest.mark.parametrize(
    ("info", "target_shape"),
    [
        (DataInfo("classification", "image", (3, 5, 6), 4), ()),
        (DataInfo("regression", "features", (7,), 2), (2,)),
        (DataInfo("classification", "tokens", (9,), 4, 300, 0), ()),
        (DataInfo("language_model", "tokens", (9,), 70_000, 70_000), (9,)),
    ],
)
def test_synthetic_data_fits_its_description(info, target_shape):
    inputs, targets = training(SyntheticDataset(info, 8), 8, [0])
    assert (inputs.shape[2:], targets.shape[2:]) == (info.input_shape, target_shape)
    assert inputs.std() > 0 and (info.task == "regression" or 0 <= targets.min() <= targets.max() < info.outputs)


def test_targets_can_reach_the_loss_as_they_are(npz):
    np.testing.assert_array_equal(validation(npz(standardize_targets=False))[1], Y[:5, None])
