"""The user's own task, data set and objects."""

import os
from pathlib import Path

import numpy as np
import pytest

import fastnn
import fastnn.nn.functional as F
from fastnn import infer, nn
from fastnn.config import load
from fastnn.errors import LoaderError, UserError
from fastnn.trainer.assemble import assemble
from fastnn.trainer.settings import RunConfig
from tests.infer.test_commands import rows, run
from tests.tasks.support import blobs, config_of, saved, train
from tests.trainer import support

EXAMPLES = Path(__file__).parents[2] / "examples"
SETTINGS = {"device": "cpu", "train": {"batch_size": 8, "steps": 6, "log_every": 1, "report": False}}
X, Y = blobs(3)


class Given(fastnn.Task):
    def __init__(self, loss):
        self.function = loss

    def loss(self, model, batch):
        return self.function(model, batch)


def errors(model, batch):
    return F.cross_entropy(model(batch["input"]), batch["target"], reduction="none")


def net(outputs=3):
    fastnn.manual_seed(0)
    return nn.Linear(6, outputs)


def with_objects(out, task=None, data=(X, Y), model=None, overrides=None, **options):
    options.setdefault("val_data", data)
    return fastnn.train(SETTINGS, overrides, out, model=model or net(), train_data=data, task=task, **options)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_an_own_loss_trains_as_the_built_in_one_and_logs_its_terms(accumulate, tmp_path, device):
    def loss(model, batch):
        return {"loss": errors(model, batch), "twice": 2 * errors(model, batch), "one": batch["input"].new_ones(())}

    overrides = {"train.accumulate": accumulate, "device": device, "precision": "fp32"}
    own = with_objects(tmp_path / "own", Given(loss), overrides=overrides)
    built_in = with_objects(tmp_path / "built_in", overrides=overrides)
    assert support.losses(own.folder) == pytest.approx(support.losses(built_in.folder), rel=1e-5)
    for row in support.rows(own.folder):
        assert (row["twice"], row["one"]) == pytest.approx((2 * row["loss"], 1))
    assert own.metrics["macro_f1"] == built_in.metrics["macro_f1"]


def test_a_loss_between_samples_never_sees_the_padding(tmp_path, device):
    def loss(model, batch):
        return {"loss": errors(model, batch), "seen": fastnn.full_like(batch["target"], len(batch["target"]))}

    result = with_objects(tmp_path / "run", Given(loss), val_data=(X[:11], Y[:11]), overrides={"device": device})
    assert result.metrics["seen"] == pytest.approx((8 * 8 + 3 * 3) / 11)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda model, batch: errors(model, batch).mean(), "leave out the mean"),
        (lambda model, batch: {"error": errors(model, batch)}, 'name the one to train on "loss"'),
        (lambda model, batch: {"loss": errors(model, batch), "lr": errors(model, batch)}, "another name"),
        (lambda model, batch: batch["image"], r"with 'input', 'target', .*test_own\.py, line \d+: KeyError: 'image'"),
    ],
)
def test_a_wrong_loss_is_named_before_training(loss, message, tmp_path):
    with pytest.raises(UserError, match=message):
        with_objects(tmp_path / "run", Given(loss))
    assert not (tmp_path / "run").exists()


def test_a_logged_term_can_choose_the_best(tmp_path):
    task = Given(lambda model, batch: {"loss": errors(model, batch), "gain": -errors(model, batch)})
    overrides = {"train.best_metric": "gain", "train.best_mode": "max", "train.eval_every": 2}
    assert with_objects(tmp_path / "run", task, overrides=overrides).best_step == 6


def test_a_task_that_counts_in_python_is_not_frozen_at_the_recording(tmp_path):
    class Counting(fastnn.Task):
        calls = 0

        def loss(self, model, batch):
            self.calls += model.training
            return {"loss": errors(model, batch), "calls": batch["input"].new_full((), self.calls)}

    with_objects(tmp_path / "run", Counting())
    assert np.diff([row["calls"] for row in support.rows(tmp_path / "run", "train")]).tolist() == [1] * 5


@pytest.mark.parametrize("name", ["diffusion", "experts"])
def test_the_examples_are_recorded_and_learn(name, device):
    setup = assemble(load(EXAMPLES / f"{name}.yaml", RunConfig, {"device": device, "train.batch_size": 32}).settings)
    for _ in range(40):
        setup.step.run()
    losses = [record.loss for record in setup.step.collect()()]
    assert setup.step.loss.recordable and np.mean(losses[-5:]) < 0.75 * np.mean(losses[:5])


