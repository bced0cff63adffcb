"""The losses of `nn.functional`, as modules."""

from fastnn.nn import functional as F
from fastnn.nn.stateless import layer_of

CrossEntropyLoss = layer_of(F.cross_entropy, "CrossEntropyLoss", inputs=2)
NLLLoss = layer_of(F.nll_loss, "NLLLoss", inputs=2)
FocalLoss = layer_of(F.focal_loss, "FocalLoss", inputs=2)
BCELoss = layer_of(F.binary_cross_entropy, "BCELoss", inputs=2)
BCEWithLogitsLoss = layer_of(F.binary_cross_entropy_with_logits, "BCEWithLogitsLoss", inputs=2)
DiceLoss = layer_of(F.dice_loss, "DiceLoss", inputs=2)
KLDivLoss = layer_of(F.kl_div, "KLDivLoss", inputs=2)
MSELoss = layer_of(F.mse_loss, "MSELoss", inputs=2)
L1Loss = layer_of(F.l1_loss, "L1Loss", inputs=2)
HuberLoss = layer_of(F.huber_loss, "HuberLoss", inputs=2)
SmoothL1Loss = layer_of(F.smooth_l1_loss, "SmoothL1Loss", inputs=2)
GaussianNLLLoss = layer_of(F.gaussian_nll_loss, "GaussianNLLLoss", inputs=3)
PoissonNLLLoss = layer_of(F.poisson_nll_loss, "PoissonNLLLoss", inputs=2)
CosineEmbeddingLoss = layer_of(F.cosine_embedding_loss, "CosineEmbeddingLoss", inputs=3)
MarginRankingLoss = layer_of(F.margin_ranking_loss, "MarginRankingLoss", inputs=3)
TripletMarginLoss = layer_of(F.triplet_margin_loss, "TripletMarginLoss", inputs=3)
ContrastiveLoss = layer_of(F.contrastive_loss, "ContrastiveLoss", inputs=3)
InfoNCELoss = layer_of(F.info_nce_loss, "InfoNCELoss", inputs=2)
HingeEmbeddingLoss = layer_of(F.hinge_embedding_loss, "HingeEmbeddingLoss", inputs=2)
SoftMarginLoss = layer_of(F.soft_margin_loss, "SoftMarginLoss", inputs=2)
MultiLabelSoftMarginLoss = layer_of(F.multilabel_soft_margin_loss, "MultiLabelSoftMarginLoss", inputs=2)
