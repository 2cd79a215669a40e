"""Every option of generation that is defined reaches each way of evaluating, and the trainers' hooks."""

import json
from types import SimpleNamespace

import pytest

import modeling
from modeling.api import completion
from modeling.cli import main
from modeling.cli.flags import flag_of
from modeling.integrations import Rollout
from modeling.integrations.trainer import EvaluationCallback
from modeling.options.definition import model_of
from modeling.options.sampling import SamplingKeywords, StopKeywords
from tests.support.adapters import save_adapter
from tests.support.setups import load

ROWS = [{"question": "Q", "answer": "A"}]


def unusual_value(field):
    """One that is not the default, by the option's type."""
    by_type = {"float": 0.625, "bool": True, "Sequence[typing.Annotated[int": [7], "int": 3, "str": ["zz"]}
    return next(value for name, value in by_type.items() if name in str(field.annotation).replace("Constraint", ""))


FIELDS = model_of(SamplingKeywords).model_fields | model_of(StopKeywords).model_fields
VALUES = {name: unusual_value(field) for name, field in FIELDS.items()}


def flags():
    listed = {
        name: [] if value is True else value if isinstance(value, list) else [value] for name, value in VALUES.items()
    }
    return [str(word) for name, words in listed.items() for word in (flag_of(name), *words)]


def through_evaluate(llama, folder):
    modeling.evaluate(load(llama.folder), ROWS, chat=False, max_new_tokens=2, **VALUES)


def through_commands(llama, folder):
    (data := folder / "data.json").write_text(json.dumps(ROWS))
    save_adapter(llama.folder, folder / "checkpoint-1")
    for command, model in (("eval", llama.folder), ("sweep", folder)):
        assert main([command, str(model), str(data), "--no-chat", "--max-new-tokens=2", "--device=cpu", *flags()]) == 0


def through_the_callback(llama, folder):
    state = SimpleNamespace(global_step=0, is_world_process_zero=True, log_history=[])
    callback = EvaluationCallback(ROWS, base=llama.folder, chat=False, max_new_tokens=2, **VALUES)
    callback.on_evaluate(None, state, None, model=llama.oracle, metrics={})


def through_the_rollout(llama, folder):
    settings = {"do_sample": True, "max_new_tokens": 2, **VALUES}
    trainer = SimpleNamespace(args=SimpleNamespace(use_vllm=False), tools=None, generation_kwargs=settings)
    trainer.model, trainer.processing_class = llama.oracle, load(llama.folder).tokenizer
    trainer._tokenize_prompts = lambda prompts: ([[1, 5]], None, {})
    Rollout(llama.folder)(["Q"], trainer)


def through_lm_eval(llama, folder):
    pytest.importorskip("lm_eval")
    from modeling.integrations.lm_eval import ModelingLM

    request = SimpleNamespace(args=("Q", {"do_sample": True, "max_gen_toks": 2, **VALUES}), doc_id=0, task_name="t")
    ModelingLM(load(llama.folder)).generate_until([request], disable_tqdm=True)


@pytest.mark.parametrize(
    "way", [through_evaluate, through_commands, through_the_callback, through_the_rollout, through_lm_eval]
)
def test_every_sampling_option_arrives(way, llama, tmp_path, monkeypatch):
    arrived, real = [], completion.CompletionOptions
    monkeypatch.setattr(completion, "CompletionOptions", lambda **given: arrived.append(given) or real(**given))
    way(llama, tmp_path)
    assert arrived and all({name: given.get(name) for name in VALUES} == VALUES for given in arrived)
