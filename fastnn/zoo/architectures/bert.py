"""BERT (Devlin et al., 2018), for classifying or scoring a text or a pair of texts.

DistilBERT has no token types, and ReLU in its head. RoBERTa counts its positions from past the padding's id.
"""

from dataclasses import replace

from pydantic import Field

import fastnn.nn.functional as F
from fastnn import nn
from fastnn.core.tensor import Tensor
from fastnn.data.base import DataInfo
from fastnn.errors import UserError
from fastnn.ops.constructors import arange
from fastnn.zoo.architectures import base
from fastnn.zoo.architectures.base import Activation, Count, Depth, Positive, Probability, normal_linear
from fastnn.zoo.architectures.family import ACTIVATIONS, Key, Transformers
from fastnn.zoo.config_file import ConfigFile, Values


class BertSettings(base.Architecture):
    input_kinds = ("tokens",)

    depth: Depth = 12
    """Blocks."""
    heads: Count = 12
    """Attention heads."""
    width: Count = 768
    """Features of each token."""
    context: Count = 512
    """Tokens in a sample. A longer text is cut."""
    mlp_width: Count | None = None
    """Features inside each block's MLP. The default is 4 × width."""
    activation: Activation = "gelu"
    """Inside each MLP."""
    head_activation: Activation = "tanh"
    """Between the head's two layers."""
    dropout: Probability = 0.1
    """On the embeddings, and on what attention and the MLP add."""
    attention_dropout: Probability = 0.1
    """On the attention weights."""
    head_dropout: Probability | None = None
    """Before the head's last layer. The default is `dropout`."""
    norm_eps: Positive = 1e-12
    """LayerNorm's epsilon."""
    token_types: int = Field(2, ge=0)
    """Rows of the table that tells a pair's second text from its first."""
    first_position: int = Field(0, ge=0)
    """The first token's row in the position table."""
    positions: Count | None = None
    """Rows of the position table. The default is what `context` needs."""
    vocabulary: Count | None = None
    """Rows of the token table. The default is the data's vocabulary."""

    def defaults(self, info: DataInfo) -> dict[str, object]:
        return {
            "mlp_width": 4 * self.width,
            "head_dropout": self.dropout,
            "positions": self.first_position + self.context,
            "vocabulary": base.vocabulary_size(None, info),
        }

    def build(self, info: DataInfo) -> nn.Module:
        settings = self.filled(info)
        base.require_divisible(settings, "width", "heads")
        length, most = max(self.context, info.input_shape[0]), (settings.positions or 0) - self.first_position
        if length > most:
            raise UserError(f"a context of {length} is over the model's {most} positions", ("model", "context"))
        return Bert(settings, info)


class Block(nn.Module):
    """Each norm comes after its residual sum."""

    def __init__(self, settings: BertSettings) -> None:
        width, inner = settings.width, settings.mlp_width or 0
        self.heads, self.attention_dropout = settings.heads, settings.attention_dropout
        self.query, self.key, self.value, self.proj = (normal_linear(width, width) for _ in range(4))
        self.norm1 = nn.LayerNorm(width, settings.norm_eps)
        self.fc1, self.act = normal_linear(width, inner), base.ACTIVATIONS[settings.activation]()
        self.fc2 = normal_linear(inner, width)
        self.norm2 = nn.LayerNorm(width, settings.norm_eps)
        self.drop = nn.Dropout(settings.dropout)

    def forward(self, x: Tensor, present: Tensor | None) -> Tensor:
        q, k, v = (base.split_heads(layer(x), self.heads) for layer in (self.query, self.key, self.value))
        mixed = F.scaled_dot_product_attention(q, k, v, present, self.attention_dropout if self.training else 0.0)
        x = self.norm1(x + self.drop(self.proj(base.merge_heads(mixed))))
        return self.norm2(x + self.drop(self.fc2(self.act(self.fc1(x)))))


class Bert(nn.Module):
    """The ids are its only input: they show where the padding is, and where a pair's second text starts."""

    def __init__(self, settings: BertSettings, info: DataInfo) -> None:
        width, self.first_position, self.pad_id = settings.width, settings.first_position, info.pad_id
        self.separator_id = info.separator_id if settings.token_types > 1 else None
        self.word_embeddings = base.normal_embedding(base.vocabulary_size(settings.vocabulary, info), width)
        self.position_embeddings = base.normal_embedding(settings.positions or 0, width)
        self.type_embeddings = base.normal_embedding(settings.token_types, width) if settings.token_types else None
        self.norm, self.drop = nn.LayerNorm(width, settings.norm_eps), nn.Dropout(settings.dropout)
        self.layers = nn.ModuleList(Block(settings) for _ in range(settings.depth))
        self.pooler, self.pooler_act = normal_linear(width, width), base.ACTIVATIONS[settings.head_activation]()
        self.head_drop, self.classifier = nn.Dropout(settings.head_dropout or 0.0), normal_linear(width, info.outputs)

    def forward(self, ids: Tensor) -> Tensor:
        return self.classifier(self.head_drop(self.pooler_act(self.pooler(self.hidden(ids)[:, 0]))))

    def hidden(self, ids: Tensor) -> Tensor:
        """(B, T) ids to the last block's (B, T, width) states."""
        places = self.position_embeddings.weight[self.first_position : self.first_position + ids.shape[1]]
        x = self.word_embeddings(ids) + places  # (B, T, width)
        if self.type_embeddings is not None:
            single = self.separator_id is None
            x = x + (self.type_embeddings.weight[0] if single else self.type_embeddings(self.token_types(ids)))
        x = self.drop(self.norm(x))
        present = None if self.pad_id is None else (ids != self.pad_id)[:, None, None]
        for block in self.layers:
            x = block(x, present)
        return x

    def token_types(self, ids: Tensor) -> Tensor:
        """0 up to the first separator, and 1 after it."""
        places = arange(ids.shape[1], device=ids.device)
        first = (places + (ids != self.separator_id) * ids.shape[1]).amin(1, keepdim=True)
        return (places > first).long()


