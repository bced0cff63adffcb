"""Starting from an earlier run, freezing, distillation and embeddings."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import fastnn
from fastnn import infer
from fastnn.config import load
from fastnn.errors import UserError
from fastnn.trainer.assemble import assemble
from fastnn.trainer.settings import RunConfig
from tests.infer.test_commands import rows, run
from tests.manual.samples import photo
from tests.tasks.support import blobs, config_of, saved, train
from tests.trainer import support
from tests.zoo.originals import save_original
from tests.zoo.test_published import edit_config

X, Y = blobs(3)
NAMES = np.array(["ant", "bee", "cat"])
MLP = {"layers": [{"linear": {"out_features": 5}}, "batch_norm1d", "relu", {"linear": {"out_features": 3}}]}


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    return train(folder / "run", saved(folder, X, NAMES[Y]), MLP).folder


def set_up(data, model, **blocks):
    return assemble(load(config_of(data, model, **blocks), RunConfig).settings)


def test_an_earlier_run_brings_its_model_its_scaling_and_its_head_by_class_name(earlier, tmp_path):
    kept = Y != 1
    setup = set_up(saved(tmp_path, X[kept] + 5, NAMES[Y[kept]], (30, 10, 10)), {"pretrained": str(earlier)})
    before = support.tensors(earlier)
    np.testing.assert_array_equal(setup.model.state_dict()["0.weight"].numpy(), before["0.weight"])
    np.testing.assert_array_equal(setup.model.state_dict()["3.weight"].numpy(), before["3.weight"][[0, 2]])
    assert list(setup.dataset.preprocessor.mean) == list(infer.load(earlier).preprocessor.mean)


def test_a_new_head_trains_while_all_else_is_frozen_and_the_earlier_run_may_go(earlier, tmp_path):
    shutil.copytree(earlier, tmp_path / "earlier")
    model = {"pretrained": str(tmp_path / "earlier"), "freeze": ["*"], "freeze_statistics": True}
    config = config_of(saved(tmp_path, X, np.array(["x", "y", "z"])[Y]), model)
    fastnn.train(config, out=tmp_path / "whole")
    fastnn.train(config, out=tmp_path / "parts", stop_after=3)
    shutil.rmtree(tmp_path / "earlier")
    support.resume(tmp_path / "parts")
    assert support.same_training(tmp_path / "whole", tmp_path / "parts")
    before, after = support.tensors(earlier), support.tensors(tmp_path / "whole")
    assert {name for name in before if not np.array_equal(before[name], after[name])} == {"3.weight", "3.bias"}
    assert rows("eval", tmp_path / "parts")[0]["per_class"].keys() == {"x", "y", "z"}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"freeze": ["3"]}, r"3\.weight is not pretrained"),
        ({"layers": [{"linear": {"out_features": 9}}, "linear"]}, r"0\.bias has shape \(5,\)"),
        ({"layers": ["relu", "relu", "linear"]}, "another model"),
    ],
)
def test_what_cannot_start_from_it_is_refused(model, message, earlier, tmp_path):
    with pytest.raises(UserError, match=message):
        set_up(saved(tmp_path, X, Y % 2), {"pretrained": str(earlier), **model})


def test_a_language_model_goes_on_with_its_vocabulary(tmp_path):
    first = fastnn.train(support.text_config(tmp_path), out=tmp_path / "first")
    (tmp_path / "less.txt").write_text("1 and 2 make 3\n" * 40)
    setup = set_up({"type": "text", "path": str(tmp_path / "less.txt")}, {"pretrained": str(first.best_checkpoint)})
    for name, values in infer.load(first.folder).model.state_dict().items():
        np.testing.assert_array_equal(setup.model.state_dict()[name].numpy(), values.numpy())


def test_distillation_is_hintons_loss_with_classes_matched_by_name(earlier, tmp_path, device):
    kept, distill = Y != 1, {"teacher": str(earlier), "temperature": 3, "weight": 0.25}
    setup = set_up(
        saved(tmp_path, X[kept], NAMES[Y[kept]], (30, 10, 10)), {"name": "mlp"}, distill=distill, device=device
    )
    setup.batches.prepare(0)
    batch = setup.batches.batch(setup.step.key)
    teacher = infer.load(earlier, device, "fp32").model
    own, taught = (torch.tensor(model(batch["input"]).numpy()) for model in (setup.model, teacher))
    hard = torch.nn.functional.cross_entropy(own, torch.tensor(batch["target"].numpy()))
    soft = 9 * torch.nn.functional.kl_div(
        (own / 3).log_softmax(1), (taught[:, [0, 2]] / 3).softmax(1), reduction="batchmean"
    )
    setup.step.run()
    (record,) = setup.step.collect()()
    assert (record.loss, *record.logged[:2]) == pytest.approx(
        [float(each) for each in (0.75 * hard + 0.25 * soft, hard, soft)], rel=1e-4
    )


def test_a_teacher_gets_images_at_its_own_size_and_normalisation(tmp_path):
    model, digits = {"layers": ["flatten", "linear"]}, {"type": "digits"}
    teacher = train(tmp_path / "teacher", digits | {"size": 12, "mean": [0.9], "std": [2]}, model, train={"steps": 60})
    distill = {"teacher": str(teacher.folder), "weight": 1}
    student = train(tmp_path / "student", digits, model, distill=distill, train={"steps": 60, "batch_size": 32})
    assert student.val_accuracy > 0.8 * teacher.val_accuracy > 0.4
    shutil.rmtree(teacher.folder)
    assert infer.evaluate(student.folder)["loss"] == pytest.approx(student.val_loss)


def test_a_teacher_of_another_task_is_refused(earlier, tmp_path):
    with pytest.raises(UserError, match="the teacher does classification"):
        set_up(saved(tmp_path, X, X[:, 0]), {"name": "mlp"}, distill={"teacher": str(earlier)})


def test_embeddings_are_what_the_head_gets_a_row_for_each_input(earlier, tmp_path):
    np.save(tmp_path / "x.npy", X[:7])
    options = "--embeddings", tmp_path / "out.npy", "--batch-size", 3, "--precision", "fp32"
    answers = rows("predict", earlier, tmp_path / "x.npy", *options)
    weights, vectors = support.tensors(earlier), np.load(tmp_path / "out.npy")
    chances = torch.tensor(vectors @ weights["3.weight"].T + weights["3.bias"]).softmax(1).max(1).values
    assert vectors.shape == (7, 5) and [each["probability"] for each in answers] == pytest.approx(
        chances.tolist(), rel=1e-5
    )
    assert "one of the inputs" in run(
        "predict", earlier, tmp_path / "x.npy", "--embeddings", tmp_path / "x.npy", status=2
    )


def test_paths_images_and_arrays_get_the_same_answers_in_order(tmp_path):
    trained = infer.load(train(tmp_path / "run", {"type": "digits"}, {"layers": ["flatten", "linear"]}).folder)
    pixels = np.random.default_rng(0).integers(256, size=(2, 8, 8), dtype=np.uint8)
    Image.fromarray(pixels[0]).save(tmp_path / "a.png")
    mixed = list(infer.predict(trained, [pixels[1], tmp_path / "a.png", Image.fromarray(pixels[0]), pixels[0]]))
    assert [each.pop("input") for each in mixed] == [0, str(tmp_path / "a.png"), 2, 3]
    assert mixed[1] == pytest.approx(mixed[2]) == mixed[3] != mixed[0]
    assert [len(list(infer.predict(trained, each))) for each in (pixels, pixels[0], Image.fromarray(pixels[0]))] == [
        2,
        1,
        1,
    ]


def test_a_published_head_is_matched_to_the_folders_by_name(tmp_path):
    original = save_original("vit", tmp_path / "vit").classifier.weight.numpy()
    edit_config(tmp_path / "vit", id2label={0: "light", 1: "dark", 2: "grey"})
    for name in ("dark", "grey", "light"):
        for number in range(4):
            photo(tmp_path / "photos" / name / f"{name}{number}.png")
    data, model = {"type": "image_folder", "path": str(tmp_path / "photos")}, {"pretrained": str(tmp_path / "vit")}
    np.testing.assert_array_equal(set_up(data, model).model.head.weight.numpy(), original[[1, 2, 0]])
    (tmp_path / "photos/grey").rename(tmp_path / "photos/red")
    probed = set_up(data, model | {"freeze": ["*"]}).model
    assert [name for name, each in probed.named_parameters() if each.requires_grad] == ["head.weight", "head.bias"]
    assert not np.isin(probed.head.weight.numpy(), original).any()


def test_a_language_model_is_a_teacher_and_the_start_of_a_classifier(tmp_path):
    config = support.text_config(tmp_path)
    first = fastnn.train(config, out=tmp_path / "first").folder
    (tmp_path / "sums.csv").write_text("sum,even\n" + "".join(f"{n} and 1,{n % 2}\n" for n in range(20)))
    table = {"type": "csv", "path": str(tmp_path / "sums.csv"), "text": "sum", "target": "even"}
    setup, before = set_up(table, {"pretrained": str(first)}), infer.load(first)
    assert setup.dataset.preprocessor.tokenizer.encode("1 and") == before.preprocessor.tokenizer.encode("1 and")
    own, theirs = setup.model.state_dict(), before.model.state_dict()
    for name in ("wte.weight", "h.0.attn.c_attn.weight"):  # the first has one more row, for padding
        np.testing.assert_array_equal(own[name].numpy()[: len(theirs[name])], theirs[name].numpy())

    itself = {"model": {"pretrained": str(first), "dropout": 0}, "distill": {"teacher": str(first)}}
    rows = support.rows(fastnn.train(config | itself, out=tmp_path / "second").folder, "train")
    assert rows[0]["teacher_loss"] == pytest.approx(0, abs=1e-6) and rows[-1]["teacher_loss"] > 1e-6


def test_a_model_that_loads_a_run_in_its_constructor_trains_in_training_mode(earlier, tmp_path):
    source = f"""
class Net(nn.Module):
    def __init__(self):
        self.inner = fastnn.infer.load({str(earlier)!r}, "cpu").model
    def forward(self, x):
        return self.inner(x)
"""
    result = train(tmp_path / "run", saved(tmp_path, X, Y), support.own_model(tmp_path, source))
    before, after = support.tensors(earlier), support.tensors(result.folder)
    assert not any(np.array_equal(before[name], after[f"inner.{name}"]) for name in ("1.running_mean", "0.weight"))


def test_a_language_model_with_a_padded_head_never_gives_the_extra_ids(tmp_path):
    source = (
        "class Net(nn.Sequential):\n    def __init__(self): super().__init__(nn.Embedding(64, 4), nn.Linear(4, 64))"
    )
    config = support.text_config(tmp_path) | {"model": {**support.own_model(tmp_path, source), "context": 8}}
    trained = infer.load(fastnn.train(config, out=tmp_path / "run").folder, trust_code=True)
    (answer,) = infer.predict(trained, "1 and", top=64)
    assert len(answer["top"]) == trained.preprocessor.tokenizer.size < 64
    assert len("".join(infer.generate(trained, "1", max_tokens=30, temperature=5))) >= 30
