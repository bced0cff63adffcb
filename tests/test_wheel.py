import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

CHECKOUT = Path(__file__).parents[1]
PRINT_AND_RUN = "import fastnn, fastnn.cli; print(fastnn.__file__); fastnn.cli.main()"


def test_a_wheel_holds_everything_and_trains_outside_the_checkout(tmp_path):
    site, elsewhere = tmp_path / "site", tmp_path / "elsewhere"
    elsewhere.mkdir()
    (wheel,) = WheelBuilder(str(CHECKOUT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.*") if "__pycache__" not in path.parts}

    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["fastnn"]
    assert files(CHECKOUT / "fastnn") - files(site / "fastnn") == set()
    for kind in "configs", "models":
        assert files(CHECKOUT / kind) == files(site / "fastnn/_shipped" / kind)
    assert "fastnn = fastnn.cli:main" in next(site.glob("*/entry_points.txt")).read_text()

    def fastnn(*arguments):
        command = [sys.executable, "-c", PRINT_AND_RUN, *arguments]
        done = subprocess.run(
            command, cwd=elsewhere, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True, text=True
        )
        assert done.stdout.startswith(str(site)), done.stderr
        return done

    done = fastnn("train", "--config", "digits-cnn", "device=cpu", "train.steps=40")
    assert done.returncode == 0, done.stderr
    (run,) = elsewhere.glob("runs/digits-cnn-*")
    assert json.loads((run / "summary.json").read_text())["val_accuracy"] > 0.8
    assert (run / "report.html").exists()
    assert "tokenizers" in fastnn("doctor").stdout  # here the requirements come from the wheel's metadata
