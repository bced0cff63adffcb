import importlib
import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest

import fastnn
from fastnn import infer
from fastnn.config import own_code
from fastnn.core.op import OPS
from fastnn.errors import UserError
from fastnn.nn import registry
from fastnn.nn.loss_registry import LOSSES
from tests.infer.test_commands import rows, run
from tests.zoo.helpers import build, build_and_check, images

EXAMPLES = Path(__file__).parents[2] / "examples"
BRIEFLY = {"device": "cpu", "train.steps": 80, "train.report": False}


@pytest.fixture(autouse=True)
def _registries_restored():
    before = [(table, dict(table)) for table in (OPS, registry.LAYERS, LOSSES, own_code._modules)]
    yield
    for table, contents in before:
        table.clear()
        table.update(contents)


@pytest.mark.parametrize("config", sorted(EXAMPLES.glob("own_*.yaml")), ids=lambda path: path.stem)
def test_each_example_learns_and_passes_gradcheck(config, tmp_path):
    fastnn.train(config, BRIEFLY, out=tmp_path / "run")
    assert json.loads((tmp_path / "run/summary.json").read_text())["val_accuracy"] > 0.85
    checks = rows("gradcheck", "--config", config, "--device", "cpu")
    assert checks and all(each["passed"] for each in checks)


def test_the_plain_loop_learns():
    assert runpy.run_path(str(EXAMPLES / "plain_loop.py"))["accuracy"] > 0.95


@pytest.mark.gpu
def test_the_own_op_is_the_same_on_a_gpu():
    softsign, results = own_code.load_file(EXAMPLES / "own_op.py").softsign, []
    for device in ("cpu", "cuda"):
        x = fastnn.tensor([-3.0, -0.5, 0.0, 2.0], device=device, requires_grad=True)
        (y := softsign(x)).sum().backward()
        results.append(y.tolist() + x.grad.tolist())
    assert results[1] == pytest.approx(results[0])


def test_a_checkpoint_holds_its_code_and_runs_it_only_when_trusted(tmp_path):
    shutil.copytree(EXAMPLES, tmp_path / "mine")
    with (tmp_path / "mine/own_model.py").open("a") as file:
        file.write(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    fastnn.train(tmp_path / "mine/own_model.yaml", BRIEFLY, out=tmp_path / "run")
    shutil.rmtree(tmp_path / "mine")
    (tmp_path / "ran").unlink()
    own_code._modules.clear()
    for command in (["eval"], ["predict", "a.png"], ["generate", "--prompt", "a"]):
        assert "--trust-code" in run(command[0], tmp_path / "run", *command[1:], status=2)
    assert not (tmp_path / "ran").exists()
    assert infer.evaluate(tmp_path / "run", trust_code=True)["accuracy"] > 0.85
    assert (tmp_path / "ran").exists()


def with_a_neighbour(folder, imports, neighbour):
    shutil.copytree(EXAMPLES, folder)
    (folder / neighbour).parent.mkdir(exist_ok=True)
    (folder / "own_model.py").rename(folder / neighbour)
    (folder / "own_model.py").write_text(imports)
    return fastnn.train(folder / "own_model.yaml", BRIEFLY | {"train.steps": 5}, out=folder.with_name("run"))


@pytest.mark.parametrize(("module", "neighbour"), [("model", "model.py"), ("my_parts.mlp", "my_parts/mlp.py")])
def test_a_checkpoint_holds_the_neighbours_that_its_code_imports(module, neighbour, tmp_path):
    result = with_a_neighbour(tmp_path / "mine", f"from {module} import ResidualMLP", neighbour)
    shutil.rmtree(tmp_path / "mine")
    assert infer.evaluate(tmp_path / "run", trust_code=True)["accuracy"] == result.val_accuracy
    assert Path(sys.modules[module].__file__).parent == result.best_checkpoint


def test_a_neighbour_that_the_checkpoint_lacks_is_named_with_a_mend_that_works(tmp_path):
    result = with_a_neighbour(tmp_path / "mine", "ResidualMLP = __import__('my_blocks').ResidualMLP", "my_blocks.py")
    (tmp_path / "mine").rename(tmp_path / "gone")
    with pytest.raises(UserError, match=r"'my_blocks'\n.*holds own_model\.py.*copy your other files into"):
        infer.load(tmp_path / "run", trust_code=True)
    shutil.copy(tmp_path / "gone/my_blocks.py", result.best_checkpoint)
    importlib.invalidate_caches()
    assert infer.evaluate(tmp_path / "run", trust_code=True)["accuracy"] == result.val_accuracy


def test_two_files_each_get_their_own_neighbour_of_one_name(tmp_path):
    for name in ("teacher", "student"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "my_sizes.py").write_text(f"NAME = {name!r}")
        (tmp_path / name / "net.py").write_text("from my_sizes import NAME")
        assert name == own_code.load_file(tmp_path / name / "net.py").NAME


def test_a_model_that_its_constructor_left_in_eval_mode_trains_in_training_mode(tmp_path):
    (tmp_path / "net.py").write_text(NET.format("self.head(x.flatten(1))").replace("width)\n", "width); self.eval()\n"))
    model = build(images(), **{"file": str(tmp_path / "net.py"), "class": "Net"})
    assert all(module.training for module in model.modules())


NET = """from fastnn import nn
class Net(nn.Module):
    def __init__(self, width: int = 10):
        self.head = nn.Linear(64, width)
    def forward(self, x):
        return {}
"""


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        ("import absent_package", {}, r"net.py, line 1: ModuleNotFoundError"),
        ("def (", {}, "SyntaxError"),
        (NET.format("x"), {"class": "Nett"}, "Did you mean `Net`"),
        (NET.format("x"), {"widht": 3}, "Did you mean `width`"),
        (NET.format("x"), {"width": 0}, r"net.py, line 4: ShapeError"),
        (NET.format("self.head(x)"), {}, r"on samples of shape \(1, 8, 8\), .*net.py, line 6"),
        (NET.format("self.head(x.flatten(1))"), {"width": 3}, "with 10 classes"),
        (NET.format("x, x"), {}, "must return one tensor"),
    ],
)
def test_a_fault_in_the_file_is_named(source, keys, message, tmp_path):
    (tmp_path / "net.py").write_text(source)
    with pytest.raises(UserError, match=message):
        build_and_check(images(), **{"file": str(tmp_path / "net.py"), "class": "Net", **keys})


def test_a_class_of_another_library_is_named_as_such(tmp_path):
    (tmp_path / "net.py").write_text("class Net: ...")
    with pytest.raises(UserError, match=r"`Net` is no subclass of fastnn\.nn\.Module"):
        build(images(), **{"file": str(tmp_path / "net.py"), "class": "Net"})
