"""Tiny models of transformers and timm with random weights, saved as their publishers would."""

import json
import sys
from importlib.util import find_spec
from unittest.mock import MagicMock

import pytest

WORDS = "abcdefghijklmnopqrstuvwxyz .,"
END = len(WORDS)
LABELS = {0: "cat", 1: "dog", 2: "eel"}
_BLOCKS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = {**_BLOCKS, "max_position_embeddings": 24}
_GROUPED = {**_LLAMA, "num_key_value_heads": 2}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
_GPT2 = {"n_layer": 2, "n_head": 2, "n_embd": 16, "n_positions": 24}
LANGUAGE_MODELS = {
    "gpt2": ("GPT2LMHeadModel", _GPT2),
    "gpt2-untied": ("GPT2LMHeadModel", {**_GPT2, "n_layer": 1, "n_inner": 24, "tie_word_embeddings": False}),
    "llama": ("LlamaForCausalLM", {**_GROUPED, "tie_word_embeddings": True}),
    "llama3": (
        "LlamaForCausalLM",
        {**_LLAMA, "head_dim": 16, "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **_LLAMA3}},
    ),
    "llama-linear": (
        "LlamaForCausalLM",
        {**_LLAMA, "attention_bias": True, "mlp_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    ),
    "mistral": ("MistralForCausalLM", {**_GROUPED, "sliding_window": 5}),
    "qwen2": ("Qwen2ForCausalLM", {**_GROUPED, "sliding_window": 3, "tie_word_embeddings": True}),
    "qwen2-window": (
        "Qwen2ForCausalLM",
        {**_GROUPED, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    ),
    "qwen3": ("Qwen3ForCausalLM", {**_GROUPED, "head_dim": 16}),
}
TEXT_CLASSIFIERS = {
    "bert": ("BertForSequenceClassification", _LLAMA),
    "distilbert": (
        "DistilBertForSequenceClassification",
        {"dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 2, "max_position_embeddings": 24},
    ),
    "roberta": (
        "RobertaForSequenceClassification",
        {**_BLOCKS, "max_position_embeddings": 26, "type_vocab_size": 1, "pad_token_id": 1},
    ),
    "gpt2-classifier": ("GPT2ForSequenceClassification", _GPT2),
    "qwen3-classifier": ("Qwen3ForSequenceClassification", {**_GROUPED, "head_dim": 8}),
}
_PATCHES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
IMAGE_CLASSIFIERS = {
    "vit": ("ViTForImageClassification", {**_PATCHES, "intermediate_size": 24}),
    "dinov2": ("Dinov2ForImageClassification", _PATCHES),
    "dinov2-gated": ("Dinov2ForImageClassification", {**_PATCHES, "use_swiglu_ffn": True}),
    "resnet": ("ResNetForImageClassification", {"embedding_size": 4, "hidden_sizes": [8, 12], "depths": [2, 1]}),
    "resnet-v1": (
        "ResNetForImageClassification",
        {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}
        | {"downsample_in_first_stage": True, "downsample_in_bottleneck": True},
    ),
    "resnet-basic": (
        "ResNetForImageClassification",
        {"embedding_size": 4, "hidden_sizes": [4, 6], "depths": [1, 1], "layer_type": "basic"},
    ),
    "convnext": ("ConvNextForImageClassification", {"num_stages": 2, "hidden_sizes": [4, 8], "depths": [2, 1]}),
    "efficientnet": (
        "EfficientNetForImageClassification",
        {"width_coefficient": 0.1, "depth_coefficient": 0.4, "hidden_dim": 128, "depthwise_padding": [2]},
    ),
}
KINDS = LANGUAGE_MODELS | TEXT_CLASSIFIERS | IMAGE_CLASSIFIERS


def stirred(model):
    """So that no bias is zero, no scale is near zero, and attention is far from even."""
    torch = pytest.importorskip("torch")
    for name, tensor in model.eval().requires_grad_(False).state_dict().items():
        if tensor.ndim == 4 or (tensor.ndim == 2 and tensor.shape[1] > 100):  # keeps the logits near 1
            tensor.normal_(std=tensor[0].numel() ** -0.5)
        elif ("norm" in name or "bn" in name) and name.endswith("weight"):
            tensor.uniform_(0.7, 1.3)
        elif tensor.is_floating_point():
            tensor += 0.3 * torch.randn_like(tensor)
    if norms := [each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)]:
        for norm in norms:  # with statistics that do not fit, a deep model's input fades away
            norm.train().momentum = 1.0
        model(torch.randn(16, 3, 40, 40))
    return model.eval()


def save_original(kind, folder, **saving):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    name, values = KINDS[kind]
    if kind in LANGUAGE_MODELS:
        values = {**values, "vocab_size": END + 1, "bos_token_id": END, "eos_token_id": END}
    elif kind in TEXT_CLASSIFIERS:
        values = {"vocab_size": END + 1, "pad_token_id": 0, "id2label": LABELS, **values}
    else:
        values = {**values, "id2label": LABELS}
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    model = stirred(model_class(model_class.config_class(**values)))
    model.save_pretrained(folder, **saving)
    if kind in IMAGE_CLASSIFIERS:
        settings = {"size": 8, "crop_size": 8, "image_mean": [0.4, 0.5, 0.6]}
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    else:
        tokenizers = pytest.importorskip("tokenizers")
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({each: n for n, each in enumerate(WORDS)}, []))
        tokenizer.decoder = tokenizers.decoders.Fuse()
        tokenizer.add_special_tokens(["<|endoftext|>"])
        tokenizer.save(str(folder / "tokenizer.json"))
    return model


def import_timm():
    """timm's models use nothing of torchvision, which has no build for our version of PyTorch."""
    torch = pytest.importorskip("torch")
    parts = () if find_spec("torchvision") else ("", ".ops.misc", ".transforms", ".transforms.functional", ".datasets")
    stand_in = MagicMock(FrozenBatchNorm2d=type("FrozenBatchNorm2d", (torch.nn.Module,), {}))
    with pytest.MonkeyPatch.context() as patch:
        for part in parts:
            patch.setitem(sys.modules, f"torchvision{part}", stand_in)
        return pytest.importorskip("timm")


def save_timm(name, folder, **arguments):
    timm = import_timm()
    pytest.importorskip("torch").manual_seed(0)
    model = stirred(timm.create_model(name, num_classes=len(LABELS), **arguments))
    labels = {"label_names": list(LABELS.values())}
    timm.models._hub.save_for_hf(model, folder, labels, arguments, safe_serialization=True)
    return model
