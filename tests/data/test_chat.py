import datetime
import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastnn.data.base import IGNORED, ModelNeeds
from fastnn.data.chat import packing
from fastnn.errors import UserError
from tests.data.chats import TEMPLATES, messages, save_tokenizer, sums, write_lines
from tests.data.helpers import opened, stored_and_loaded, training, validation


@pytest.fixture
def chat(tmp_path):
    def make(records, own="turns", **options):
        needs = ModelNeeds(512, str(save_tokenizer(tmp_path / "model", own)), packs=True)
        path = write_lines(tmp_path / "chats.jsonl", records) if isinstance(records, list) else records
        return opened(needs, type="chat", path=path, val_path=path, **options)

    return make


def trained_texts(dataset):
    return [re.findall("⟦(.*?)⟧", shown.partition("\n")[2], re.S) for shown in dataset.show(9)]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("turns", ["<think>a</think>It is<|end|>", " user é😀 <|end|>"]),
        ("brackets", ["<think>a</think>It is </s>", "user é😀 </s>"]),
        ("reasoning", ["It is<|end|>", "<think></think> user é😀 <|end|>"]),
    ],
)
def test_ids_are_those_of_transformers_and_the_loss_covers_the_answers(chat, tmp_path, template, expected):
    turns = messages("It is", "<think>a</think>It is", "user", " user é😀 ", system="It is")
    dataset = chat([{"messages": turns}], template)
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path / "model")
    assert dataset.parts["train"][0].ids.tolist() == theirs.apply_chat_template(turns)["input_ids"]
    assert (
        dataset.question("Why?").ids
        == theirs.apply_chat_template(messages("Why?"), add_generation_prompt=True)["input_ids"]
    )
    assert [each.lstrip() for each in trained_texts(dataset)[0]] == [each.lstrip() for each in expected]
    assert chat([{"messages": turns}], template, train_on="all").parts["train"][0].trained[1:].all()


def test_tool_calls_are_answers_and_weight_0_is_not(chat):
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "é<"}]}
    turns = [*messages("a"), call, {"role": "tool", "content": "b"}, {"role": "assistant", "content": "c", "weight": 0}]
    assert trained_texts(chat([{"messages": turns}])) == [['<call>{"name": "é<"}</call><|end|>']]


LAYOUTS = [
    {"messages": messages("Add\n\n1 1", "2", system="Be kind")},
    {"messages": json.dumps(messages([{"type": "text", "text": "Add\n\n1 1"}], 2)), "system": "Be kind"},
    {
        "conversations": [
            {"from": a, "value": b} for a, b in [("system", "Be kind"), ("human", "Add\n\n1 1"), ("gpt", "2")]
        ]
    },
    {"instruction": "Add", "input": "1 1", "output": "2", "system": "Be kind"},
    {"prompt": "Add\n\n1 1", "completion": "2", "system": "Be kind"},
    {"prompt": messages("Add\n\n1 1", system="Be kind"), "completion": [{"role": "assistant", "content": "2"}]},
]


@pytest.mark.parametrize("record", LAYOUTS)
def test_every_layout_in_every_file_gives_the_same_tokens(chat, tmp_path, record):
    import pyarrow.parquet

    expected = chat(LAYOUTS[:1]).fingerprint
    (tmp_path / "a.json").write_text(json.dumps([record], indent=2), "utf-16")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record | {"tools": None}]), tmp_path / "a.parquet")
    assert {chat(each).fingerprint for each in ([record], tmp_path / "a.json", tmp_path / "a.parquet")} == {expected}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "hello"}, "needs `messages`.*has `text`"),
        ({"messages": "hello"}, "must be a list"),
        ({"messages": []}, "empty"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "message 1 .* 'narrator'"),
        ({"messages": messages("a", None)}, "message 2 .* no `content`"),
        ({"messages": messages([{"type": "image"}], "a")}, "not text"),
        ({"messages": messages("a", "\ud83d")}, "surrogate"),
        ({"instruction": "a"}, "no answer"),
        ({"prompt": "a", "completion": {}}, "`completion` must be text"),
        ({"messages": messages("a", "b")[::-1]}, "roles must alternate"),
    ],
)
def test_a_bad_record_is_named_by_its_line(chat, record, message):
    with pytest.raises(UserError, match=rf"chats\.jsonl, line 3: .*{message}"):
        chat([*sums(2), record], "brackets")


