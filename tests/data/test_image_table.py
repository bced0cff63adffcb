import numpy as np
import pytest
from PIL import Image

from fastnn.errors import UserError
from tests.data.helpers import opened, read_all, stored_and_loaded, training, validation

TAGS = ["a", "a b", "b c", "c"]


def save(root, name="{}.png".format, count=24):
    """Photo number n has the grey level n."""
    (root / "photos/all").mkdir(parents=True, exist_ok=True)
    lines = ["file,kind,tags,weight,height,patient"]
    for n in range(count):
        Image.new("L", (6, 6), n).save(root / f"photos/all/{n:03}.png")
        lines.append(f"{name(f'{n:03}')},{'xy'[n % 2]},{TAGS[n % 4]},{n / 2},{100 - n},p{n // 4}")
    (root / "labels.csv").write_text("\n".join(lines))
    return root


def table(root, **settings):
    usual = {"image": "file", "root": root / "photos", "target": "kind", "size": 4, "mean": [0], "std": [1 / 255]}
    return opened(type="image_table", path=root / "labels.csv", **usual | settings)


def numbered(batches):
    return batches[0][..., 0, 0, 0].round().astype(int), batches[1]


@pytest.mark.parametrize("name", ["all/{}.png", "{}", "{}.png", ".\\all\\{}.PNG", "ROOT/photos/all/{}.png"])
def test_a_cell_names_its_photo_however_it_is_written(tmp_path, name):
    dataset = table(save(tmp_path, lambda stem: name.format(stem).replace("ROOT", str(tmp_path))))
    numbers, targets = numbered(validation(dataset))
    assert list(dataset.preprocessor.class_names) == ["x", "y"] and dataset.sizes == {"train": 22, "val": 2}
    np.testing.assert_array_equal(targets, numbers % 2)


def test_several_labels_are_mixed_as_the_pixels_are(tmp_path, device):
    rows = np.float32([[tag in tags for tag in "abc"] for tags in TAGS])
    settings = {"target": "tags", "task": "multi_label", "label_separator": " "}
    numbers, targets = numbered(validation(table(save(tmp_path), **settings), device=device))
    np.testing.assert_array_equal(targets, rows[numbers % 4])

    (numbers,), _ = numbered(training(table(tmp_path, **settings), 8, [0]))
    (inputs,), (mixed,) = training(table(tmp_path, **settings, augment={"mixup": 1}), 8, [0], device)
    partners = np.roll(numbers, -1)
    shares = ((inputs[:, 0, 0, 0] - numbers) / (partners - numbers))[:, None]
    np.testing.assert_allclose(mixed, rows[numbers % 4] * (1 - shares) + rows[partners % 4] * shares, atol=1e-4)


def test_numbers_keep_their_units_through_a_checkpoint(tmp_path):
    settings = {"target": ["weight", "height"], "task": "regression"}
    fitted = stored_and_loaded(table(save(tmp_path), **settings), tmp_path / "checkpoint")
    numbers, targets = numbered(validation(table(save(tmp_path, count=5), **settings, fitted=fitted, val_fraction=1)))
    assert (numbers.tolist(), fitted.target_names) == ([0, 1, 2, 3, 4], ("weight", "height"))
    np.testing.assert_allclose(fitted.target_values(targets), np.transpose([numbers / 2, 100 - numbers]), atol=1e-4)


def test_prediction_takes_a_table_of_file_names_in_its_order(tmp_path):
    fitted = stored_and_loaded(table(save(tmp_path)), tmp_path / "checkpoint")
    (tmp_path / "new.csv").write_text("file\n007\nphotos/all/002.png\n")
    names, inputs = read_all(fitted, tmp_path / "new.csv")
    assert (names[0], inputs[:, 0, 0, 0].round().tolist()) == (str(tmp_path / "photos/all/007.png"), [7, 2])
    (tmp_path / "other.csv").write_text("name\nall/003.png\n")
    with pytest.raises(UserError, match=r"data\.root=FOLDER"):
        read_all(fitted.reading_with(image="name"), tmp_path / "other.csv")
    names, _ = read_all(fitted.reading_with(image="name", root=tmp_path / "photos"), tmp_path / "other.csv")
    assert names == [str(tmp_path / "photos/all/003.png")]


def test_folds_of_groups_cover_every_photo_once_and_a_test_table_is_apart(tmp_path):
    folds = [numbered(validation(table(save(tmp_path), group="patient", folds=3, fold=n)))[0] for n in range(3)]
    assert sorted(np.concatenate(folds)) == list(range(24))
    assert [len(set(fold // 4)) for fold in folds] == [2, 2, 2]
    (tmp_path / "test.csv").write_text("kind,file\ny,005\nx,002\n")
    numbers, targets = numbered(validation(table(tmp_path, test_path=tmp_path / "test.csv"), split="test"))
    assert (numbers.tolist(), targets.tolist()) == ([5, 2], [1, 0])


def test_a_row_whose_photo_is_missing_or_damaged_is_named_and_can_be_skipped(tmp_path):
    (save(tmp_path) / "photos/all/007.png").unlink()
    with pytest.raises(UserError, match=r"line 9.*'007\.png' is not in .*photos\n.*skip_unreadable"):
        table(tmp_path)
    (tmp_path / "photos/all/008.png").write_bytes(b"")
    dataset = table(tmp_path, skip_unreadable=True)
    numbers, targets = numbered(training(dataset, dataset.train_samples, [0]))
    assert sum(dataset.sizes.values()) == 22 and not {7, 8} & set(numbers.flat)
    np.testing.assert_array_equal(targets, numbers % 2)


def test_a_wrong_root_and_a_name_that_fits_two_files_are_refused(tmp_path):
    (save(tmp_path, str) / "empty").mkdir()
    with pytest.raises(UserError, match=r"Set data\.root"):
        table_root = tmp_path / "empty"
        opened(type="image_table", path=tmp_path / "labels.csv", image="file", target="kind", root=table_root)
    (tmp_path / "photos/003.jpg").touch()
    with pytest.raises(UserError, match=r"'003' could be .*003\.jpg, .*003\.png"):
        table(tmp_path)
