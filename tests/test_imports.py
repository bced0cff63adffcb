import json
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
LIST_IMPORTS = """\
import atexit, json, sys
atexit.register(lambda: print(json.dumps(sorted({name.partition(".")[0] for name in sys.modules}))))
from fastnn.cli import main
main()
"""


def imported_by(*arguments, folder):
    done = subprocess.run([sys.executable, "-c", LIST_IMPORTS, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(json.loads(done.stdout.splitlines()[-1]))


def test_imports_run_one_way():
    done = subprocess.run([Path(sys.executable).with_name("lint-imports"), "--no-cache"], cwd=CHECKOUT)
    assert done.returncode == 0


def test_help_imports_no_array_library(tmp_path):
    assert not imported_by("--help", folder=tmp_path) & {
        "numpy",
        "pydantic",
        "yaml",
        "tabulate",
        "llvmlite",
        "fastnn.compiler",
    }


def test_a_tensor_works_before_anything_else_is_imported():
    code = "from fastnn.core.tensor import tensor; assert (tensor([1.0]) + 1).sum().item() == 2"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_training_imports_nothing_heavy_or_optional(tmp_path):
    imported = imported_by(
        "train", "--config", "digits-cnn", "device=cpu", "--stop-after=1", "train.report=false", folder=tmp_path
    )
    assert "safetensors" in imported
    unwanted = {"torch", "jax", "mpi4py", "cupy", "matplotlib", "tensorboard", "tokenizers", "huggingface_hub", "onnx"}
    assert not imported & unwanted
