"""What cannot be split is refused by name, and a rank that fails ends the run."""

import json
import os
import signal
from contextlib import closing
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import modeling
from modeling import ModelingError
from modeling.cli import main
from modeling.layers import GatedMLP, Linear, NormedAttention, RMSNorm
from modeling.loading.update import Update
from modeling.models import llama as llama_family
from modeling.parallel.process_group import Ranks
from modeling.parallel.tensor_parallel import apply_tensor_parallel
from tests.support import families, stateful
from tests.support.ranks import Processes
from tests.support.setups import load
from tests.support.tiny import LLAMA, tokens


@pytest.mark.parametrize(
    ("config", "flag", "message"),
    [
        (LLAMA, "--tensor-parallel=3", "tensor_parallel=3 does not divide the 4 attention heads of layers.0.self_attn"),
        (LLAMA | {"intermediate_size": 97}, "--tensor-parallel=2", "the 97 channels of layers.0.mlp"),
        (
            LLAMA | {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3},
            "--tensor-parallel=2",
            "the 3 KV heads of layers.0.self_attn, and is not a multiple of them",
        ),
        (
            families.CONFIGS["qwen3_moe"] | {"moe_intermediate_size": 33},
            "--tensor-parallel=2",
            "the 33 channels in each expert of layers.0.mlp",
        ),
        (stateful.CONFIGS["deepseek_v4"] | {"model_type": "deepseek_v4"}, "--tensor-parallel=4", "the 2 groups of"),
        (families.CONFIGS["gpt_oss"], "--expert-parallel=4", "does not divide the 6 experts of layers.0.mlp.experts"),
        (LLAMA, "--expert-parallel=2", "this llama model has none"),
        (LLAMA, "--tensor-parallel=2 --attention=hip_attention", "'hip_attention' cannot run with tensor_parallel"),
        (LLAMA, "--tensor-parallel=2 --attention=eviction", "'eviction' cannot run with tensor_parallel"),
        (LLAMA, '--tensor-parallel=2 --attention=flex --attention-options={"mask_mod":"torch:eq"}', "needs all"),
    ],
)
def test_what_cannot_be_split_is_named(config, flag, message, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["plan", str(tmp_path / "config.json"), "--device=cpu", *flag.split()]) == 1
    assert message in capsys.readouterr().err


