"""Records of every layout become the same conversations, and every field is used or named."""

import json
import random
import shlex
from pathlib import Path

import pytest
from helpers import EOT, train, write, write_records
from toolbox_helpers import corpus_of, documents, marked, notes

import gptlet

PLUMS = {"question": "How many has Ida?", "answer": 4}


def message(role, content, **more):
    return {"role": role, "content": content, **more}


def in_every_layout(system, pairs):
    """The records that can hold this conversation."""
    *earlier, (question, answer) = pairs
    turns = [turn for q, a in pairs for turn in (message("user", q), message("assistant", a))]
    opening, apart = ([message("system", system)], {"system": system}) if system else ([], {})
    speakers = {"system": "system", "user": "human", "assistant": "gpt"}
    shared = [{"from": speakers[turn["role"]], "value": turn["content"]} for turn in turns]
    in_parts = [message(turn["role"], [{"type": "text", "text": turn["content"]}]) for turn in turns]
    yield {"messages": opening + turns}
    yield opening + turns
    yield {"messages": in_parts, **apart}
    yield {"conversations": shared, "id": "a1", **apart}
    yield {"prompt": pairs[0][0], "chosen": opening + turns, "rejected": turns[:1]}
    yield {"instruction": question, "input": "", "output": answer, "history": earlier, **apart}
    if not earlier:
        yield {"conversations": shared[:1], "chosen": shared[1], "rejected": {"from": "gpt", "value": "No."}, **apart}
        yield {"prompt": opening + turns[:1], "completion": turns[1:]}
        yield {"prompt": question, "completion": " " + answer, **apart}
        yield {"Question": question, "Answers": {"text": [answer, "other"], "answer_start": [0, 1]}, **apart}
        yield {"query": question, "response": [answer], "label": True, **apart}


@pytest.mark.parametrize("seed", range(5))
def test_every_layout_gives_the_same_turns_and_scored_tokens(seed):
    rng, records, expected = random.Random(seed), [], []

    def words():
        return "x" + "".join(rng.choices(["a", "b ", "\n", "Q: ", "A:", '"', "{{", "7"], k=rng.randint(0, 6)))

    for _ in range(10):
        system, pairs = rng.choice(["", words()]), [(words(), words()) for _ in range(rng.randint(1, 3))]
        for record in in_every_layout(system, pairs):
            records.append(record)
            expected.append((system and system + "\n") + "".join(f"Q: {q}\nA:[ {a}$]" for q, a in pairs))
    assert marked(write_records("a.jsonl", records)) == expected


@pytest.mark.parametrize(
    ("record", "example"),
    [
        ({"context": "Ida has 4 plums."} | PLUMS, "Q: Ida has 4 plums.\nHow many has Ida?\nA:[ 4$]"),
        ({"system": "Count."} | PLUMS, "Count.\nQ: How many has Ida?\nA:[ 4$]"),
        ({"choices": [3, 4]} | PLUMS, "Q: How many has Ida?\nA. 3\nB. 4\nA:[ 4$]"),
        ({"question": "Which?", "choices": ["x", "y"], "answer": 0}, "Q: Which?\n0. x\n1. y\nA:[ 0$]"),
        (
            {"question": "Which?", "choices": {"text": ["x"], "label": ["F"]}, "answerKey": "F"},
            "Q: Which?\nF. x\nA:[ F$]",
        ),
        ({"question": "Which?", "options": ["x", "y"], "answer": 2}, "Q: Which?\n1. x\n2. y\nA:[ 2$]"),
        ({"question": "Which?", "A": "x", "B": "y", "C": None, "answer": "B"}, "Q: Which?\nA. x\nB. y\nA:[ B$]"),
        ({"instruction": "Add", "context": "1 2", "response": "3"}, "Q: Add\n1 2\nA:[ 3$]"),
        ({"question": "Long?", "answers": ["one", "one season"]}, "Q: Long?\nA:[ one$]"),
        ({"question": "Hues?", "answer": ["red", "green", "blue"]}, "Q: Hues?\nA:[ red\ngreen\nblue$]"),
        ({"prompt": "Who?", "output": {"who": "Ida", "ages": [4, 5]}}, "Q: Who?\nA:[ who: Ida\nages: 4\n5$]"),
        ({"question": "Why?", "answer": f"So.{EOT}"}, "Q: Why?\nA:[ So.$]"),
        ([message("user", "Why?"), message("assistant", f"So. {EOT}\n{EOT}\n")], "Q: Why?\nA:[ So.$]"),
        ([{"Speaker": "User", "Text": "Why?"}, {"author": "bot", "message": "So."}], "Q: Why?\nA:[ So.$]"),
        ({"question": "Which?", "A": "x", "B": "y", "answer": 2}, "Q: Which?\n1. x\n2. y\nA:[ 2$]"),
        ({"question": "Which?", "option1": "x", "option2": "y", "answer": "B"}, "Q: Which?\nA. x\nB. y\nA:[ B$]"),
        ({"prompt": "So?", "completion": " yes"}, "Q: So?\nA:[ yes$]"),
        (
            {
                "data": [
                    {
                        "title": "T",
                        "paragraphs": [{"context": "C", "qas": [{"question": "q", "answers": [{"text": "a"}]}]}],
                    }
                ]
            },
            "Q: C\nq\nA:[ a$]",
        ),
        (
            {"story": "S", "questions": ["q", "r"], "answers": {"input_text": ["a", "b"]}},
            "Q: S\nq\nA:[ a$]Q: r\nA:[ b$]",
        ),
    ],
)
def test_a_record_means_what_its_authors_meant(record, example):
    assert marked(write_records("a.jsonl", [record])) == [example]


