import pytest

from fastnn.bench import measure, photos, worker
from fastnn.bench.ceilings import Ceilings
from fastnn.bench.session import Session


def test_photos_are_timed_beside_the_step_alone_and_beside_pytorch(monkeypatch, tmp_path):
    pytest.importorskip("torch")
    monkeypatch.setenv("FASTNN_CACHE", str(tmp_path))
    monkeypatch.setattr(Session, "attempt", lambda self, label, task, **given: worker._perform(task, given, 0.0))
    monkeypatch.setattr(measure, "measure_ceilings", lambda *arguments: Ceilings(1.0, 1.0))
    session = Session(["device=cpu", "train.batch_size=2", "model.width=2", "data.workers=1"], 0.01, modes=["eager"])
    ours, theirs = photos.photo_rows(session, "resnet18-32", 18)
    assert (ours["engine"], theirs["engine"], ours["photos"]) == ("fastnn", "torch-eager", 18)
    assert 80 < ours["photo_kb"] < 130 and not list(tmp_path.iterdir())
    for row in (ours, theirs):
        assert row["later_epochs_share"] == row["later_epochs_per_s"] / row["step_per_s"] > 0
