"""Scoring and adapters. With a CUDA device, the 8B beside its limits; with none, a 135M beside transformers."""

import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file

import modeling
from benchmarks.measure import Figure, ceilings, random_tokens, wall_seconds
from benchmarks.roofline import Roofline
from benchmarks.shapes import LLAMA_8B, SMOLLM2_135M
from modeling.layers import Linear

PREFIX, QUESTION, CHOICES, CHOICE, QUESTIONS = 600, 100, 4, 12, 200
TEXTS, LENGTH = 32, 2048
RANK = 16


def choice_pairs(questions: int, vocabulary: int) -> list[tuple[list[int], list[int]]]:
    shots = random_tokens(PREFIX, vocabulary)
    contexts = [shots + random_tokens(QUESTION, vocabulary) for _ in range(questions)]
    return [(context, random_tokens(CHOICE, vocabulary)) for context in contexts for _ in range(CHOICES)]


def choices(lm: modeling.LanguageModel, questions: int = QUESTIONS) -> float:
    """Like the other workloads, it returns the seconds of one call on tokens that have not been seen before."""
    pairs = choice_pairs(questions, lm.model.vocab_size)
    return wall_seconds(lambda: lm.score(pairs))


def perplexity(lm: modeling.LanguageModel, count: int = TEXTS) -> float:
    texts = [random_tokens(LENGTH, lm.model.vocab_size) for _ in range(count)]
    return wall_seconds(lambda: lm.perplexity(texts))


def decoding(lm: modeling.LanguageModel, requests: int, names: list[str] | None = None) -> float:
    """128 in and 128 out. The requests take the adapters in `names` in turn."""
    options = {"adapter": [names[i % len(names)] for i in range(requests)]} if names else {}

    def call(new: int) -> float:
        prompts = [random_tokens(128, lm.model.vocab_size) for _ in range(requests)]
        return wall_seconds(lambda: lm.complete(prompts, max_new_tokens=new, ignore_eos=True, **options))

    call(4)
    return call(128)


def save_lora(lm: modeling.LanguageModel, folder: Path, rank: int = RANK) -> None:
    """On every linear layer but the head, in float32, as peft saves it."""
    tensors = {}
    for path, layer in lm.model.layers.named_modules(prefix="base_model.model.model.layers"):
        for segment, width in zip(layer.segments, layer.widths, strict=True) if isinstance(layer, Linear) else ():
            module = f"{path.rpartition('.')[0]}.{segment}" if segment else path
            tensors[f"{module}.lora_A.weight"] = 0.01 * torch.randn(rank, layer.weight.shape[1])
            tensors[f"{module}.lora_B.weight"] = 0.01 * torch.randn(width, rank)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def _cost(name: str, adapted: float, base: float, target: float | None = 15) -> Figure:
    note = f"{adapted:.3f} s against {base:.3f} s"
    return Figure(name, 100 * (adapted / base - 1), "% more time", target=target, lower_is_better=True, note=note)


def on_the_gpu() -> Iterator[Figure]:
    with modeling.from_config(LLAMA_8B) as lm, tempfile.TemporaryDirectory() as folder:
        roofline = Roofline(lm.model, ceilings())
        choices(lm)
        base = {"choices": choices(lm)}
        distinct = PREFIX + QUESTIONS * (QUESTION + CHOICES * (CHOICE - 1))
        limit = roofline.prefill_seconds(distinct, QUESTIONS * (1 + CHOICES * (CHOICE - 1)))
        yield Figure("choices, 8B", QUESTIONS / base["choices"], "questions/s", QUESTIONS / limit)

        limit = roofline.prefill_seconds(TEXTS * LENGTH, TEXTS * LENGTH)
        perplexity(lm, 5)
        torch.cuda.reset_peak_memory_stats()
        held, base["perplexity"] = torch.cuda.memory_allocated(), perplexity(lm)
        extra = (torch.cuda.max_memory_allocated() - held) / 2**30
        yield Figure("perplexity, 8B", TEXTS * LENGTH / base["perplexity"], "tok/s", TEXTS * LENGTH / limit)
        yield Figure("perplexity, 8B: beyond weights and pool", extra, "GiB", target=2, lower_is_better=True)

        workloads: dict[str, Callable[[modeling.LanguageModel], float]] = {
            "choices": choices,
            "perplexity": perplexity,
            "decoding 1": lambda lm: decoding(lm, 1),
            "decoding 64": lambda lm: decoding(lm, 64),
        }
        base |= {name: work(lm) for name, work in workloads.items() if name not in base}
        save_lora(lm, Path(folder))
        lm.load_adapter(folder)
        choices(lm, 50)
        for name, work in workloads.items():
            yield _cost(f"rank-{RANK} adapter, {name}", work(lm), base[name], None if name == "decoding 64" else 15)
        swap = wall_seconds(lambda: (lm.load_adapter(folder), lm.complete([[10, 11]], max_new_tokens=2)))
        yield Figure(
            "swapping an adapter", swap, "s", target=1, lower_is_better=True, note="from a folder to two tokens"
        )
        names = ["default", *(lm.load_adapter(folder, name) for name in "bcd")]
        yield _cost("four adapters mixed, decoding 64", decoding(lm, 64, names), base["decoding 64"], None)


@torch.inference_mode()
def on_the_cpu(questions: int = 8) -> Iterator[Figure]:
    """transformers gets one question's choices as a batch, and applies its head only where a token is scored."""
    from transformers import AutoConfig, AutoModelForCausalLM

    peer = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SMOLLM2_135M), dtype=torch.float32).eval()
    pairs = choice_pairs(questions, SMOLLM2_135M["vocab_size"])
    peer_scores, scores = [], []

    def score_with_peer(rows: torch.Tensor) -> list[float]:
        logits = peer(rows[:, :-1], logits_to_keep=CHOICE, use_cache=False).logits
        return logits.log_softmax(-1).gather(-1, rows[:, -CHOICE:, None]).sum((1, 2)).tolist()

    with modeling.from_config(SMOLLM2_135M, device="cpu") as lm:
        lm.update_weights(peer.state_dict())
        batches = torch.tensor([context + choice for context, choice in pairs]).split(CHOICES)
        score_with_peer(batches[0][:, -64:])
        lm.score([(random_tokens(200, 1000), [10])])
        slow = wall_seconds(lambda: [peer_scores.extend(score_with_peer(rows)) for rows in batches])
        fast = wall_seconds(lambda: scores.extend(score.logprob for score in lm.score(pairs)))
    torch.testing.assert_close(torch.tensor(scores), torch.tensor(peer_scores), atol=1e-3, rtol=0)
    note = f"{questions} questions in {fast:.1f} s against {slow:.1f} s, {torch.get_num_threads()} thread(s)"
    yield Figure("choices, 135M on the CPU", slow / fast, "x transformers", target=8, note=note)


def run() -> Iterator[Figure]:
    return on_the_gpu() if torch.cuda.is_available() else on_the_cpu()
