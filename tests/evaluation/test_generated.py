"""Generated answers: what counts as right, and the notes on a score that only looks like a result."""

import pytest

import modeling
from tests.support.chat import save_chat_model, script
from tests.support.setups import load


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    return load(save_chat_model(tmp_path_factory.mktemp("qwen"), "qwen3", max_position_embeddings=128).folder)


def run(lm, output, answer, question="Q", **options):
    script(lm, lm.tokenizer.encode(output))
    return modeling.evaluate(lm, [{"question": question, "answer": answer}], **{"chat": False} | options)


@pytest.mark.parametrize(
    ("output", "answer", "options"),
    [
        ("<think>\n5?\n</think>\n\n4<|im_end|> and on", "4", {"chat": True}),
        ("<think>\n5?\n</think>\n\n4</s>", "<think>Add.</think> 4", {"chat": True}),
        ("<think>So 5</think>So 4</s>", "4", {"chat": True, "extract": r"\d"}),
        ("<think>\n5?\n</think>\n\n4\nMore</s>", "4", {}),  # The stop at a line break waits for the answer.
    ],
)
def test_an_answer_is_compared_without_its_reasoning(lm, output, answer, options):
    result = run(lm, output, answer, **options)
    assert (result.metrics["exact_match"], result.notes) == (1, []) and "5" in result.examples[0]["reasoning"]


WORKED = "She had 2 and got 2.\nSo she has 4 now."


@pytest.mark.parametrize(
    ("output", "options", "right"),
    [
        (f"{WORKED} I hope this helps!</s>", {}, True),
        (f"{WORKED} But wait", {"max_new_tokens": len(WORKED) + 4}, False),
        ("a\n4 " + "and so on " * 9 + "</s>", {}, False),
    ],
)
def test_a_last_number_counts_only_where_the_output_concludes_with_it(lm, output, options, right):
    assert run(lm, output, "4", stop="never", **options).metrics == {"exact_match": right, "loose_match": right}


@pytest.mark.parametrize(
    ("output", "answer", "same"),
    [
        *[("1000", "1,000", True), ("1,234,567.50", "1234567.5", True), ("12.0", "12", True)],
        *[("1\u202f000", "1000", True), ("\u22123", "-3", True), ("100", "1", False), ("1,5", "15", False)],
        *[("1.000", "1000", False), ("-3", "3", False), ("0,125", "125", False), ("1,234,5", "1234,5", False)],
    ],
)
def test_numbers_match_loosely_by_their_value(lm, output, answer, same):
    result = run(lm, f"{output}</s>", answer)
    assert result.metrics == {"exact_match": 0, "loose_match": same}
    assert any("form of a number" in note for note in result.notes) == same


@pytest.mark.parametrize(
    ("output", "answer", "options", "note"),
    [
        ("</s>", "4", {}, "1 of 1 outputs are empty. An instruct model needs --chat"),
        ("\n4", "4", {}, "are empty"),
        ("Well, well", "4", {"max_new_tokens": 3}, "cut off at 3 tokens"),
        ("Well, well", "4", {"question": "x" * 127}, "the prompt fills the model's context"),
        ("<think>Hm, 4", "4", {"chat": True, "max_new_tokens": 6}, "ended inside their reasoning"),
        ("It is 4.</s>", "4", {}, "hold the answer among other text"),
        ("4</s>", "2 and 2 make 4.\nThat is all.", {}, "a long answer that marks no final result"),
        ("Four</s>", "4", {"extract": r"\d"}, "no match for --extract"),
        ("5</s>", "4", {}, None),
    ],
)
def test_a_score_that_the_settings_caused_gets_a_note(lm, output, answer, options, note):
    result = run(lm, output, answer, **options)
    assert result.metrics["loose_match"] == 0
    assert any(note in text for text in result.notes) if note else result.notes == []
