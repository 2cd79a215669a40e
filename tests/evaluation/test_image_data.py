"""Data with images, against the losses of TRL's own collator."""

import json

import pytest
import torch
import torch.nn.functional as F

import modeling
from modeling import ModelingError
from modeling.api.images.files import open_image
from modeling.evaluation.data.images import images_of
from modeling.evaluation.tasks import read_task
from modeling.integrations.trainer import EvaluationCallback
from tests.support.chat import published_template
from tests.support.report import block
from tests.support.setups import load
from tests.support.vision import SMALL, TALL, WIDE, load_oracle, user

datasets, peft, trl = (pytest.importorskip(name) for name in ("datasets", "peft", "trl"))
MARKED = "{% if m.role == 'user' %}{{ p.text }}{% else %}{% generation %}{{ p.text }}{% endgeneration %}{% endif %}"
PICTURES = {"pictures/wide.png": WIDE, "pictures/tall.png": TALL, "pictures/small.png": SMALL}
ROWS = [(["pictures/wide.png", "pictures/tall.png"], "Which?", "Left"), (["pictures/small.png"], "What?", "A dot")]


def say(role, *parts):
    return {"role": role, "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


def trl_row(names, question, answer):
    prompt = say("user", *[{"type": "image"}] * len(names), question)
    return {"prompt": [prompt], "completion": [say("assistant", answer)], "images": [PICTURES[name] for name in names]}


def collated_logprob(tiny, row, **options):
    batch = trl.trainer.sft_trainer.DataCollatorForVisionLanguageModeling(tiny.processor, **options)([dict(row)])
    labels = batch.pop("labels")[0, 1:]
    with torch.no_grad():
        return -F.cross_entropy(tiny.oracle(**batch).logits[0, :-1], labels, reduction="sum").item()


LAYOUTS = {
    "TRL's parts": lambda names, q, a: trl_row(names, q, a) | {"images": names},
    "TRL's texts": lambda names, q, a: {
        "messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}],
        "images": names,
    },
    "paths in parts": lambda names, q, a: {
        "messages": [say("user", *({"type": "image", "image": name} for name in names), q), say("assistant", a)]
    },
    "ShareGPT": lambda names, q, a: {
        "conversations": [{"from": "human", "value": "<image>" * len(names) + q}, {"from": "gpt", "value": a}],
        "images": names,
    },
    "Alpaca": lambda names, q, a: {
        "instruction": "<image>" * len(names) + q,
        "input": "",
        "output": a,
        "images": names,
    },
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pictures").mkdir()
    for name, image in PICTURES.items():
        image.save(tmp_path / name)
    return tmp_path


def write(folder, rows):
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "data.jsonl"


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
def test_every_layout_gives_trls_loss(vision, family, folder):
    tiny = vision(family)
    lm, rows = load(tiny.folder), [trl_row(*row) for row in ROWS]
    expected = [collated_logprob(tiny, row, completion_only_loss=True) for row in rows]

    def assert_scores(data):
        found = modeling.evaluate(lm, data).examples
        assert [record["logprob"] for record in found] == pytest.approx(expected, abs=1e-3)
        return found

    for layout in LAYOUTS.values():
        assert assert_scores(write(folder, [layout(*row) for row in ROWS]))[0]["images"] == ROWS[0][0]
    stored = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    stored.to_parquet(folder / "data.parquet")
    stored.save_to_disk(folder / "saved")
    for data in (rows, stored, folder / "data.parquet", folder / "saved"):
        assert_scores(data)


def test_every_assistant_turn_is_scored_as_trl_trains_it(vision):
    tiny, image = vision("qwen2_5_vl"), {"type": "image"}
    turns = [say("user", image, "A?"), say("assistant", "One"), say("user", "B?", image), say("assistant", "Two")]
    lm, row = load(tiny.folder), {"messages": turns, "images": [WIDE, TALL]}
    lm.tokenizer.chat_template = published_template("qwen2_5_vl")
    (found,) = modeling.evaluate(lm, [row], turns="all").examples

    turns[0]["content"][0], turns[2]["content"][1] = image | {"image": WIDE}, image | {"image": TALL}
    options = {"chat_template": published_template("qwen2_5_vl_training"), "add_generation_prompt": False}
    bare = lm.tokenizer.apply_chat_template(turns, return_dict=True, return_assistant_tokens_mask=True, **options)
    inputs, placeholder = tiny.inputs(turns, **options), tiny.oracle.config.image_token_id
    ids, marked = inputs.input_ids[0], torch.zeros_like(inputs.input_ids[0], dtype=torch.bool)
    marked[ids != placeholder] = torch.tensor(bare["assistant_masks"]).bool()[
        torch.tensor(bare["input_ids"]) != placeholder
    ]
    loss = F.cross_entropy(tiny.oracle(**inputs).logits[0, :-1][marked[1:]], ids[marked], reduction="sum")
    assert (found["tokens"], found["logprob"]) == (marked.sum(), pytest.approx(-loss.item(), abs=1e-3))


def test_with_cross_attention_a_later_image_changes_the_earlier_turns(vision):
    """So two rows that start alike share no scores."""
    lm, opening = load(vision("mllama").folder), [say("user", "A?"), say("assistant", "One")]
    lm.tokenizer.chat_template = lm.tokenizer.chat_template.replace("{{ p.text }}", MARKED)
    rows = [{"messages": [*opening, *user(image, "B?"), say("assistant", "Two")]} for image in (WIDE, TALL)]
    together = [record["logprob"] for record in modeling.evaluate(lm, rows, turns="all").examples]
    lm.flush_cache()
    alone = [modeling.evaluate(lm, [row], turns="all").examples[0]["logprob"] for row in rows]
    assert together == pytest.approx(alone, abs=1e-4)


def test_choices_and_generated_answers_see_their_image(vision, folder):
    lm = load(vision("qwen3_vl").folder)
    (folder / "data.csv").write_text(
        "image,question,choices,answer\n" + "".join(f"{name},Which?,a|b,a\n" for name in PICTURES)
    )
    records = modeling.evaluate(lm, folder / "data.csv", template="{prompt}\n{choices}").examples
    assert len({tuple(record["logprobs"]) for record in records}) == lm.stats.computed_images == 3
    rows = [{"image": image, "question": "Which?", "answer": "a"} for image in PICTURES.values()]
    outputs = [record["output"] for record in modeling.evaluate(lm, rows, max_new_tokens=6).examples]
    assert outputs == [lm.chat(user(image, "Which?"), max_new_tokens=6).text for image in PICTURES.values()]
    judged = {"judge": modeling.Judge(lambda messages: "Grade: 4", "Is it right?"), "max_new_tokens": 2}
    assert modeling.evaluate(lm, rows, **judged).metrics["judge"] == 4
    with pytest.raises(ModelingError, match="cannot grade an answer about an image without a reference"):
        modeling.evaluate(lm, [{"image": SMALL, "question": "Which?"}], **judged)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": ["pictures/none.png"]}, r"there is no file .*none\.png"),
        ({"images": ["data.jsonl"]}, "is not an image file"),
        ({"images": ["https://example.invalid/a.png"]}, "never fetched"),
        ({"images": []}, r"0 image\(s\) for 1 image placeholder"),
        ({"images": [*PICTURES]}, r"3 image\(s\) for 1 image placeholder"),
        ({"conversations": [say("user", "Q"), say("assistant", "<image>A")]}, "must come before the answer"),
        ({"conversations": [say("user", {"type": "image"}, {"txt": "Q"})]}, "a text or an image, not {'txt': 'Q'}"),
        ({"videos": ["a.mp4"]}, "holds video"),
        ({"audios": ["a.wav"]}, "holds audio"),
        ({"conversations": [say("user", {"type": "video"}), say("assistant", "A")]}, "holds video"),
    ],
)
def test_a_bad_row_is_named_before_a_model_is_loaded(folder, change, message):
    good = LAYOUTS["ShareGPT"](*ROWS[1])
    with pytest.raises(ModelingError, match=f"line 2: .*{message}"):
        read_task(write(folder, [good, good | change]), {})


