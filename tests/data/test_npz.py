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
        (DataInfo("multi_label", "features", (7,), 3), (3,)),
        (DataInfo("segmentation", "image", (3, 5, 6), 4), (5, 6)),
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


IMAGES = RANDOM.integers(256, size=(12, 6, 8, 3), dtype=np.uint8)
MASKS = RANDOM.integers(3, size=(12, 6, 8))


@pytest.mark.parametrize("y", [MASKS, MASKS[:, None].astype(np.uint8), MASKS[..., None].astype(np.float32)])
def test_masks_are_segmentation(npz, y):
    dataset = npz(IMAGES, y)
    assert (dataset.info.task, dataset.info.outputs) == ("segmentation", 3)
    np.testing.assert_array_equal(validation(dataset)[1], MASKS[:5])
    assert npz(IMAGES, y, fitted=dataset.preprocessor).fingerprint == dataset.fingerprint


def test_white_in_a_mask_is_the_second_class_of_two_or_else_ignored_if_the_user_says_so(npz):
    np.testing.assert_array_equal(validation(npz(IMAGES, 255 * (MASKS > 0)))[1], MASKS[:5] > 0)
    y = np.where(MASKS == 2, 255, MASKS).astype(np.uint8)
    np.testing.assert_array_equal(validation(npz(IMAGES, y, ignore_index=255))[1], np.where(y > 1, IGNORED, MASKS)[:5])
    with pytest.raises(UserError, match=r"set data\.ignore_index"):
        npz(IMAGES, y)


@pytest.mark.parametrize("x", [X, IMAGES], ids=["features", "images"])
def test_rows_of_several_ones_are_multi_label(npz, tmp_path, x):
    y = RANDOM.integers(2, size=(12, 4))
    dataset = npz(x, y)
    assert (dataset.info.task, dataset.info.outputs) == ("multi_label", 4)
    np.testing.assert_array_equal(validation(dataset)[1], y[:5].astype(np.float32), strict=True)
    assert npz(x, y, fitted=stored_and_loaded(dataset, tmp_path / "c")).info == dataset.info
    assert npz(x, y, fitted=npz(x, y, task="regression").preprocessor).info.task == "regression"


@pytest.mark.parametrize(("y", "task"), [(18 + 5 * np.arange(12), "classification"), (Y.astype(float), "regression")])
def test_a_doubtful_task_is_named_with_its_key(npz, caplog, y, task):
    caplog.set_level("INFO", "fastnn")
    assert npz().info.task == "classification" and not caplog.text
    assert npz(y=y).info.task == task and f"this is {task}. If it is not, set data.task" in caplog.text


def test_a_split_under_another_name_is_pointed_out(tmp_path, caplog):
    np.savez(tmp_path / "a.npz", x_train=X, y_train=Y, x_valid=X, y_valid=Y)
    opened(type="npz", path=tmp_path / "a.npz")
    assert "not using x_valid, y_valid" in caplog.text


def test_a_few_years_as_targets_are_pointed_out(npz, caplog):
    npz(y=2000 + Y)
    assert "most of its classes are empty" in caplog.text


@pytest.mark.parametrize("x", [X, IMAGES], ids=["features", "images"])
def test_x_test_is_the_test_split_unless_it_must_serve_for_validation(tmp_path, x):
    def open_with(settings=None, **arrays):
        np.savez(tmp_path / "a.npz", x_train=x, y_train=Y, **arrays)
        return opened(type="npz", path=tmp_path / "a.npz", **settings or {})

    val, test = {"x_val": x[:5], "y_val": Y[:5]}, {"x_test": x[:2], "y_test": Y[:2]}
    assert open_with(**val, **test).sizes == {"train": 12, "val": 5, "test": 2}
    assert open_with(**val, **test).fingerprint == open_with(**val).fingerprint
    assert open_with(**test).sizes == {"train": 12, "val": 2}
    assert open_with({"folds": 4}, **test).sizes == {"train": 9, "val": 3, "test": 2}
    held = open_with({"folds": 3, "group": "site"}, site=np.repeat(["a", "b", "c"], 4)).names["val"]
    assert held in [[f"x_train[{n}]" for n in range(start, start + 4)] for start in (0, 4, 8)]
    with pytest.raises(UserError, match="x_val is the validation set"):
        open_with({"folds": 4}, **val)


def test_arrays_in_memory_are_prepared_as_a_file_is(npz):
    dataset = npz()
    np.testing.assert_array_equal(dataset.preprocessor.convert(list(X[:5])), validation(dataset)[0])
