import pytest

from fastnn.config import load
from fastnn.errors import UserError
from fastnn.trainer.settings import RunConfig

_REQUIRED = {"model": "model: {name: mlp}\n", "data": "data: {type: digits}\n"}


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return write


@pytest.fixture
def settings(write):
    """The settings of a run.yaml that holds `text`, and after it a model and data if it has none."""

    def settings(text, *overrides):
        rest = [lines for key, lines in _REQUIRED.items() if f"{key}:" not in text and "extends:" not in text]
        return load(write("run.yaml", text + "\n" + "".join(rest)), RunConfig, overrides).settings

    return settings


@pytest.fixture
def refusal(settings):
    def refusal(text, *overrides):
        with pytest.raises(UserError) as caught:
            settings(text, *overrides)
        return str(caught.value)

    return refusal
