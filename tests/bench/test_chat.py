import pytest

from fastnn.bench import chat, worker
from fastnn.bench.ceilings import Ceilings
from fastnn.bench.session import Session

TINY = ["device=cpu", "model.depth=1", "model.width=64", "model.mlp_width=8", "model.vocabulary=50", "model.context=16"]


def test_lora_is_timed_beside_peft_on_the_same_model_and_generation_after_it(monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setattr("fastnn.bench.session.in_new_process", lambda task, **given: worker._perform(task, given, 0))
    monkeypatch.setattr("fastnn.bench.measure.measure_ceilings", lambda *_: Ceilings(1.0, 1.0))
    ours, theirs, generated = chat.chat_rows(Session(TINY, 0.01, modes=["eager"]), "llama-1b")
    assert (ours["engine"], theirs["engine"], generated["job"]) == ("fastnn", "peft-eager", "generate")
    assert ours["parameters"] == theirs["parameters"] and ours["tokens_per_step"] == 4 * 16
    assert theirs["speedup"] == theirs["ms"] / ours["ms"] and ours["loss"] == pytest.approx(theirs["loss"], abs=0.3)
    assert generated["tokens_per_s"] > 0 and generated["startup_s"] > 0
