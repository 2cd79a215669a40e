import json
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from modeling import ModelingError
from modeling.attention.backends.reference.block import BlockBackend
from modeling.attention.kinds import layer_kinds
from modeling.cli import main
from modeling.testing import blocks, check_backend, images
from tests.support.setups import needs_interpreter
from tests.testing.faults import FAULTS, Graphed, Planted

EXAMPLE = Path(__file__).parents[2] / "examples" / "backend_plugin" / "modeling_one_by_one.py"
SHORT = ["rotary", "all of them", "*drafts*", "plan refresh*", "model: Gemma 3"]


def outcomes(report, outcome):
    return {result.case for result in report.results if result.outcome == outcome}


@pytest.mark.slow
def test_the_torch_backend_passes_and_refuses_nothing():
    report = check_backend(Planted(), "cpu")
    assert {result.outcome for result in report.results} == {"passed"}, report


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_flat_paged_passes(device):
    report = check_backend("flat_paged", device)
    report.require()
    assert "latent" in outcomes(report, "refused") and {"all of them", "model: Gemma 3"} < outcomes(report, "passed")


@pytest.mark.slow
@needs_interpreter
def test_triton_passes_in_the_interpreter():
    """The whole suite takes many minutes there, so one case of each sort stands for it."""
    only = ["all of them", "verified drafts", "plan refresh, decode", "plan refresh, prefill", "recurrent"]
    only += blocks.FEATURES
    assert {result.outcome for result in check_backend("triton", "cpu", only=only).results} == {"passed"}


@pytest.mark.gpu
@pytest.mark.parametrize("first", ["[a-c]", "[d-f]", "[g-k]", "l", "m[!o]", "mo", "[n-p]", "[q-r]", "[s-t]", "[!a-t]"])
def test_triton_passes_on_a_card(first):
    """Cut up by the cases' first letters, so that workers compile side by side."""
    report = check_backend("triton", "cuda", "bfloat16", only=f"{first}*")
    assert {result.outcome for result in report.results} == {"passed"}, report


def test_the_example_passes_what_it_does_not_refuse():
    report = check_backend(
        runpy.run_path(EXAMPLE)["OneByOne"](), "cpu", only=[*SHORT[:3], SHORT[4], "*of 17", "latent"]
    )
    report.require()
    assert outcomes(report, "refused") == {"all of them", "latent"}


def test_the_backend_that_graph_faults_are_planted_in_is_right():
    assert {result.outcome for result in check_backend(Graphed(), "cpu", only=SHORT).results} == {"passed"}


@pytest.mark.parametrize(
    ("case", "backend"),
    [pytest.param(case, backend, id=name) for case, faults in FAULTS.items() for name, backend in faults.items()],
)
def test_planted_faults_are_caught(case, backend):
    report = check_backend(backend, "cpu", only=case)
    assert outcomes(report, "failed") == {case}
    with pytest.raises(AssertionError, match="failed"):
        report.require()


def test_every_built_in_kind_has_cases():
    with_own_steps = {spec.kind for spec in (images.FEATURES | blocks.FEATURES).values()}
    assert {name for name in layer_kinds.entries if not layer_kinds[name].cases} <= with_own_steps


@pytest.mark.parametrize(("fault", "failures"), [({"causal": True}, 2), ({"anchored": False}, 1)])
def test_a_wrong_mask_of_a_drafters_block_is_caught(fault, failures, monkeypatch):
    plan = BlockBackend.plan
    monkeypatch.setattr(BlockBackend, "plan", lambda self, spec, *rest: plan(self, replace(spec, **fault), *rest))
    assert len(outcomes(check_backend("torch", "cpu", only="drafter*"), "failed")) == failures


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(ModelingError, match="matches 'plan refresh"):
        check_backend("torch", "cpu", only=["rotary", "plan refresh*"])


def test_the_command(capsys, monkeypatch):
    command = ["check-backend", "torch", "--device", "cpu", "--only", "soft cap", "model: Llama"]
    assert main([*command, "--dtype", "float16", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["title"] == "torch on cpu in float16"
    monkeypatch.setattr(torch, "tanh", torch.sin)
    assert main(command) == 1
    assert "soft cap                  failed" in capsys.readouterr().out
