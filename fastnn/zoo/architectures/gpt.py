"""GPT-2 (Radford et al., 2019). Parameters have the published names, with weights as (out, in)."""

from fastnn import nn
from fastnn.core.tensor import Tensor
from fastnn.data.base import DataInfo
from fastnn.errors import UserError
from fastnn.zoo.architectures import base
from fastnn.zoo.architectures.base import Activation, Count, Depth, Positive, Probability, normal_linear
from fastnn.zoo.architectures.causal import Cache, CausalTransformer, DecoderSettings, KVShape, Past
from fastnn.zoo.architectures.family import ACTIVATIONS, Key, Transformers
from fastnn.zoo.config_file import ConfigFile, Values


class GPTSettings(DecoderSettings):
    depth: Depth = 6
    """Blocks."""
    heads: Count = 6
    """Attention heads."""
    width: Count = 384
    """Features of each token."""
    context: Count = 256
    """Tokens in a training sample, and the most that generation looks back on."""
    dropout: Probability = 0.0
    """On the embeddings, the attention weights, and what attention and the MLP add."""
    bias: bool = True
    """Whether linear layers and norms have biases."""
    mlp_width: Count | None = None
    """Features inside each block's MLP. The default is 4 × width."""
    activation: Activation = "gelu_tanh"
    """Inside each MLP."""
    norm_eps: Positive = 1e-5
    """LayerNorm's epsilon."""
    tied: bool = True
    """Whether the head shares the token embedding's weights."""
    positions: Count | None = None
    """Rows of the position table. The default is `context`."""
    vocabulary: Count | None = None
    """Rows of the token table. The default is the data's vocabulary."""

    def defaults(self, info: DataInfo) -> dict[str, object]:
        return {"positions": self.context, "vocabulary": base.vocabulary_size(None, info)}

    def build(self, info: DataInfo) -> nn.Module:
        base.require_divisible(self, "width", "heads")
        positions = self.positions or self.context
        if (length := max(self.context, info.input_shape[0])) > positions:
            raise UserError(f"a context of {length} is over the model's {positions} positions", ("model", "context"))
        return GPT(self, positions, info)


def _into_residual(settings: GPTSettings, inputs: int) -> nn.Linear:
    """Scaled down by the number of terms that the residual stream sums."""
    return normal_linear(inputs, settings.width, settings.bias, std=0.02 / (2 * settings.depth) ** 0.5)


def _norm(settings: GPTSettings) -> nn.LayerNorm:
    return nn.LayerNorm(settings.width, settings.norm_eps, bias=settings.bias)


class Attention(nn.Module):
    def __init__(self, settings: GPTSettings, layer: int) -> None:
        self.layer, self.heads, self.dropout = layer, settings.heads, settings.dropout
        self.c_attn = normal_linear(settings.width, 3 * settings.width, settings.bias)
        self.c_proj = _into_residual(settings, settings.width)

    def forward(self, x: Tensor, past: Past) -> Tensor:
        q, k, v = (base.split_heads(part, self.heads) for part in self.c_attn(x).chunk(3, dim=2))
        mixed = past.attend(self.layer, q, k, v, self.dropout if self.training else 0.0)
        return self.c_proj(base.merge_heads(mixed))


class Block(nn.Module):
    def __init__(self, settings: GPTSettings, layer: int) -> None:
        inner = settings.mlp_width or 4 * settings.width
        self.ln_1, self.attn = _norm(settings), Attention(settings, layer)
        self.ln_2 = _norm(settings)
        self.mlp = nn.Sequential(
            {
                "c_fc": normal_linear(settings.width, inner, settings.bias),
                "act": base.ACTIVATIONS[settings.activation](),
                "c_proj": _into_residual(settings, inner),
            }
        )
        self.drop = nn.Dropout(settings.dropout)

    def forward(self, x: Tensor, past: Past) -> Tensor:
        x = x + self.drop(self.attn(self.ln_1(x), past))
        return x + self.drop(self.mlp(self.ln_2(x)))


class GPT(CausalTransformer):
    def __init__(self, settings: GPTSettings, positions: int, info: DataInfo) -> None:
        self.kv_shape = KVShape(settings.depth, settings.heads, settings.width // settings.heads)
        self.wte = base.normal_embedding(base.vocabulary_size(settings.vocabulary, info), settings.width)
        self.wpe = base.normal_embedding(positions, settings.width)
        self.drop = nn.Dropout(settings.dropout)
        self.h = nn.ModuleList(Block(settings, layer) for layer in range(settings.depth))
        self.ln_f = _norm(settings)
        self.add_head(self.wte, settings.tied, info)

    def hidden(
        self, ids: Tensor, cache: Cache | None = None, positions: Tensor | None = None, documents: Tensor | None = None
    ) -> Tensor:
        if positions is None and cache is not None:
            positions = cache.positions
        places = self.wpe.weight[: ids.shape[1]] if positions is None else self.wpe(positions)
        x = self.drop(self.wte(ids) + places)  # (B, T, width)
        for block in self.h:
            x = block(x, Past(cache, documents))
        return self.ln_f(x)


def _read(config: ConfigFile) -> Values:
    for name in ("attn_pdrop", "embd_pdrop"):
        if config.get(name, 0.1) != config.get("resid_pdrop", 0.1):
            config.refuse(name, "the same as resid_pdrop")
    return {"context": config.get("n_positions", 1024)}


GPTSettings.families = (
    Transformers(
        model_type="gpt2",
        stem="GPT2",
        language_model="LMHeadModel",
        keys={
            "depth": Key("n_layer", 12),
            "heads": Key("n_head", 12),
            "width": Key("n_embd", 768),
            "mlp_width": Key("n_inner"),
            "positions": Key("n_positions", 1024),
            "vocabulary": Key("vocab_size", 50257),
            "activation": Key("activation_function", "gelu_new", ACTIVATIONS),
            "norm_eps": Key("layer_norm_epsilon", 1e-5),
            "tied": Key("tie_word_embeddings", True),
            "dropout": Key("resid_pdrop", 0.1),
        },
        requires={
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
            "add_cross_attention": (False,),
        },
        read=_read,
        write=lambda settings, info: {"attn_pdrop": settings.dropout, "embd_pdrop": settings.dropout},
        prefix="transformer.",
        names={"lm_head": "/lm_head", "score": "/score"},
        transposed=("c_attn.weight", "c_proj.weight", "c_fc.weight"),
        ignored=("*.attn.bias", "*.attn.masked_bias", "lm_head.*"),  # old files hold the causal mask
        head=("score",),
    ),
)
