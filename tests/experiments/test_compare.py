import json
import re

import pytest
from click.testing import CliRunner

from fastnn.cli import cli


def compare(*arguments):
    return CliRunner().invoke(cli, ["compare", *arguments])


def cells(result):
    assert result.exit_code == 0, result.output
    return [re.split(r"\s{2,}", line) for line in result.stdout.splitlines()]


def test_seeds_share_a_row_and_only_differences_show(make_run):
    for seed, loss in enumerate([1.0, 2.0, 6.0]):
        make_run(f"slow{seed}", loss, seed=seed)
        make_run(f"fast{seed}", loss / 10, seed=seed, optimizer={"type": "sgd", "lr": 1e-5})
    assert cells(compare("runs")) == [
        ["optimizer.lr", "seeds", "val loss", "best loss"],
        ["1e-5", "3", "0.3000 ± 0.2646", "0.3000 ± 0.2646"],
        ["0.1", "3", "3.0000 ± 2.6458", "3.0000 ± 2.6458"],
    ]
    _, slow = map(json.loads, compare("runs", "--json").stdout.splitlines())
    assert (slow["settings"], slow["seeds"], slow["val_loss"]) == ({"optimizer.lr": 0.1}, [0, 1, 2], 3.0)
    assert slow["val_loss_std"] == pytest.approx(7**0.5)
    assert slow["val_accuracy"] is None


def test_unfinished_runs_and_repeated_seeds_stay_out_of_the_mean(make_run):
    make_run("a", 1.0, seed=0)
    make_run("b", 3.0, seed=1)
    make_run("c", 1.0, seed=0)
    make_run("d", 0.1, seed=2, status="interrupted")
    assert [(row[0], row[1], row[3]) for row in cells(compare("runs", "runs/a"))[1:]] == [
        ("1", "1.0000", "finished"),
        ("2", "2.0000 ± 1.4142", "finished"),
        ("1", "0.1000", "interrupted at step 20"),
    ]


def test_runs_are_ranked_by_the_metric_that_they_chose(make_run):
    for name, loss, accuracy in ("a", 1.0, 0.5), ("b", 2.0, 0.9):
        summary = {
            "status": "finished",
            "best_metric": "accuracy",
            "best_val_loss": loss,
            "best_val_accuracy": accuracy,
        }
        make_run(name, files={"summary.json": summary})
    assert [row[-1] for row in cells(compare("runs"))] == ["run", "b", "a"]


def test_a_layer_is_named_by_its_override_key(make_run):
    for width in 8, 16:
        make_run(f"w{width}", model={"layers": ["flatten", {"linear": {"out_features": width, "bias": True}}]})
    assert cells(compare("runs"))[0][:2] == ["model.layers.1.linear.out_features", "seeds"]


def test_what_follows_from_a_type_is_not_a_column(make_run):
    make_run("a", optimizer={"type": "sgd", "lr": 0.1, "momentum": 0.9})
    make_run("b", optimizer={"type": "adam", "lr": 0.2, "eps": 1e-8})
    assert cells(compare("runs"))[0][:3] == ["optimizer.type", "optimizer.lr", "seeds"]
    make_run("c", optimizer={"type": "sgd", "lr": 0.1, "momentum": 0.5})
    assert cells(compare("runs"))[0][:4] == ["optimizer.type", "optimizer.lr", "optimizer.momentum", "seeds"]


def test_many_settings_get_a_table_of_their_own(make_run):
    for number in 1, 2:
        make_run(f"r{number}", number, train=dict.fromkeys("abcdefg", number))
    rows = cells(compare("runs"))
    assert (rows[1][0], rows[1][-1], rows[-1]) == ("#1", "r1", ["train.g", "1", "2"])


def test_changed_data_is_pointed_out(make_run):
    make_run("a")
    make_run("b", files={"env.json": {"data_fingerprint": "other"}})
    assert "warning: the data changed between a and b" in compare("runs").stderr


def test_a_folder_without_runs_is_refused(make_run, tmp_path):
    (tmp_path / "config.yaml").write_text("not: a run")
    for folder, message in (".", "no run is in"), ("absent", "there is no folder absent"):
        result = compare(folder)
        assert result.exit_code == 2
        assert message in result.stderr


def test_a_block_that_one_run_lacks_is_still_compared_key_by_key(make_run):
    make_run("table", 1.0, seed=0, data={})
    make_run("plain", 2.0, seed=1, data={"augment": {"crop": None, "mixup": 0.0}})
    make_run("cropped", 3.0, seed=2, data={"augment": {"crop": 4, "mixup": 0.0}})
    assert [(row[0], row[1], row[-1]) for row in cells(compare("runs"))] == [
        ("data.augment.crop", "seeds", "run"),
        ("–", "1", "table"),
        ("–", "1", "plain"),
        ("4", "1", "cropped"),
    ]