def read_images(data):
    return [
        (example.prompt, *(open_image(p["image"]).size for p in images_of(example)))
        for example in read_task(data, {}).examples
    ]


def test_an_image_folder_is_read_as_datasets_reads_it(folder):
    rows = [{"file_name": name, "question": name, "answer": "A"} for name in ("wide.png", "tall.png")]
    metadata = write(folder, rows).rename(folder / "pictures/metadata.jsonl")
    loaded = datasets.load_dataset(str(folder), split="train")
    for data in (folder, metadata.parent, metadata, loaded):
        assert read_images(data) == [(row["question"], row["image"].size) for row in loaded]
    assert read_images(write(folder, rows)) == [("wide.png",), ("tall.png",)]  # No such files lie beside it.


def test_paths_from_windows_are_found(folder):
    data = write(folder, [{"img": "pictures\\wide.png", "question": "Q", "answer": "A"}])
    assert read_images(data) == [("Q", WIDE.size)]


def test_the_transform_and_the_columns_of_a_data_set_hold():
    stored = datasets.Dataset.from_list([{"image": WIDE, "question": "Q", "answer": "A"}])
    assert read_images(stored.with_transform(lambda rows: rows | {"image": [TALL]})) == [("Q", TALL.size)]
    assert read_images(stored.with_format(columns=["question", "answer"])) == [("Q",)]