def _read_context(config: ConfigFile, first_position: int = 0) -> Values:
    return {"first_position": first_position, "context": config.get("max_position_embeddings", 512) - first_position}


_EMBEDDINGS = {
    "word_embeddings": "embeddings.word_embeddings",
    "position_embeddings": "embeddings.position_embeddings",
    "type_embeddings": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
}
_BLOCKS = {
    "layers": "encoder.layer",
    **{name: f"attention.self.{name}" for name in ("query", "key", "value")},
    "proj": "attention.output.dense",
    "norm1": "attention.output.LayerNorm",
    "fc1": "intermediate.dense",
    "fc2": "output.dense",
    "norm2": "output.LayerNorm",
}
_BERT = Transformers(
    model_type="bert",
    stem="Bert",
    keys={
        "depth": Key("num_hidden_layers", 12),
        "heads": Key("num_attention_heads", 12),
        "width": Key("hidden_size", 768),
        "mlp_width": Key("intermediate_size", 3072),
        "activation": Key("hidden_act", "gelu", ACTIVATIONS),
        "dropout": Key("hidden_dropout_prob", 0.1),
        "attention_dropout": Key("attention_probs_dropout_prob", 0.1),
        "head_dropout": Key("classifier_dropout"),
        "norm_eps": Key("layer_norm_eps", 1e-12),
        "token_types": Key("type_vocab_size", 2),
        "positions": Key("max_position_embeddings", 512),
        "vocabulary": Key("vocab_size", 30522),
    },
    requires={"position_embedding_type": ("absolute",), "is_decoder": (False,), "add_cross_attention": (False,)},
    read=_read_context,
    prefix="bert.",
    names={**_EMBEDDINGS, **_BLOCKS, "pooler": "pooler.dense", "classifier": "/classifier"},
    ignored=("*.position_ids", "cls.*"),  # `cls` is the head for masked words
    head=("pooler", "classifier"),
)
_ROBERTA = replace(
    _BERT,
    model_type="roberta",
    stem="Roberta",
    keys={**_BERT.keys, "vocabulary": Key("vocab_size", 50265)},
    read=lambda config: _read_context(config, config.get("pad_token_id", 1) + 1),
    prefix="roberta.",
    names={**_EMBEDDINGS, **_BLOCKS, "pooler": "/classifier.dense", "classifier": "/classifier.out_proj"},
    ignored=("*.position_ids", "lm_head.*", "pooler.*"),
)
_DISTILBERT = Transformers(
    model_type="distilbert",
    stem="DistilBert",
    keys={
        "depth": Key("n_layers", 6),
        "heads": Key("n_heads", 12),
        "width": Key("dim", 768),
        "mlp_width": Key("hidden_dim", 3072),
        "activation": Key("activation", "gelu", ACTIVATIONS),
        "dropout": Key("dropout", 0.1),
        "attention_dropout": Key("attention_dropout", 0.1),
        "head_dropout": Key("seq_classif_dropout", 0.2),
        "positions": Key("max_position_embeddings", 512),
        "vocabulary": Key("vocab_size", 30522),
    },
    fixed={"token_types": 0, "head_activation": "relu"},
    read=_read_context,
    prefix="distilbert.",
    names={
        **_EMBEDDINGS,
        "layers": "transformer.layer",
        **{name: f"attention.{name[0]}_lin" for name in ("query", "key", "value")},
        "proj": "attention.out_lin",
        "norm1": "sa_layer_norm",
        "fc1": "ffn.lin1",
        "fc2": "ffn.lin2",
        "norm2": "output_layer_norm",
        "pooler": "/pre_classifier",
        "classifier": "/classifier",
    },
    ignored=("*.position_ids", "vocab_*"),
    head=("pooler", "classifier"),
)
BertSettings.families = (_BERT, _DISTILBERT, _ROBERTA, replace(_ROBERTA, model_type="xlm-roberta", stem="XLMRoberta"))
