import numpy as np
import pytest

import fastnn
from fastnn.core import arrays
from fastnn.core.backend import get_backend
from fastnn.data.text.tokenizers import CharTokenizer
from fastnn.errors import RunError
from fastnn.generation.decoder import Decoder
from fastnn.generation.sampling import Sampler, TextSampler
from fastnn.ops.sampling import Sampling
from fastnn.step.options import Compute
from fastnn.zoo import ModelSettings, build_model
from fastnn.zoo.placement import Placement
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
        decoder.start(texts.tolist())
        while texts.shape[1] < 11:
            expected = reference(fastnn.tensor(texts[:, -8:])).numpy()[:, -1]
            np.testing.assert_allclose(decoder.backend.download(decoder.logits()), expected, atol=atol)
            tokens, parents = generator.integers(11, size=2), generator.integers(2, size=2)
            texts = np.column_stack([texts[parents], tokens])
            decoder.extend(tokens, parents)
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
    model = fastnn.nn.Embedding(5, 5)
    model.load_state_dict({"weight": np.log([[0.1, 1e-30, 0.6, 0.3, 5.0]] * 5)})
    drawn = list(Sampler(Decoder(model, 1, 1, Compute()), Sampling(), vocabulary=4).tokens([0], 5000))
    np.testing.assert_allclose(np.bincount(drawn) / 5000, [0.1, 0, 0.6, 0.3], atol=0.02)


@pytest.mark.parametrize("sampling", [Sampling(temperature=0), Sampling(1.3, 0.9, top_p=0.9)], ids=["greedy", "drawn"])
@pytest.mark.parametrize("name", ["gpt", "llama"])
def test_each_row_of_a_batch_gets_the_tokens_that_it_gets_alone(name, sampling, device):
    model = build(text(), **MODELS[name] | {"width": 64, "depth": 1, "context": 16, "tied": False}).to(device)
    for parameter in model.parameters():
        fastnn.nn.init.normal_(parameter, mean=parameter.role == "norm", std=0.2)
    compute, prompts = Compute("fp32" if device == "cpu" else "bf16"), [[3], [1, 2, 3, 4, 5, 6, 7], [9, 9], [9, 9]]

    def written(prompts):
        decoder = Decoder(model, 16, max(map(len, prompts)) + 6, compute, len(prompts))
        return np.array(list(Sampler(decoder, sampling, 11).steps(prompts, 6, seed=3))).T.tolist()

    together = written(prompts)
    assert together == [written([prompt])[0] for prompt in prompts] and together[0] != together[1]


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [{"name": "gpt"}, {"name": "llama", "kv_heads": 2, "qk_norm": True}], ids=str)
def test_a_rows_logits_have_the_same_bits_in_any_batch(keys):
    settings = ModelSettings(**keys, depth=1, width=640, heads=10, mlp_width=64, context=8)
    model = build_model(settings, text(), placement=Placement(get_backend("cuda"), fastnn.bfloat16, trains=False))

    def logits(rows):
        decoder = Decoder(model, 8, 8, Compute("bf16"), rows)
        decoder.start([[1]] * (rows - 1) + [[5, 6, 7]])
        return decoder.backend.download(decoder.logits())[-1].tobytes()

    assert logits(1) == logits(3) == logits(17)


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