DATA = """
import os, random
import numpy as np
class Rows:
    def __init__(self, split, noise: float = 0.1, bad: str = "None"):
        assert split != "test" or os.environ.get("MAY_TEST")
        self.size, self.noise, self.bad = {"train": 40, "val": 11, "test": 5}[split], noise, bad
    def __len__(self):
        return self.size
    def __getitem__(self, index):
        with open(os.path.join(os.path.dirname(__file__), "pids"), "a") as file:
            print(os.getpid(), file=file)
        x = np.eye(3)[index % 3] + self.noise * (np.random.randn(3) + random.random())
        return (eval(self.bad) if index == 37 else None) or (x, index % 3)
"""


def own_data(folder, **keys):
    (folder / "rows.py").write_text(DATA)
    return {"file": str(folder / "rows.py"), "class": "Rows", **keys}


def test_a_data_set_class_resumes_exactly_with_any_number_of_workers(tmp_path, device, monkeypatch):
    config = config_of(own_data(tmp_path, workers=0), device=device, train={"steps": 8})
    fastnn.train(config, out=tmp_path / "whole")
    assert set((tmp_path / "pids").read_text().split()) == {str(os.getpid())}
    fastnn.train(config, {"data.workers": 2}, tmp_path / "parts", stop_after=3)
    assert len(set((tmp_path / "pids").read_text().split())) > 1
    with pytest.raises(UserError, match="--trust-code"):
        support.resume(tmp_path / "parts")
    support.resume(tmp_path / "parts", {"data.workers": 1}, trust_code=True)
    assert support.same_training(tmp_path / "whole", tmp_path / "parts")
    assert "--trust-code" in run("eval", tmp_path / "whole", status=2)
    monkeypatch.setenv("MAY_TEST", "yes")
    assert rows("eval", tmp_path / "whole", "--split", "test", "--trust-code")[0]["samples"] == 5


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("(np.zeros(4), 0)", r"shape \(4,\), and the first's is float32 of shape \(3,\): resize"),
        ("(x * np.nan, 0)", "holds nan"),
        ("(x, -1)", "holds -1, and classes run from 0 to 2"),
        ("(x, 'cat')", "is 'cat': give numbers"),
        ("1 / 0", r"rows\.py, line 14: ZeroDivisionError"),
    ],
)
def test_a_bad_sample_is_named_before_training(bad, message, tmp_path):
    with pytest.raises(UserError, match=f"sample 37 of the train data.*{message}"):
        train(tmp_path / "run", own_data(tmp_path, bad=bad))
    assert not (tmp_path / "run").exists()


def test_a_worker_that_dies_costs_no_steps(tmp_path):
    dies = f"os.getpid() != {os.getpid()} and os._exit(1)"
    with pytest.raises(LoaderError, match=r"data\.workers=0"):
        train(tmp_path / "run", own_data(tmp_path, bad=dies, workers=1), train={"batch_size": 2, "steps": 20})
    assert support.saved_steps(tmp_path / "run") == [len(support.losses(tmp_path / "run"))]


@pytest.mark.parametrize(
    ("x", "y", "model", "task"),
    [
        (X, X[:, 0], lambda: net(1), "regression"),
        (X, X[:, :3] > 0, net, "multi_label"),
        (X.reshape(-1, 1, 2, 3), np.uint8(X > 0).reshape(-1, 2, 3), lambda: nn.Conv2d(1, 2, 1), "segmentation"),
        (Y.reshape(-1, 4), Y.reshape(-1, 4), lambda: nn.Embedding(3, 8), "language_model"),  # with a padded head
    ],
)
def test_the_task_follows_from_the_targets(x, y, model, task, tmp_path):
    result = with_objects(
        tmp_path / "run", data=list(zip(x, y, strict=True)), model=model(), overrides={"data.workers": 0}
    )
    assert result.task == task


