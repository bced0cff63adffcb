import numpy as np
import pytest
import torch

import fastnn
import fastnn.nn.functional as F
from fastnn import nn
from fastnn.errors import ShapeError
from tests.nn.twins import assert_twins_agree
from tests.ops.reference import assert_like_torch, normal

pytestmark = pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")

ROWS = (6, 4)
LABELS, MAP_LABELS = np.array([0, 3, -100, 1, 3, 2]), np.array([[0, 3, -100], [1, 1, 2]])
WEIGHTS, SIGNS = np.array([0.5, 2, 0, 1.5]), np.array([1.0, -1, -1, 1, -1, 1])
CHANCES = np.random.default_rng(1).dirichlet(np.ones(4), 6)
SPARSE = np.where(CHANCES < 0.1, 0, CHANCES)
COUNTS = np.random.default_rng(2).poisson(2, ROWS).astype(float)

# A name, the inputs with gradients, those without, and the settings.
LOSSES = [
    ("cross_entropy", [ROWS], [LABELS], {"label_smoothing": 0.1}),
    ("cross_entropy", [ROWS], [LABELS, WEIGHTS], {}),
    ("cross_entropy", [(2, 4, 3)], [MAP_LABELS, WEIGHTS], {"label_smoothing": 0.2}),
    ("cross_entropy", [ROWS, CHANCES], [], {}),
    ("cross_entropy", [(3, 4, 2), CHANCES.reshape(3, 2, 4).swapaxes(1, 2)], [WEIGHTS], {"label_smoothing": 0.1}),
    ("nll_loss", [ROWS], [LABELS], {}),
    ("nll_loss", [(2, 4, 3)], [MAP_LABELS, WEIGHTS], {}),
    ("mse_loss", [ROWS, ROWS], [], {}),
    ("l1_loss", [ROWS, ROWS], [], {}),
    ("huber_loss", [ROWS, ROWS], [], {"delta": 0.7}),
    ("smooth_l1_loss", [ROWS, ROWS], [], {"beta": 0.7}),
    ("smooth_l1_loss", [ROWS, ROWS], [], {"beta": 0.0}),
    ("binary_cross_entropy", [CHANCES, CHANCES[::-1]], [WEIGHTS], {}),
    ("binary_cross_entropy_with_logits", [normal(*ROWS) * 40, SPARSE], [WEIGHTS], {}),
    ("kl_div", [ROWS], [SPARSE], {}),
    ("kl_div", [ROWS, np.log(CHANCES)], [], {"log_target": True}),
    ("gaussian_nll_loss", [ROWS, ROWS, CHANCES], [], {"full": True, "eps": 0.1}),
    ("gaussian_nll_loss", [ROWS, ROWS, CHANCES[:, 0]], [], {}),
    ("poisson_nll_loss", [ROWS], [COUNTS], {"full": True}),
    ("poisson_nll_loss", [CHANCES], [COUNTS], {"log_input": False}),
    ("cosine_embedding_loss", [ROWS, ROWS], [SIGNS], {"margin": -0.2}),
    ("margin_ranking_loss", [(6,), (6,)], [SIGNS], {"margin": 0.3}),
    ("triplet_margin_loss", [ROWS, ROWS, ROWS], [], {}),
    ("triplet_margin_loss", [ROWS, ROWS, ROWS], [], {"p": 1.0, "swap": True, "margin": 0.5}),
]


@pytest.mark.parametrize(("name", "inputs", "constants", "options"), LOSSES, ids=[each[0] for each in LOSSES])
def test_like_pytorch(name, inputs, constants, options):
    def losses(F, *tensors):
        return tuple(getattr(F, name)(*tensors, reduction=how, **options) for how in ("none", "sum", "mean"))

    assert_like_torch(losses, *inputs, *constants, constant=range(len(inputs), 9))


def test_batchmean_and_positive_weights():
    def losses(F, x, y, boost):
        return F.kl_div(x, y, reduction="batchmean"), F.binary_cross_entropy_with_logits(x, y, pos_weight=boost)

    assert_like_torch(losses, ROWS, CHANCES, WEIGHTS, constant=[2])


def test_binary_cross_entropy_at_logit_zero(device):
    logits = fastnn.zeros(3, device=device, requires_grad=True)
    F.binary_cross_entropy_with_logits(logits, fastnn.tensor([0, 0.25, 1], device=device), reduction="sum").backward()
    assert logits.grad.tolist() == [0.5, 0.25, -0.5]


def test_binary_cross_entropy_of_certainties_is_finite():
    certain, targets = np.array([0.0, 1, 0, 1]), np.array([0.0, 1, 1, 0])
    assert_like_torch(lambda F, x, y: F.binary_cross_entropy(x, y), certain, targets, constant=[1], dtypes=[np.float32])


def test_the_losses_that_pytorch_lacks_follow_their_definitions():
    def ours(F, x, y, labels, signs):
        return (
            F.focal_loss(x, labels, gamma=1.5),
            F.dice_loss(x.sigmoid(), y, smooth=0.5),
            F.contrastive_loss(x, y, signs, 2.5),
            F.info_nce_loss(x[:4], y, 0.2),
        )

    def theirs(F, x, y, labels, signs):
        p, q, distance = x.softmax(1)[labels >= 0, labels[labels >= 0]], x.sigmoid(), (x - y).norm(dim=1)
        return (
            (-((1 - p) ** 1.5) * p.log()).mean(),
            (1 - (2 * (q * y).sum(1) + 0.5) / (q.sum(1) + y.sum(1) + 0.5)).mean(),
            (torch.where(signs == 1, distance, (2.5 - distance).relu()) ** 2 / 2).mean(),
            -(F.cosine_similarity(x[:4, None], y, dim=2) / 0.2).log_softmax(1).diagonal().mean(),
        )

    assert_like_torch(ours, ROWS, CHANCES, LABELS, SIGNS, theirs=theirs, constant=[3])


def test_a_confident_focal_loss_and_equal_pairs_have_finite_gradients():
    x = fastnn.tensor([[200.0, 0]], requires_grad=True)
    loss = F.focal_loss(x, fastnn.tensor([0]), gamma=0.5) + F.contrastive_loss(x, x.detach(), fastnn.ones(1))
    loss.backward()
    assert x.grad.tolist() == [[0, 0]]


def test_a_loss_module_keeps_its_weights_as_a_buffer():
    def make(nn):
        weight = (fastnn if nn is fastnn.nn else torch).tensor(WEIGHTS.tolist())
        return nn.CrossEntropyLoss(weight, label_smoothing=0.1)

    assert_twins_agree(make, ROWS, LABELS)


def test_a_column_against_a_row_is_refused():
    with pytest.raises(ShapeError, match=r"\(4, 1\) do not fit targets of shape \(4,\)"):
        nn.MSELoss()(fastnn.zeros(4, 1), fastnn.zeros(4))


@pytest.mark.gpu
def test_targets_keep_their_digits_under_autocast():
    with fastnn.autocast():
        loss = F.mse_loss(fastnn.full((4,), 256.0, device="cuda").bfloat16(), fastnn.full((4,), 256.5, device="cuda"))
    assert (loss.dtype, loss.item()) == (fastnn.float32, 0.25)
