from types import SimpleNamespace

import numpy as np
import pytest

import fastnn
from fastnn.core import arrays
from fastnn.data.text.tokenizers import CharTokenizer
from fastnn.errors import RunError
from fastnn.generation.decoder import Decoder
from fastnn.generation.sampling import Sampling, TextSampler, sample_tokens
from fastnn.step.options import Compute
from tests.zoo.helpers import build, text

MODELS = {
    "gpt": {"name": "gpt", "depth": 2, "heads": 2, "width": 16, "context": 8, "dropout": 0.5},
    "llama": {"name": "llama", "depth": 2, "heads": 2, "kv_heads": 1, "width": 16, "context": 8},
    "lstm": {"name": "lstm", "depth": 1, "width": 8, "context": 8},
}


def lively(name):
    model = build(text(), **MODELS[name])
    for parameter in model.parameters():
        fastnn.nn.init.normal_(parameter, std=0.4)
    return model


def check_decoding(name, device, compute, prompt, atol):
    """Against the plain model on the CPU, with rows changing places, up to the context and past it."""
    reference, model = lively(name).eval(), build(text(), **MODELS[name])
    model.load_state_dict(reference.state_dict())
    model.to(device)
    for parameter in model.parameters() if compute.half else ():
        parameter.half_copy = arrays.cast(parameter.array, compute.half)
    decoder, generator = Decoder(model, 8, 20, compute, rows=2), np.random.default_rng(0)
    for _ in range(2):  # a second text must see nothing of the first
        texts = np.tile(generator.integers(11, size=prompt), (2, 1))
        logits = decoder.start(texts[0].tolist())
        while texts.shape[1] < 11:
            expected = reference(fastnn.tensor(texts[:, -8:])).numpy()[:, -1]
            np.testing.assert_allclose(logits, expected, atol=atol)
            tokens, parents = generator.integers(11, size=2), generator.integers(2, size=2)
            texts, logits = np.column_stack([texts[parents], tokens]), decoder.advance(tokens, parents)
    assert model.training


@pytest.mark.parametrize("prompt", [1, 3, 8, 9])
@pytest.mark.parametrize("name", MODELS)
def test_decoding_equals_the_plain_model(name, prompt):
    check_decoding(name, "cpu", Compute(), prompt, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "precision", "atol"), [("gpt", "bf16", 0.1), ("llama", "fp32", 1e-4)])
def test_replayed_decoding_equals_the_plain_model(name, precision, atol):
    check_decoding(name, "cuda", Compute(precision), 3, atol)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_p": 0.6},
        {"top_p": 1e-9},
        {"top_k": 500},
        {"repetition_penalty": 1.7, "temperature": 1.3, "top_k": 20, "top_p": 0.9},
    ],
)
def test_probabilities_are_those_of_transformers(settings):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    logits, seen, sampling = np.random.default_rng(0).normal(size=100) * 2, np.arange(60) // 2, Sampling(**settings)
    scores = torch.from_numpy(logits)[None]
    for rule in (
        transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
        transformers.TemperatureLogitsWarper(sampling.temperature),
        transformers.TopKLogitsWarper(sampling.top_k or 100),
        transformers.TopPLogitsWarper(sampling.top_p),
    ):
        scores = rule(torch.from_numpy(seen)[None], scores)
    np.testing.assert_allclose(sampling.probabilities(logits, seen), scores[0].softmax(0), atol=1e-12)


def test_draws_follow_the_probabilities_and_never_pad():
    logits = np.log([[0.1, 1e-30, 0.6, 0.3, 5.0]])
    decoder = SimpleNamespace(start=lambda _: logits, advance=lambda _: logits, texts=np.zeros((1, 1), int))
    drawn = list(sample_tokens(decoder, [0], 5000, Sampling(), vocabulary=4))
    np.testing.assert_allclose(np.bincount(drawn) / 5000, [0.1, 0, 0.6, 0.3], atol=0.02)


def test_a_sampler_follows_the_weights_as_they_change():
    model = lively("gpt")
    sampler = TextSampler(model, CharTokenizer("abcdefghijk"), 8, Compute())
    first = sampler.sample(prompt="ab")
    assert first.startswith("ab") and len(first) == 9
    assert sampler.sample(prompt="ab") == first != sampler.sample(prompt="ab", seed=1)
    model.load_state_dict(lively("gpt").state_dict())
    assert (
        first != sampler.sample(prompt="ab") == TextSampler(model, sampler.tokenizer, 8, Compute()).sample(prompt="ab")
    )
    fastnn.nn.init.constant_(model.ln_f.bias, np.nan)
    with pytest.raises(RunError, match="not finite"):
        sampler.sample()