def test_objects_are_trained_in_place_and_needed_again(tmp_path):
    model, data = net(), fastnn.utils.data.TensorDataset(fastnn.tensor(X), fastnn.tensor(Y))
    result = with_objects(tmp_path / "whole", model=model, data=data, val_data=None)
    assert "forward" not in vars(model)
    np.testing.assert_array_equal(model.weight.numpy(), support.tensors(result.folder)["weight"])
    with_objects(tmp_path / "parts", data=data, val_data=None, stop_after=2)
    with pytest.raises(UserError, match="train_data="):
        support.resume(tmp_path / "parts")
    support.resume(tmp_path / "parts", model=net(), train_data=data)
    assert support.same_training(tmp_path / "whole", tmp_path / "parts")

    assert "model=Linear(...)" in run("predict", result.folder, "x.npy", status=2)
    answers = list(infer.predict(infer.load(result.folder, model=net()), X))
    guesses = model(fastnn.tensor(X, fastnn.float32)).argmax(1).numpy()
    assert [(each["input"], int(each["label"])) for each in answers] == list(enumerate(guesses))
    assert infer.evaluate(result.folder, model=net(), data=(X, Y))["accuracy"] == np.mean(guesses == Y)


def test_samples_may_have_any_fields(tmp_path):
    data = [{"left": row, "right": row[::-1], "same": True} for row in X]
    task = Given(lambda model, batch: (model(batch["left"]) - model(batch["right"])).square() * batch["same"][:, None])
    result = with_objects(tmp_path / "run", task, data, overrides={"data.workers": 0})
    assert result.metrics.keys() == {"loss"}
    with pytest.raises(UserError, match="name a task of your own"):
        with_objects(tmp_path / "none", data=data)


def test_a_buffer_that_is_not_persistent_resumes_exactly(tmp_path):
    source = """
class Net(nn.Module):
    def __init__(self):
        self.head = nn.Linear(6, 3)
        self.register_buffer("mean", fastnn.zeros(6), persistent=False)
    def forward(self, x):
        if self.training:
            self.mean.copy_(0.5 * self.mean + x.mean(0))
        return self.head(x - self.mean)
"""
    config = config_of(saved(tmp_path, X, Y), support.own_model(tmp_path, source))
    fastnn.train(config, out=tmp_path / "whole")
    fastnn.train(config, out=tmp_path / "parts", stop_after=3)
    support.resume(tmp_path / "parts", trust_code=True)
    assert support.same_training(tmp_path / "whole", tmp_path / "parts")
    assert "mean" not in support.tensors(tmp_path / "whole")


def test_check_fails_where_the_first_backward_pass_would(tmp_path):
    source = """
class Broken(fastnn.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient.no_such_method())
class Net(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
    def forward(self, x):
        return Broken.apply(super().forward(x))
"""
    path = support.saved_as_yaml(tmp_path, config_of(saved(tmp_path, X, Y), support.own_model(tmp_path, source)))
    assert "no_such_method" in run("check", "--config", path, status=2)


def test_masks_with_255_need_a_word_on_what_it_means(tmp_path):
    images, masks = X.reshape(-1, 1, 2, 3), np.where(X > 2, 255, X > 0).astype(np.uint8).reshape(-1, 2, 3)
    with pytest.raises(UserError, match=r"data\.ignore_index=255"):
        with_objects(tmp_path / "no", data=(images, masks), model=nn.Conv2d(1, 2, 1))
    overrides = {"data.ignore_index": 255, "data.balance": "weights"}
    result = with_objects(tmp_path / "run", data=(images, masks), model=nn.Conv2d(1, 2, 1), overrides=overrides)
    found = infer.evaluation(result.folder, model=nn.Conv2d(1, 2, 1), data=(images, masks))
    assert [each["support"] for each in found.details["per_class"].values()] == [np.sum(masks == n) for n in (0, 1)]


def test_an_image_as_the_target_is_judged_without_being_kept(tmp_path):
    images, model = np.random.default_rng(0).normal(size=(9, 1, 40, 40)), nn.Conv2d(1, 1, 1)
    result = with_objects(tmp_path / "run", data=(images, 2 * images), model=model)
    misses = model(fastnn.tensor(images, fastnn.float32)).numpy() - 2 * images
    assert (result.metrics["mae"], result.metrics["rmse"] ** 2) == pytest.approx(
        (abs(misses).mean(), (misses**2).mean()), rel=1e-5
    )


def test_a_running_value_that_a_task_keeps_in_a_dict_is_as_in_eager_code(tmp_path):
    class Running(fastnn.Task):
        def __init__(self):
            self.kept = {"total": fastnn.zeros(())}

        def loss(self, model, batch):
            self.kept["total"] = self.kept["total"] + float(model.training) + 0 * batch["input"].sum()
            return {"loss": errors(model, batch), "total": self.kept["total"]}

    with_objects(tmp_path / "run", Running())
    assert [row["total"] for row in support.rows(tmp_path / "run", "train")] == [1, 2, 3, 4, 5, 6]
