from dataclasses import replace

import numpy as np
import pytest

from fastnn import infer
from fastnn.data.text.preprocessor import TextPreprocessor
from fastnn.data.text.tokenizers import ByteTokenizer, CharTokenizer, SubwordTokenizer
from fastnn.errors import UserError
from fastnn.infer.generation import pieces
from tests.zoo.originals import END, WORDS, save_original

torch = pytest.importorskip("torch")
PROMPTS = ["a", "to be", "or not, ", "zq", "the end.", "x y", "kk", "what"]


@pytest.fixture(scope="module", params=["gpt2-untied", "llama3", "mistral"])
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return save_original(request.param, folder), infer.load(folder, "cpu")


def written(trained, *arguments, **options):
    return "".join(infer.generate(trained, *arguments, **options))


@pytest.mark.parametrize(("beams", "penalty"), [(1, 1.0), (1, 3.0), (3, 1.0), (4, 2.0)])
def test_greedy_and_beam_text_is_that_of_transformers(pair, beams, penalty):
    original, trained = pair
    for prompt in PROMPTS:
        ids = torch.tensor([[WORDS.index(each) for each in prompt]])
        tokens = original.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=14, num_beams=beams, repetition_penalty=penalty
        )
        expected = "".join(WORDS[each] for each in tokens[0, len(prompt) :] if each != END)
        assert written(trained, prompt, 14, temperature=0, beams=beams, repetition_penalty=penalty) == expected


@pytest.mark.parametrize("options", [{"temperature": 1.0}, {"beams": 2}])
def test_the_cache_changes_nothing_even_past_the_context(pair, options):
    with_cache, without = (
        written(pair[1], "to be", 40, stop_at_end_of_text=False, cache=cache, **options) for cache in (True, False)
    )
    assert with_cache == without and len(with_cache) >= 40


def test_the_text_ends_at_end_of_text(pair):
    endless = written(pair[1], "a", 90, temperature=5, stop_at_end_of_text=False)
    assert "<|endoftext|>" in endless
    assert written(pair[1], "a", 90, temperature=5) == endless.partition("<|endoftext|>")[0]


def test_a_character_of_several_tokens_is_streamed_whole():
    tokenizer = ByteTokenizer()
    assert list(pieces(tokenizer, tokenizer.encode("€€€"), [*tokenizer.encode("aé😀"), 0xE2])) == [*"aé😀\ufffd"]


@pytest.mark.parametrize("new", ["語語 a", "a語 語", "a語\udce8 a", "\udce8語"])
def test_byte_fallback_tokens_are_streamed_as_they_decode_whole(new):
    library = pytest.importorskip("tokenizers")
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256, "▁": 257}
    inner = library.Tokenizer(library.models.BPE(vocabulary, [], byte_fallback=True))
    decoders = library.decoders
    inner.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer = SubwordTokenizer(inner.to_str().encode(), None, "")
    ids = [{97: 256, 32: 257}.get(byte, byte) for byte in new.encode(errors="surrogateescape")]
    expected = new if "\udce8" not in new else tokenizer.decode(ids)
    assert "".join(pieces(tokenizer, list("日本語日".encode()), ids)) == expected


def test_ids_past_the_tokenizers_are_never_generated(pair):
    trained = replace(pair[1], preprocessor=TextPreprocessor(CharTokenizer("abc")))
    assert set(written(trained, "a", 20, temperature=5) + written(trained, "a", 9, beams=2)) == set("abc")


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": np.nan},
        {"top_k": 0},
        {"top_p": 0},
        {"beams": 0},
        {"max_tokens": -1},
        {"repetition_penalty": 0},
        {"seed": -1},
        {"top_k": 3, "beams": 2},
    ],
)
def test_bad_options_are_named(pair, options):
    with pytest.raises(UserError, match=next(iter(options)).replace("_", "-")):
        infer.generate(pair[1], "a", **options)