def test_a_text_model_refuses_the_row(llama):
    with pytest.raises(ModelingError, match=r"item 2: .* takes only text"):
        modeling.evaluate(load(llama.folder), [trl_row([], "Q", "A"), trl_row(*ROWS[0])])


def test_a_run_of_trl_is_followed_and_swept(vision, folder):
    tiny, data = vision("idefics3"), write(folder, [LAYOUTS["ShareGPT"](*row) for row in ROWS])
    settings = {
        "max_steps": 4,
        "save_steps": 2,
        "learning_rate": 1e-2,
        "use_cpu": True,
        "bf16": False,
        "max_length": None,
    }
    trainer = trl.SFTTrainer(
        load_oracle(tiny.folder),
        trl.SFTConfig(folder / "run", report_to=[], disable_tqdm=True, **settings),
        train_dataset=datasets.Dataset.from_list([trl_row(*row) for row in ROWS]),
        processing_class=tiny.processor,
        peft_config=peft.LoraConfig(r=4, target_modules="all-linear"),
        callbacks=[callback := EvaluationCallback(data)],
    )
    trainer.train()
    result = modeling.sweep(folder / "run", data, drift=True, progress=False, device="cpu")
    trained = type(tiny)(folder, trainer.model.eval(), tiny.processor)
    expected = [collated_logprob(trained, trl_row(*row), completion_only_loss=True) for row in ROWS]
    assert [record["logprob"] for record in result.rows[-1].examples] == pytest.approx(expected, abs=1e-3)
    swept = [row.metrics["perplexity"] for row in result.rows]
    assert swept == pytest.approx([entry["eval_perplexity"] for entry in callback.history], rel=1e-4)
    assert swept[-1] < swept[0] and result.rows[-1].metrics["drift"] > 0
    shown = [image for example in block(result.report, "examples") for image in example.get("images", ())]
    assert sorted(name for name, url in shown if url.startswith("data:image/jpeg;base64,")) == sorted(PICTURES)

    TALL.save(folder / "pictures/small.png")
    again = modeling.sweep(folder / "run", data, drift=True, progress=False, device="cpu").rows[0].examples
    assert again[1]["logprob"] != pytest.approx(result.rows[0].examples[1]["logprob"], abs=1e-2)
