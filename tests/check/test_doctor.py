import pytest
from click.testing import CliRunner

from fastnn.check import doctor
from fastnn.cli import cli
from fastnn.core.backend import get_backend

# The oldest release of each package that the `cuda` extra allows.
CUDA_13 = {
    each.name: next((bound.version.removesuffix(".*") for bound in each.specifier if bound.operator != "<"), "1")
    for each in doctor._requirements("cuda")
}


@pytest.fixture
def machine(monkeypatch):
    """What doctor says of a machine with this driver and these packages, on which no GPU answers."""
    real_version = doctor._version

    def machine(driver=None, card=False, packages=()):
        def version(name):
            return dict(packages).get(name, None if name.startswith(("cu", "nv")) else real_version(name))

        monkeypatch.setattr(doctor, "_version", version)
        monkeypatch.setattr(doctor.cuda, "driver_version", lambda: driver)
        monkeypatch.setattr(doctor, "_has_nvidia_card", lambda: card)
        monkeypatch.setattr(doctor.cuda, "probe", lambda: (0, "no GPU answers"))
        result = CliRunner().invoke(cli, ["doctor"])
        assert "fastnn[" not in result.stdout  # that name on PyPI is not ours
        return result.exit_code, " ".join(result.stdout.split())

    return machine


def test_a_laptop_is_healthy(machine):
    status, text = machine(packages={"onnx": None})
    assert status == 0
    assert "absent GPU no NVIDIA driver" in text
    assert "absent onnx needed only for export to ONNX" in text
    assert "-m pip install 'onnx>=" in text


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        ({"card": True}, ["NVIDIA card, but no driver", "--gpus all"]),
        ({"driver": (11, 8)}, ["too old: it runs CUDA 11.8"]),
        ({"driver": (13, 0)}, ["problem cupy-cuda13x not installed", "'cupy-cuda13x"]),
        ({"driver": (12, 8)}, ["-m pip install", "'cupy-cuda12x", "nvidia-cudnn-cu12"]),
        ({"driver": (12, 8), "packages": CUDA_13}, ["wrong build", "uninstall -y cupy-cuda13x", "'cupy-cuda12x"]),
        ({"driver": (13, 0), "packages": CUDA_13 | {"cupy-cuda12x": "14.2.0"}}, ["overwrite one another"]),
        ({"driver": (13, 0), "packages": CUDA_13 | {"nvidia-cudnn-cu13": None}}, ["install 'nvidia-cudnn-cu13>="]),
        ({"driver": (13, 0), "packages": CUDA_13 | {"nvidia-cudnn-cu13": "9.1.0"}}, ["9.1.0 is installed, and"]),
        ({"driver": (14, 0), "packages": CUDA_13}, ["no GPU answers", "CUDA_VISIBLE_DEVICES"]),
        ({"packages": {"numpy": "1.26.0"}}, ["problem numpy 1.26.0", "install 'numpy>="]),
    ],
)
def test_a_problem_comes_with_its_mend(machine, description, expected):
    status, text = machine(**description)
    assert status == 1
    assert [part for part in expected if part not in text] == []


def test_a_card_is_told_from_nvidias_other_devices(tmp_path):
    for name, kind, found in ("audio", "0x040300\n", False), ("card", "0x030200\n", True):
        (tmp_path / name).mkdir()
        (tmp_path / name / "vendor").write_text("0x10de\n")
        (tmp_path / name / "class").write_text(kind)
        assert doctor._has_nvidia_card(tmp_path) is found


def test_the_trial_passes_and_can_fail(device, monkeypatch):
    doctor.try_out(device)
    convolve = doctor.functional.conv2d
    monkeypatch.setattr(doctor.functional, "conv2d", lambda x, weight: convolve(x, weight) + 1)
    with pytest.raises(ArithmeticError, match="should be 1296"):
        doctor.try_out(device)


@pytest.mark.gpu
def test_the_trial_runs_cudnn():
    kernels = [timing.kernel for timing in get_backend("cuda").profile(lambda: doctor.try_out("cuda"))]
    assert "convolution forward" in kernels
