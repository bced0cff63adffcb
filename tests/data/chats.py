"""Conversations, and a tiny chat model to go with them."""

import json

import pytest

SPECIAL = ["<s>", "</s>", "<pad>", "<|start|>", "<|end|>"]
TEMPLATES = {
    "turns": (
        "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
        "{% for call in m.tool_calls or [] %}<call>{{ call | tojson }}</call>{% endfor %}<|end|>{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    ),
    # The system message moves into the last question, so a conversation's start changes as it grows.
    "brackets": (
        "{% set system = messages[0].content if messages[0].role == 'system' else '' %}{{ bos_token }}"
        "{% for m in messages if m.role != 'system' %}"
        "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('roles must alternate') }}{% endif %}"
        "{% if m.role == 'user' %}[Q] {{ system if loop.revindex <= 2 }}{{ m.content | trim }} [/Q]"
        "{% else %} {% generation %}{{ m.content | trim }} {{ eos_token }}{% endgeneration %}{% endif %}{% endfor %}"
    ),
    # Only the last answer keeps its reasoning.
    "reasoning": (
        "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}"
        "<think>{{ m.content.rpartition('</think>')[0].removeprefix('<think>') }}</think>{% endif %}"
        "{{ m.content.split('</think>')[-1] }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    ),
}


def messages(*texts, system=None):
    turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def sums(count):
    """Of uneven lengths."""
    return [{"messages": messages(*[f"{n} + {n % 7}?", f"It is {n + n % 7}."] * (1 + n % 2))} for n in range(count)]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def save_tokenizer(folder, template="turns"):
    library = pytest.importorskip("tokenizers")
    inner = library.Tokenizer(library.models.BPE())
    inner.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = library.decoders.ByteLevel()
    alphabet = library.pre_tokenizers.ByteLevel.alphabet()
    trainer = library.trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    inner.train_from_iterator(["It is user", "assistant system"], trainer)
    start = library.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    inner.post_processor = library.processors.Sequence([library.processors.ByteLevel(trim_offsets=True), start])
    folder.mkdir(exist_ok=True)
    inner.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    settings |= {"pad_token": "<pad>", "chat_template": TEMPLATES.get(template, template)}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def save_chat_model(folder, family="Llama", **values):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    values |= {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 256}
    values |= {"vocab_size": 288, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2, "initializer_range": 0.3}
    values |= {} if family == "GPT2" else {"intermediate_size": 24, "num_key_value_heads": 1}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{family}Config")(**values))
    model.generation_config.update(eos_token_id=[1, 4], do_sample=True, temperature=0.6)
    model.save_pretrained(folder)
    return save_tokenizer(folder)