@pytest.mark.parametrize("before", [0, 150])
def test_sentences_under_another_name_get_advice_that_works(before, cli):
    write_records("a.jsonl", [*[PLUMS] * before, {"The Body": "Ida has 4 plums."} | PLUMS])
    status, _, err = cli("prepare", "a.jsonl")
    with_it, without = (shlex.split(line.partition("add: ")[2]) for line in err.splitlines()[-2:])
    assert (
        status == 2
        and with_it[:4] == ["--form", "pairs", "--field", "The Body"]
        and without == ["--ignore-other-fields"]
    )
    assert marked("a.jsonl", form="pairs", field=with_it[3::2])[-1] == "Q: Ida has 4 plums.\nHow many has Ida?\nA:[ 4$]"
    assert marked("a.jsonl", ignore_other_fields=True)[-1] == "Q: How many has Ida?\nA:[ 4$]"


@pytest.mark.parametrize(
    ("record", "whole", "name"),
    [
        ({"question": "Mass?", "answer": {"value": "12", "unit": "kilos"}}, "Q: Mass?\nA:[ 12\nkilos$]", "answer.unit"),
        (
            {"context": [{"by": "Ida", "text": "Plums"}]} | PLUMS,
            "Q: Ida\nPlums\nHow many has Ida?\nA:[ 4$]",
            "context.by",
        ),
    ],
)
def test_an_object_with_more_than_its_text_gets_advice_that_works(record, whole, name, cli):
    status, _, err = cli("prepare", write_records("a.jsonl", [record]))
    with_it, without = (shlex.split(line.partition("add: ")[2]) for line in err.splitlines()[-2:])
    assert status == 2 and name in err and without == ["--ignore-other-fields"]
    assert marked("a.jsonl", form="pairs", field=with_it[3::2]) == [whole]
    assert f"Unused fields: {name}." in notes("a.jsonl", ignore_other_fields=True)


def test_what_is_unused_inside_a_field_is_named():
    record = {"question": "Who?", "answers": {"text": ["Ida"], "answer_start": [0]}}
    assert "Unused fields: answers.answer_start." in notes(write_records("a.jsonl", [record]))
    record = {"posts": [{"body": "Rain again", "tags": ["wet"]}]}
    assert "Unused fields: posts.tags." in notes(write_records("b.jsonl", [record]), field="posts.body")


QAS = [{"question": f"{n}?", "answers": [{"text": f"a{n}"}, {"text": "other"}]} for n in range(3)]
CHOSEN = [message("user", "Why?"), message("assistant", "So.")]


@pytest.mark.parametrize(
    ("record", "fields"),
    [
        ({"question": "Long?", "answers": {"text": ["one", "one season"]}}, "question answers.text"),
        ({"data": [{"paragraphs": [{"context": "C", "qas": QAS}]}]}, "context question answers.text"),
        ({"data": [{"qas": QAS}]}, "data.qas.question data.qas.answers.text"),
        ({"prompt": "Why?", "chosen": CHOSEN}, "prompt chosen"),
        ({"prompt": CHOSEN[:1], "chosen": CHOSEN}, "prompt chosen"),
        ({"story": "S", "questions": ["q", "r"], "answers": ["a", "b"]}, "story questions answers"),
        ({"question": "Which?", "options": ["x", "y"], "answer": 2}, "question options answer"),
    ],
)
def test_field_only_says_which_part_is_which(record, fields):
    assert marked(write_records("a.jsonl", [record]), form="pairs", field=fields.split()) == marked("a.jsonl")


def test_pairs_in_a_list_of_any_name_stay_apart():
    write_records("a.jsonl", [{"cards": [{"front": "1?", "back": "a"}, {"front": "2?", "back": "b"}]}])
    assert marked("a.jsonl", form="pairs", field=["cards.front", "cards.back"]) == ["Q: 1?\nA:[ a$]", "Q: 2?\nA:[ b$]"]


