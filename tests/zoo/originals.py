"""Tiny models of transformers with random weights, saved as their publishers would."""

import json

import pytest

WORDS = "abcdefghijklmnopqrstuvwxyz .,"
END = len(WORDS)
_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 24,
}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
KINDS = {
    "gpt2": ("GPT2LMHeadModel", {"n_layer": 2, "n_head": 2, "n_embd": 16, "n_positions": 24}),
    "gpt2-untied": (
        "GPT2LMHeadModel",
        {"n_layer": 1, "n_head": 2, "n_embd": 16, "n_positions": 24, "n_inner": 24, "tie_word_embeddings": False},
    ),
    "llama": ("LlamaForCausalLM", {**_LLAMA, "num_key_value_heads": 2, "tie_word_embeddings": True}),
    "llama3": (
        "LlamaForCausalLM",
        {**_LLAMA, "head_dim": 16, "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **_LLAMA3}},
    ),
    "llama-linear": (
        "LlamaForCausalLM",
        {**_LLAMA, "attention_bias": True, "mlp_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    ),
    "vit": (
        "ViTForImageClassification",
        {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
        | {"image_size": 8, "patch_size": 4, "id2label": {0: "cat", 1: "dog", 2: "eel"}},
    ),
}
LANGUAGE_MODELS = [kind for kind in KINDS if kind != "vit"]


def save_original(kind, folder, **saving):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    name, values = KINDS[kind]
    if kind != "vit":
        values = {**values, "vocab_size": END + 1, "bos_token_id": END, "eos_token_id": END}
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**values)).eval().requires_grad_(False)
    for parameter in model.parameters():  # so that no bias is zero, and attention is far from even
        parameter += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder, **saving)
    if kind == "vit":
        (folder / "preprocessor_config.json").write_text(json.dumps({"size": 8, "image_mean": [0.4, 0.5, 0.6]}))
    else:
        tokenizers = pytest.importorskip("tokenizers")
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({each: n for n, each in enumerate(WORDS)}, []))
        tokenizer.decoder = tokenizers.decoders.Fuse()
        tokenizer.add_special_tokens(["<|endoftext|>"])
        tokenizer.save(str(folder / "tokenizer.json"))
    return model


def timm_resnet(weights, x):
    """timm's ResNet in evaluation, written from its weights' names alone."""
    F = pytest.importorskip("torch").nn.functional

    def unit(x, conv, norm, stride=1):
        weight = weights[f"{conv}.weight"]
        statistics = [weights[f"{norm}.{each}"] for each in ("running_mean", "running_var", "weight", "bias")]
        return F.batch_norm(F.conv2d(x, weight, None, stride, weight.shape[-1] // 2), *statistics)

    x = F.max_pool2d(unit(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    blocks = {name.removesuffix(".conv1.weight") for name in weights if name.endswith(".conv1.weight")}
    for block in sorted(blocks, key=lambda name: (name[5], int(name[7:]))):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        strides = [1, stride, 1] if f"{block}.conv3.weight" in weights else [stride, 1]
        y = x
        for number, each in enumerate(strides, 1):
            y = unit(y.relu(), f"{block}.conv{number}", f"{block}.bn{number}", each)
        if f"{block}.downsample.0.weight" in weights:
            x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()
    return F.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])
