"""From conversations to an adapter, and from that to transformers, PEFT and a chat."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file

import fastnn
from fastnn import infer, nn
from fastnn.cli import cli
from fastnn.errors import UserError
from fastnn.zoo import ModelSettings, build_model
from fastnn.zoo.placement import Placement
from tests.data.chats import messages, save_chat_model, sums, write_lines
from tests.infer.test_commands import rows, run
from tests.zoo.helpers import build, images, text
from tests.zoo.originals import save_original

torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))
IDS = np.random.default_rng(0).integers(5, 28, size=(2, 20))


def config(base, lora=None, device="cpu", **train):
    return {
        "device": device,
        "model": {"pretrained": str(base), "context": 96, "lora": lora or {"rank": 4, "dropout": 0.1}},
        "data": {"type": "chat", "path": str(write_lines(base.parent / "sums.jsonl", sums(40)))},
        "optimizer": {"lr": 0.02},
        "train": {"steps": 6, "batch_size": 4, "report": False, "sample": {"max_tokens": 3}, **train},
    }


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    fastnn.train(config(save_chat_model(folder / "base")), out=folder / "run")
    return folder


def logits(source):
    return infer.load(source, "cpu").model(fastnn.tensor(IDS)).numpy()


def theirs(model):
    with torch.no_grad():
        return model.eval()(torch.from_numpy(IDS)).logits.numpy()


def test_a_checkpoint_holds_only_the_adapters_and_names_its_base(tuned):
    checkpoint = tuned / "run/checkpoints/step-00000006"
    names = load_file(checkpoint / "model.safetensors")
    assert len(names) == 2 * 2 * 7 and all(".lora_" in name for name in names)
    assert set(json.loads((checkpoint / "base.json").read_text())["sha256"]) == {"config.json", "model.safetensors"}


def test_packed_and_unpacked_give_the_loss_of_transformers_on_the_answers(tuned):
    model = transformers.AutoModelForCausalLM.from_pretrained(tuned / "base")
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(tuned / "base"), []
    for record in sums(40):
        turns = record["messages"]
        ids = torch.tensor(tokenizer.apply_chat_template(turns)["input_ids"])
        each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none").tolist()
        for turn in range(1, len(turns), 2):
            start = len(tokenizer.apply_chat_template(turns[:turn], add_generation_prompt=True)["input_ids"])
            losses += each[start - 1 : len(tokenizer.apply_chat_template(turns[: turn + 1])["input_ids"]) - 2]
    data = ["data.type=chat", f"data.path={tuned / 'sums.jsonl'}", "data.val_fraction=1", "data.context=96"]
    for pack in ("true", "false"):
        found = infer.evaluation(tuned / "base", [*data, f"data.pack={pack}"])
        assert found.metrics["loss"] == pytest.approx(np.mean(losses), 1e-5) and found.count == 40
    assert infer.evaluate(tuned / "run", data)["loss"] < np.mean(losses) - 0.3


@pytest.mark.parametrize("ema", [None, 0.5])
def test_a_run_resumes_bit_for_bit(tuned, tmp_path, device, ema):
    settings = config(tuned / "base", device=device, steps=4, ema_decay=ema)
    fastnn.train(settings, out=tmp_path / "whole")
    fastnn.train(settings, out=tmp_path / "broken", stop_after=2)
    fastnn.train(resume=tmp_path / "broken")
    for name in ("model", "optimizer"):
        whole, broken = (
            tmp_path / each / f"checkpoints/step-00000004/{name}.safetensors" for each in ("whole", "broken")
        )
        assert whole.read_bytes() == broken.read_bytes() and "embed_tokens.weight" not in load_file(whole)


def test_a_missing_or_changed_base_is_an_error_and_a_moved_one_can_be_named(tuned, tmp_path):
    base, moved = shutil.copytree(tuned / "base", tmp_path / "base"), tmp_path / "moved"
    fastnn.train(config(base, steps=2), out=tmp_path / "run", stop_after=1)
    base.rename(moved)
    assert "base model" in run("generate", tmp_path / "run", "--prompt", "a", status=2)
    run("generate", tmp_path / "run", "--prompt", "a", "--max-tokens", 2, "--base", moved)
    run("eval", tmp_path / "run", f"model.pretrained={moved}")
    weights = shutil.copytree(moved, base) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\1")
    with pytest.raises(UserError, match=r"base model has changed: model\.safetensors"):
        fastnn.train(resume=tmp_path / "run")
    assert fastnn.train(resume=tmp_path / "run", overrides=[f"model.pretrained={moved}"]).step == 2


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, on tied weights
@pytest.mark.parametrize(
    ("family", "values", "lora"),
    [
        ("Llama", {}, {"rank": 4, "alpha": 6, "also_train": ["norm", "lm_head"]}),
        ("GPT2", {}, {"rank": 2}),
        ("Qwen3", {"tie_word_embeddings": True}, {"rank": 2, "targets": ["layers.1.*.q_proj", "lm_head"]}),
    ],
)
def test_both_exports_give_our_logits_and_load_as_sources(tmp_path, family, values, lora):
    base = save_chat_model(tmp_path / "base", family, **values)
    fastnn.train(config(base, lora, steps=3), out=tmp_path / "run")
    ours, load = logits(tmp_path / "run"), transformers.AutoModelForCausalLM.from_pretrained
    assert np.abs(ours - theirs(load(base))).max() > 0.1
    for form in ("hf", "peft"):
        run("export", tmp_path / "run", "--format", form, "--out", tmp_path / form)
        np.testing.assert_allclose(logits(tmp_path / form), ours, atol=1e-4)
        for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
            assert (tmp_path / form / name).read_bytes() == (base / name).read_bytes()
    np.testing.assert_allclose(theirs(merged := load(tmp_path / "hf")), ours, atol=1e-4)
    np.testing.assert_allclose(theirs(peft.PeftModel.from_pretrained(load(base), tmp_path / "peft")), ours, atol=1e-4)
    infer.export_hf(infer.load(tmp_path / "run", "cpu"), tmp_path / "unmerged")
    assert (tmp_path / "unmerged/model.safetensors").read_bytes() == (tmp_path / "hf/model.safetensors").read_bytes()
    kept = merged.config
    assert (kept.max_position_embeddings, kept.bos_token_id, kept.eos_token_id, kept.pad_token_id) == (256, 0, 1, 2)


def test_an_adapter_that_peft_made_is_a_source(tuned, tmp_path):
    settings = peft.LoraConfig(r=3, use_rslora=True, init_lora_weights=False, target_modules=["k_proj", "up_proj"])
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tuned / "base"), settings)
    model.save_pretrained(tmp_path)
    np.testing.assert_allclose(logits(tmp_path), theirs(model), atol=1e-4)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"use_dora": True}))
    with pytest.raises(UserError, match="use_dora"):
        infer.load(tmp_path)


@pytest.mark.parametrize(
    ("kind", "target"), [("distilbert", "q_lin"), ("roberta", "query"), ("bert", "dense"), ("llama", "v_proj")]
)
def test_a_classifier_trains_its_head_too_and_exports(tmp_path, kind, target):
    save_original(kind, tmp_path / "base")
    (tmp_path / "a.csv").write_text("words,label\n" + "good day,yes\nbad,no\n" * 10)
    data = {"type": "csv", "path": str(tmp_path / "a.csv"), "text": "words", "target": "label"}
    model = {"pretrained": str(tmp_path / "base"), "lora": {"targets": [target]}}
    fastnn.train(config(tmp_path / "base", steps=2) | {"model": model, "data": data}, out=tmp_path / "run")
    ours, load = logits(tmp_path / "run"), transformers.AutoModelForSequenceClassification.from_pretrained
    for form in ("hf", "peft"):
        run("export", tmp_path / "run", "--format", form, "--out", tmp_path / form)
        np.testing.assert_allclose(logits(tmp_path / form), ours, atol=1e-4)
        assert list(infer.load(tmp_path / form, "cpu").preprocessor.class_names) == ["no", "yes"]
    merged = load(tmp_path / "hf")
    base = load(tmp_path / "base", num_labels=2, ignore_mismatched_sizes=True, pad_token_id=merged.config.pad_token_id)
    for model in (merged, peft.PeftModel.from_pretrained(base, tmp_path / "peft")):
        np.testing.assert_allclose(theirs(model), ours, atol=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block, "mlp", nn.Residual(block.mlp)),
        lambda block: setattr(block.input_layernorm, "eps", 1.0),
        lambda block: setattr(block.mlp, "forward", lambda x: x),
    ],
)
def test_a_model_whose_layers_were_changed_is_not_exported(tuned, tmp_path, change):
    trained = infer.load(tuned / "run", "cpu")
    change(trained.model.layers[1])
    for export in (infer.export_hf, infer.export_peft):
        with pytest.raises(UserError, match=r"layers\.1\..* was wrapped"):
            export(trained, tmp_path / "out")


def test_adapters_fit_any_model_and_a_wrong_target_is_named():
    model = build(
        images(),
        layers=["flatten", {"linear": {"out_features": 5}}, "relu", {"linear": {"out_features": 10}}],
        lora={"rank": 2},
    )
    trained = [name for name, each in model.named_parameters() if each.requires_grad]
    assert trained == ["1.lora_A.weight", "1.lora_B.weight", "3.weight", "3.bias"]
    with pytest.raises(UserError, match="'q_proj': this model has c_attn, c_proj"):
        build(text(), name="gpt", depth=1, width=6, lora={"targets": ["q_proj"]})


@pytest.mark.gpu
def test_a_frozen_weight_is_held_once_in_16_bits_and_stored_whole(tuned, tmp_path):
    info, placement = text(8, 288), Placement(fastnn.core.backend.get_backend("cuda"), fastnn.bfloat16)
    model = build_model(ModelSettings(pretrained=str(tuned / "base"), lora={}), info, placement=placement)
    for name, each in model.named_parameters():
        assert each.dtype == (fastnn.float32 if "lora" in name or "norm" in name else fastnn.bfloat16)
        assert each.half_copy is None and each.original is None
    settings = config(tuned / "base", device="cuda", steps=1)
    fastnn.train(
        settings | {"model": {"pretrained": str(tuned / "base"), "freeze": ["embed_tokens"]}}, out=tmp_path / "run"
    )
    stored = load_file(tmp_path / "run/checkpoints/step-00000001/model.safetensors")["embed_tokens.weight"]
    np.testing.assert_array_equal(stored, load_file(tuned / "base/model.safetensors")["model.embed_tokens.weight"])


def test_answers_are_those_of_transformers_alone_in_a_batch_and_in_a_chat(tuned, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tuned / "base")
    tokenizer, greedy = (
        transformers.AutoTokenizer.from_pretrained(tuned / "base"),
        ["--temperature", 0, "--max-tokens", 6],
    )

    def answer(*texts):
        given = tokenizer.apply_chat_template(
            messages(*texts, system="S"), add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**given, do_sample=False, max_new_tokens=6, suppress_tokens=range(len(tokenizer), 288))
        return tokenizer.decode([each for each in ids[0, given["input_ids"].shape[1] :] if each not in (1, 4)])

    prompts, options = ["a", "a much longer one", "é"], [tuned / "base", "--system", "S", *greedy]
    expected = [{"prompt": each, "text": answer(each)} for each in prompts]
    (tmp_path / "a.txt").write_text("\r\n\r\n".join(prompts), "utf-8-sig")
    write_lines(tmp_path / "a.jsonl", [{"prompt": each} for each in prompts])
    assert rows("generate", *options, "--chat", "--prompts", tmp_path / "a.txt") == expected
    assert rows("generate", *options, "--chat", "--prompts", tmp_path / "a.jsonl") == expected
    assert rows("generate", *options, "--chat", "--prompt", "a", "--prompt", "é") == expected[::2]
    assert run("generate", *options, "--chat", "--prompt", "a") == answer("a") + "\n"
    talk = CliRunner().invoke(cli, ["chat", *map(str, options)], input="a\nb\n/reset\nb\n/exit\nc\n")
    assert talk.stdout == f"{answer('a')}\n{answer('a', answer('a'), 'b')}\n{answer('b')}\n"
    assert "add --chat" in run("generate", *options, "--prompt", "a", status=2)


def test_a_long_chat_loses_its_oldest_turns_and_keeps_its_system_message(tuned, caplog):
    trained, turns = infer.load(tuned / "run", "cpu"), messages("x" * 90, "y", "z", system="S")
    whole, last = ("".join(infer.generate(trained, each, 5)) for each in (turns, [turns[0], turns[3]]))
    assert whole == last and "2 oldest messages" in caplog.text


def test_check_shows_the_trained_tokens(tuned):
    (tuned / "run.yaml").write_text(json.dumps(config(tuned / "base")))
    shown = run("check", "--config", tuned / "run.yaml", "--show", 1)
    assert "sums.jsonl, line 1" in shown and "0 + 0?<|end|>\n<|start|>assistant\n⟦It is 0.<|end|>⟧" in shown