@pytest.mark.parametrize("answers", [(1, 2, 3, 4), (3, 2, 1, 0)])
def test_a_sorted_quiz_is_numbered_as_its_answers_are(answers):
    records = [{"question": "?", "choices": list("wxyz"), "answer": answer} for answer in answers for _ in range(110)]
    assert all(f"\n{min(answers)}. w\n" in example for example in marked(write_records("a.jsonl", records)))


@pytest.mark.parametrize(
    ("name", "yes", "no"), [("answer", "yes", "no"), ("completion", "It is.", "It is not."), ("answer", "Even", "Odd")]
)
def test_a_label_that_may_only_repeat_the_answer_gets_advice_that_works(name, yes, no, cli):
    records = [{"question": "So?", name: answer, "label": answer == yes} for answer in [yes] * 90 + [no] * 32]
    status, _, err = cli("prepare", write_records("a.jsonl", records))
    assert status == 2 and "kto_tag" in err and err.endswith("add: --ignore-other-fields\n")
    assert len(marked("a.jsonl", ignore_other_fields=True)) == 122
    assert len(marked(write("b.jsonl", Path("a.jsonl").read_text().replace("label", "kto_tag")))) == 90


@pytest.mark.parametrize(("name", "false"), [("Label", "FALSE"), ("KTO_TAG", " false"), ("kto_tag", "0")])
def test_a_spreadsheets_bad_completions_are_skipped(name, false):
    write("a.csv", f"Prompt,Completion,{name}\nHi,Hello,TRUE\nHi,Go away,{false}\nHi,Shoo,{false}\nHi,No,{false}\n")
    assert marked("a.csv") == marked("a.csv", ignore_other_fields=True) == ["Q: Hi\nA:[ Hello$]"]


def test_a_label_of_0_is_in_doubt_only_beside_a_completion():
    assert marked(write_records("a.jsonl", [PLUMS | {"label": 0}]))
    with pytest.raises(gptlet.Error, match="rename the field to kto_tag"):
        marked(write_records("b.jsonl", [{"prompt": "Hi", "completion": "Shoo", "label": 0}]))


def test_a_second_answer_is_offered_as_the_answer():
    with pytest.raises(gptlet.Error, match="the answer, add: --form pairs --field question --field solution\n"):
        marked(write_records("a.jsonl", [PLUMS | {"solution": "She has two and two."}]))


def test_an_item_that_its_author_closed_has_one_end_of_text():
    assert marked(write_records("a.jsonl", [{"text": f"Ida{EOT}"}]), form="lines") == ["$[Ida$]"]


@pytest.mark.parametrize("header", ["AuthorID,Author,Date,Content", "id,username,time,message"])
def test_an_exported_group_chat_keeps_its_names(header):
    said = [(("Ann", "Bob Li")[n % 2], f"Hi number {n}") for n in range(6)]
    write("a.csv", header + "".join(f"\n7,{name},2024-01-02 10:00,{words}" for name, words in said))
    assert documents("a.csv") == ["\n".join(f"{name}: {words}" for name, words in said)]


@pytest.mark.parametrize(("authors", "text"), [("abcdef", "A short saying."), ("ababab", "A long article. " * 30)])
def test_authors_who_do_not_chat_have_a_document_each(authors, text):
    assert documents(write_records("a.jsonl", [{"author": name, "text": text} for name in authors])) == [text] * 6


def test_labels_and_copies_are_named_as_unused():
    record = {"id": 7, "category": "closed qa", "formatted": "### How many has Ida?\n### 4"} | PLUMS
    assert "Unused fields: id, category, formatted." in notes(write_records("a.jsonl", [record]))
    assert "Unused fields: url." in notes(write_records("b.jsonl", [{"text": "a b", "url": "c"}]))


def test_a_field_that_first_appears_late_is_kept():
    records = [*[{"instruction": "Add", "output": "0"}] * 100, {"instruction": "Add", "input": "1 2", "output": "3"}]
    assert marked(write_records("a.jsonl", records))[-1] == "Q: Add\n1 2\nA:[ 3$]"


def test_a_record_with_no_question_is_skipped_and_counted():
    records = [
        PLUMS,
        {"question": None, "answer": "a"},
        {"answer": "b"},
        {"context": "c", "question": " ", "answer": "d"},
    ]
    assert len(marked(write_records("a.jsonl", records))) == 1
    assert "Skipped 3 records with no question. The first is record 2 of a.jsonl" in notes("a.jsonl")


