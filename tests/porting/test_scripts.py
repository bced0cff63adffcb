"""Scripts in the field's usual styles give PyTorch's numbers, from the same weights, with only the import changed."""

import re
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch

import fastnn

SCRIPTS = sorted((Path(__file__).parent / "scripts").glob("*.py"))

pytestmark = pytest.mark.filterwarnings("ignore")


def loaded(path, package):
    module = ModuleType(f"{path.stem}_in_{package.__name__}")
    exec(compile(re.sub(r"\btorch\b", package.__name__, path.read_text()), path, "exec"), vars(module))
    return module


def as_array(value):
    return np.asarray(value.detach().cpu().numpy() if hasattr(value, "detach") else value)


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.stem)
def test_a_script_ports_by_its_import(path, device, monkeypatch, request):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(fastnn.cuda, "is_available", lambda: device == "cuda")
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.manual_seed(0)
    theirs, ours = loaded(path, torch), loaded(path, fastnn)
    original, ported = theirs.build(), ours.build()
    ported.load_state_dict({name: as_array(each) for name, each in original.state_dict().items()})
    expected, found = dict(enumerate(theirs.run(original))), dict(enumerate(ours.run(ported)))
    expected |= {name: each for name, each in original.state_dict().items() if "num_batches" not in name}
    found |= ported.state_dict()
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(as_array(found[name]), as_array(value), 1e-4, 2e-5, err_msg=str(name), strict=True)