def test_cut_and_lost_answers_are_counted(chat, caplog):
    records = [
        {"prompt": prompt, "completion": answer} for prompt, answer in [("a", "b"), ("a", "b" * 40), ("a" * 40, "b")]
    ]
    assert [len(each.ids) for each in chat(records, context=20).parts["train"]] == [13, 20]
    assert re.search(r"2 of 3 training .* cut .*line 2; .*line 3", caplog.text)
    assert re.search(r"1 of 3 training .* lost their whole answer.*line 3", caplog.text)
    with pytest.raises(UserError, match="no training conversation has an answer within its first 4"):
        chat(records, context=4)


def test_packed_rows_hold_each_conversation_once_and_apart(chat):
    dataset, plain = chat(sums(21), context=96), chat(sums(21), context=96, pack=False)
    assert dataset.sizes["train"] < 11 and plain.sizes["train"] == 21
    expected = sorted(
        (ids[kept].tolist(), targets[kept].tolist())
        for ids, targets in zip(*validation(plain), strict=True)
        for kept in [targets != IGNORED]
    )
    epoch = [np.concatenate(part) for part in training(dataset, 4, range(dataset.steps_per_epoch(4)))]
    for rows in (epoch, validation(dataset)):
        found = []
        for ids, positions, documents, targets in zip(*rows, strict=True):
            for own in (documents == number for number in set(documents)):
                assert positions[own].tolist() == list(range(own.sum())) and targets[own][-1] == IGNORED
                found += [
                    (ids[kept].tolist(), targets[kept].tolist()) for kept in [own & (targets != IGNORED)] if kept.any()
                ]
        assert sorted(found) == expected


@settings(derandomize=True, max_examples=40)
@given(st.lists(st.integers(1, 20), min_size=1), st.integers(1, 5))
def test_packing_loses_nothing_and_overfills_no_row(lengths, batch_size):
    rows = packing.spread(packing.packed(lengths, 20), batch_size)
    assert sorted(number for row in rows for number in row) == list(range(len(lengths)))
    assert all(0 < sum(lengths[number] for number in row) <= 20 for row in rows)
    assert len(rows) % batch_size == 0 or len(rows) == len(lengths)


@pytest.mark.parametrize(
    "template", ["{{ ''.__class__.__mro__ }}", "{{ messages.clear() }}", "{% include 'x' %}", "{% if"]
)
def test_a_template_stays_in_the_sandbox(chat, template):
    with pytest.raises(UserError, match="chat template"):
        chat(sums(2), template)


def test_a_model_with_no_template_is_given_one_which_is_stored(chat, tmp_path):
    with pytest.raises(UserError, match=r"no chat template.*data\.template"):
        chat(sums(2), None)
    assert trained_texts(chat(sums(1), None, template="plain")) == [["It is 0.</s>"]]
    (file := tmp_path / "own.jinja").write_text("{{ strftime_now('%Y') }}" + TEMPLATES["turns"])
    fitted = stored_and_loaded(chat(sums(2), None, template=str(file)), tmp_path / "checkpoint")
    assert fitted.chat_date == datetime.date.today().isoformat()
    file.unlink()
    fitted.chat_date = "1999-01-01"
    assert "\n1999<s>" in next(chat(sums(2), None, template=str(file), fitted=fitted).show(1))


def test_a_model_from_scratch_learns_its_tokenizer_and_is_not_packed_unless_it_can(tmp_path):
    options = {"type": "chat", "path": write_lines(tmp_path / "a.jsonl", sums(10))}
    dataset = opened(**options)
    assert dataset.sizes == {"train": 9, "val": 1} and trained_texts(dataset)[0][0].endswith(".<|endoftext|>")
    with pytest.raises(UserError, match="cannot keep"):
        opened(**options, pack=True)