def test_what_is_marked_as_not_to_be_learned_is_not_scored():
    earlier = [message("user", "a"), message("assistant", "b"), message("user", "c")]
    weighted = [earlier[0], earlier[1] | {"weight": 0}, earlier[2], message("assistant", "d", weight=1)]
    records = [{"messages": weighted}, {"prompt": earlier, "completion": [message("assistant", "d")]}]
    records += [{"prompt": "a", "completion": "b", "label": False}, {"messages": weighted[:2]}]
    assert marked(write_records("a.jsonl", records)) == ["Q: a\nA: b$Q: c\nA:[ d$]"] * 2
    assert notes("a.jsonl").count("Skipped 1 record marked as not to be learned") == 2


def test_what_is_not_text_is_skipped_and_counted():
    picture = [message("user", [{"type": "image_url", "image_url": {"url": "a.png"}}]), message("assistant", "b")]
    records = [PLUMS, {"question": "a", "answer": {"parts": [{"inline_data": "AAAA"}]}}, {"messages": picture}]
    assert "Skipped 2 records with a value that is not text" in notes(write_records("a.jsonl", records))


def test_an_answer_that_is_nested_too_deeply_is_skipped_and_counted():
    nested = '{"question": "Why?", "answer": ' + "[" * 600 + '"So."' + "]" * 600 + "}"
    assert "Skipped 1 record with a value that is not text" in notes(write("a.jsonl", json.dumps(PLUMS) + nested))


def test_a_chat_between_named_people_is_text():
    assert documents(write_records("a.jsonl", [{"messages": [message("Ann", "Rain again")]}])) == ["Ann: Rain again"]


def test_as_text_a_question_keeps_its_answer():
    assert documents(write_records("a.jsonl", [PLUMS]), form="text") == ["How many has Ida?\n4"]


def test_a_stray_file_in_a_folder_of_pairs_is_counted():
    write_records("set/a.jsonl", [PLUMS] * 3), write("set/requirements.txt", "torch\n")
    assert corpus_of("set").manifest["form"] == "pairs" and "Skipped 1 file (no pairs)" in notes("set")


@pytest.mark.parametrize("system", ["Be brief.", 'Say "{{ 7 * 7 }}" \\n {% raw %} é 🙂\n\tthen stop'])
def test_the_system_prompt_of_every_chat_is_the_default(system):
    transformers = pytest.importorskip("transformers")
    chats = [[message("system", system), message("user", f"{n}?"), message("assistant", "yes")] for n in range(9)]
    run = train(write_records("a.jsonl", chats), tokenizer="bytes", context=128, steps=2)
    lm, tokenizer = gptlet.load(run), transformers.AutoTokenizer.from_pretrained(run)
    whole = f"{system}\nQ: 3?\nA:"
    for chat in (chats[3][:2], chats[3][1:2]):
        assert tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) == whole
    asked, spelt_out = (
        lm.generate(text, raw=raw, seed=0, max_new_tokens=9, temperature=2)
        for text, raw in (("3?", False), (whole, True))
    )
    assert asked[0].token_ids == spelt_out[0].token_ids
    assert (
        json.loads((lm.save("mine") / "tokenizer_config.json").read_text())["chat_template"] == tokenizer.chat_template
    )


def test_an_answer_never_loses_sight_of_its_question(capsys):
    lm = gptlet.load(train((), documents=[PLUMS] * 9, tokenizer="bytes", context=32, steps=1))
    with pytest.raises(gptlet.Error, match="no room for an answer"):
        lm.generate("x" * 26)
    [answer] = lm.generate("x" * 23, min_new_tokens=9)
    assert (len(answer.token_ids), answer.finish) == (4, "length") and "only 4 tokens" in capsys.readouterr().err


def test_documents_that_are_not_text_are_never_spelt_as_text():
    pd = pytest.importorskip("pandas")
    for record in ({"text": b"caf\xc3\xa9"}, {"text": pd.Timestamp(0)}):
        with pytest.raises(gptlet.Error, match="has a value of type"):
            train((), documents=[record])
    run = train((), documents=[{"text": "Rain again. " * 20, "raw": b"\xff"}, {"text": pd.NaT}], steps=1)
    assert documents(run / "documents.json") == ["Rain again. " * 20]


@pytest.mark.parametrize("mark", [False, "false"])
def test_documents_that_are_marked_as_bad_are_skipped_as_in_a_file(mark):
    records = [PLUMS | {"label": True}] * 9 + [{"question": "So?", "answer": "bad", "label": mark}]
    run = train((), documents=records, tokenizer="bytes", context=32, steps=1)
    assert marked(run / "documents.json") == ["Q: How many has Ida?\nA:[ 4$]"] * 9


def test_unused_fields_of_documents_do_not_count_toward_max_tokens(capsys):
    records = ({"text": f"Number {n}. " * 9, "html": "x" * 100_000} for n in range(200))
    train((), documents=records, tokenizer="bytes", max_tokens=5000, dry_run=True)
    assert "as 5k tokens" in capsys.readouterr().out
    assert not Path("runs").exists()
