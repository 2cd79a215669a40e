"""inspect-ai's own tasks, solvers and scorers, on the provider that its entry point finds."""

import asyncio
import json

import pytest

from modeling import ModelingError
from tests.support.chat import save_chat_model, script
from tests.support.setups import assert_idle, load

inspect_ai = pytest.importorskip("inspect_ai")

from inspect_ai.dataset import Sample  # noqa: E402
from inspect_ai.model import GenerateConfig, get_model  # noqa: E402
from inspect_ai.scorer import includes, model_graded_qa  # noqa: E402
from inspect_ai.solver import generate, solver, use_tools  # noqa: E402
from inspect_ai.tool import ToolFunction, tool  # noqa: E402


@tool
def add():
    async def execute(a: int, b: int):
        """Add two numbers.

        Args:
            a: The first.
            b: The second.
        """
        return a + b

    return execute


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))

    def evaluate(task, model, **options):
        (log,) = inspect_ai.eval(task, model, log_dir=str(tmp_path), display="none", ctl_server=False, **options)
        assert log.status == "success", log.error
        return log

    return evaluate


def test_samples_share_steps_and_get_what_chat_gives(llama, run):
    lm, questions = load(llama.folder), [f"Question {i}?" for i in range(12)]
    task = inspect_ai.Task([Sample(question, target="a") for question in questions], scorer=includes())
    log = run(task, get_model("modeling/tiny", lm=lm, memoize=False), temperature=0, max_tokens=40, top_logprobs=2)
    assert lm.stats.steps < lm.stats.generated_tokens / 2
    assert_idle(lm)
    expected = lm.chat([[{"role": "user", "content": text}] for text in questions], max_new_tokens=40, logprobs=True)
    for sample, out in zip(log.samples, expected, strict=True):
        assert sample.output.completion == out.text
        assert (sample.output.usage.input_tokens, sample.output.usage.output_tokens) == (
            out.prompt_tokens,
            out.output_tokens,
        )
        assert [token.logprob for token in sample.output.choices[0].logprobs.content] == pytest.approx(
            out.logprobs, abs=1e-4
        )


@pytest.mark.parametrize("template", ["qwen3", "llama3"], ids=["a template with tools", "one without"])
def test_a_tool_loop(tmp_path, run, template):
    save_chat_model(tmp_path / "model", template)
    lm, prompts = load(tmp_path / "model", max_cache_tokens=4096), []
    call = '<think>Sum.</think><tool_call>\n{"name": "add", "arguments": {"a": 20, "b": 22}}\n</tool_call>'
    script(lm, lm.tokenizer(f"{call}</s>Done</s>", add_special_tokens=False).input_ids)
    submit = lm._engine.submit
    lm._engine.submit = lambda job: prompts.append(lm.tokenizer.decode(job.requests[0].tokens)) or submit(job)
    task = inspect_ai.Task([Sample("20 and 22?")], solver=[use_tools(add()), generate()])
    (sample,) = run(task, get_model("modeling/tiny", lm=lm, memoize=False), temperature=0).samples
    _, asked, result, answer = sample.messages
    assert (asked.content[0].reasoning, asked.tool_calls[0].arguments) == ("Sum.", {"a": 20, "b": 22})
    assert (result.text, answer.text) == ("42", "Done")
    assert "Add two numbers." in prompts[0] and '"a": 20' in prompts[1] and "<tool_response>\n42\n" in prompts[1]


def test_seeded_epochs_differ_and_repeat(llama, run):
    model, task = get_model("modeling/tiny", lm=load(llama.folder), memoize=False), inspect_ai.Task([Sample("Hi")])
    first, again = (
        [s.output.completion for s in run(task, model, seed=1, epochs=3, max_tokens=9).samples] for _ in "ab"
    )
    assert first == again and len(set(first)) == 3


def test_configs_are_honoured_or_refused_and_one_model_is_loaded(llama):
    name, options = f"modeling/{llama.folder}", {"max_cache_tokens": 1024, "memoize": False}
    model, grader = get_model(name, **options), get_model(name, config=GenerateConfig(seed=1), **options)
    assert model.api.lm is grader.api.lm

    def answer(text="Hi", **config):
        return asyncio.run(model.generate(text, config=GenerateConfig(max_tokens=20, **config)))

    schema = {"name": "flag", "json_schema": {"type": "boolean"}}
    assert json.loads(answer(response_schema=schema).completion) in (True, False)
    assert len({choice.message.text for choice in answer(num_choices=3).choices}) == 3
    assert answer(extra_body={"ignore_eos": True}).stop_reason == "max_tokens"
    assert answer("a" * 2000).stop_reason == "model_length"
    with pytest.raises(Exception, match="logit_bias is not implemented") as caught:
        answer(logit_bias={5: 1.0})
    assert isinstance(caught.value.__cause__ or caught.value, ModelingError)


@solver
def call_and_answer():
    async def solve(state, generate):
        state.tool_choice = ToolFunction("add")
        return await generate(await generate(state, tool_calls="single"), tool_calls="none")

    return solve


@pytest.mark.slow
def test_a_task_with_a_tool_and_a_model_grader_on_smollm2(run):
    samples = [Sample(f"What is {a} plus {b}?", target=str(a + b)) for a, b in ((20, 22), (113, 5))]
    grade = GenerateConfig(extra_body={"regex": "GRADE: [CI]"})
    name, options = "modeling/HuggingFaceTB/SmolLM2-135M-Instruct", {"max_cache_tokens": 4096}
    scorer = model_graded_qa(model=get_model(name, config=grade, **options))
    task = inspect_ai.Task(samples, solver=[use_tools(add()), call_and_answer()], scorer=scorer)
    log = run(task, name, model_args=options, temperature=0, max_tokens=40)
    for sample in log.samples:
        (result,) = (message for message in sample.messages if message.role == "tool")
        assert result.text == sample.target
        assert sample.scores["model_graded_qa"].value in ("C", "I")
    assert log.results.completed_samples == 2
