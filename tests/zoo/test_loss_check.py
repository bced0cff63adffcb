import pytest

from fastnn.errors import UserError
from fastnn.zoo import ModelSettings
from fastnn.zoo.loss_check import check_loss_fits_model


@pytest.mark.parametrize("model", [{"name": "mlp"}, {"layers": ["flatten", "linear"]}])
@pytest.mark.parametrize(("loss", "mend"), [("nll", "cross_entropy"), ("bce", "bce_with_logits")])
def test_logits_are_refused_by_a_loss_of_probabilities(model, loss, mend):
    with pytest.raises(UserError, match=f"use {mend}"):
        check_loss_fits_model(ModelSettings(**model), loss)


@pytest.mark.parametrize(
    ("last", "loss", "warns"),
    [("softmax", "cross_entropy", True), ("log_softmax", "cross_entropy", False), ("log_softmax", "nll", False)],
)
def test_a_second_softmax_is_pointed_out(caplog, last, loss, warns):
    check_loss_fits_model(ModelSettings(layers=["linear", {last: {"dim": 1}}]), loss)
    assert ("takes logits" in caplog.text) == warns