def test_plan_gives_the_sizes_of_one_rank(llama, capsys):
    def plan(*flags):
        main(["plan", str(llama.folder), "--json", "--device=cpu", *flags])
        return json.loads(capsys.readouterr().out)

    whole, half = plan(), plan("--tensor-parallel=2")
    projections = sum(weight.nbytes for name, weight in llama.oracle.named_parameters() if "_proj" in name)
    assert half["weight_bytes"] == whole["weight_bytes"] - projections // 2
    assert (half["parameters"], 2 * half["cache_bytes_per_token"]) == (
        whole["parameters"],
        whole["cache_bytes_per_token"],
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel": 2}, "needs 2 processes, but this run has 1. Start the script with `torchrun"),
        ({"tensor_parallel": 2, "expert_parallel": 2}, "cannot be combined"),
        ({"expert_parallel": 2, "deterministic": True}, "deterministic=True cannot hold"),
        ({"data_parallel": 0}, "data_parallel"),
        ({"tensor_parallel": "2"}, "tensor_parallel"),
    ],
)
def test_bad_options(options, message, llama):
    with pytest.raises(ModelingError, match=message):
        load(llama.folder, **options)


def test_the_bare_model_is_not_split(llama):
    with pytest.raises(ModelingError, match="tensor_parallel is an option of our runtime"):
        modeling.load_model(llama.folder, tensor_parallel=2)


class AcrossHeads(NormedAttention):
    def project(self, x, norm):
        q, k, v = self.qkv_proj.split(self.qkv_proj(x, norm))
        return self.q_norm(q), self.k_norm(k), v


class NormedAcrossHeads(llama_family.Model):
    def attention(self, config, index):
        return AcrossHeads(
            config.hidden_size, llama_family.attention_spec(config), RMSNorm(64, 1e-6), RMSNorm(32, 1e-6)
        )


def run_plugin(rank, folder, **options):
    modeling.registry.register_model("normed_across_heads", NormedAcrossHeads)
    try:
        with load(folder, **options) as lm:
            return lm(torch.tensor([tokens(9, 0)])).logits, lm.explain()
    finally:
        del modeling.registry.models.entries["normed_across_heads"]


def test_a_block_that_cannot_be_split_stays_whole_and_says_so(llama, two, tmp_path):
    config, weights = families.read(llama.folder)
    for name, size in (("q", 64), ("k", 32)):
        weights |= {f"model.layers.{layer}.self_attn.{name}_norm.weight": torch.rand(size) for layer in (0, 1)}
    folder = families.write(tmp_path, config | {"architectures": ["normed_across_heads"]}, weights)
    logits, report = two(run_plugin, folder, tensor_parallel=2)[1]
    torch.testing.assert_close(logits, run_plugin(0, folder)[0], rtol=0, atol=1e-4)
    assert "2 x dense layer: whole on every rank, because a norm spans its heads" in report
    assert "2 x GatedMLP: 48 of 96 channels" in report


def test_a_gate_that_is_not_a_segment_of_its_own_is_not_cut_through():
    with torch.device("meta"):
        mlp = GatedMLP(8, 16)
        mlp.gate_up_proj = Linear(8, 32, "column")
    (line,) = apply_tensor_parallel(mlp, Ranks(0, 2))
    assert "whole on every rank" in line and mlp.gate_up_proj.weight.shape == (32, 8)


def test_a_lone_command_ignores_a_launcher_that_it_was_not_started_by(llama, monkeypatch, capsys):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["plan", str(llama.folder), "--device=cpu"]) == 0
    assert "model: llama" in (printed := capsys.readouterr().out) and "data_parallel" not in printed


def fail_in_mid_step(rank, folder, how, **options):
    def fail(*_):
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        raise MemoryError("out of memory")

    try:
        with load(folder, **options) as lm:
            if rank:
                lm.model.layers[1].register_forward_pre_hook(fail)
            lm.complete([tokens(9, 0)])
    except (ModelingError, MemoryError) as error:
        return str(error)


def raise_outside_a_call(rank, folder):
    try:
        with load(folder, expert_parallel=2):
            if rank:
                raise KeyError
            dist.barrier()
    except KeyError:
        os._exit(1)
    except RuntimeError as error:
        return str(error)


def test_an_error_in_the_script_does_not_wait_to_close(family):
    with closing(Processes(2)) as processes:
        first, _ = processes(raise_outside_a_call, family("mixtral").folder)
    assert "peer" in first


def patience(rank, folder, hours):
    dist.init_process_group("gloo", timeout=timedelta(hours=hours))
    with load(folder, tensor_parallel=2) as lm:
        group = lm._engine.world.model._groups["hosts"]
        return group._get_backend(torch.device("cpu")).options._timeout


@pytest.mark.parametrize(("hours", "expected"), [(0.1, 6), (50, 50)])
def test_a_late_rank_is_waited_for_as_long_as_the_script_says(llama, hours, expected):
    with closing(Processes(2)) as processes:
        assert processes(patience, llama.folder, hours) == [timedelta(hours=expected)] * 2


def load_differently(rank, folder):
    with pytest.raises(ModelingError, match=r"in torch\.float32 .* but rank 1 is loading .* in torch\.bfloat16"):
        load(folder, tensor_parallel=2, dtype=["float32", "bfloat16"][rank])
    with pytest.raises(ModelingError, match="needs 4 processes, but this run has 2"):
        load(folder, tensor_parallel=2, data_parallel=2)
    return True


def test_ranks_must_load_the_same_model(llama, two):
    assert two(load_differently, llama.folder) == [True, True]


@pytest.mark.parametrize("how", ["killed", "survives its error"])
@pytest.mark.parametrize("option", ["tensor_parallel", "expert_parallel"])
def test_a_failing_rank_ends_the_run_with_an_error(option, how, family):
    with closing(Processes(2)) as processes:
        first, second = processes(fail_in_mid_step, family("mixtral").folder, how, **{option: 2})
    assert "Rank 0 lost contact with another rank" in first
    assert second == (None if how == "killed" else "out of memory")


def fail_to_write(rank, folder, option):
    def fail(_):
        raise MemoryError("out of memory")

    with load(folder, **{option: 2}) as lm:
        (before,) = lm.score([(tokens(9, 0), tokens(3, 1))])
        with pytest.MonkeyPatch.context() as patch, pytest.raises((MemoryError, ModelingError), match="out of memory"):
            if rank:
                patch.setattr(Update, "apply", fail)
            lm.update_weights(folder)
        with pytest.raises(ModelingError, match="partly old and partly new"):
            lm.complete([tokens(9, 0)])
        lm.update_weights(folder)
        return lm.score([(tokens(9, 0), tokens(3, 1))])[0].logprob == pytest.approx(before.logprob, abs=1e-5)


@pytest.mark.parametrize("option", ["tensor_parallel", "expert_parallel"])
def test_half_written_weights_on_one_rank_stop_all_until_they_are_written_again(option, family, two):
    assert two(fail_to_write, family("mixtral").folder, option) == [True, True]
