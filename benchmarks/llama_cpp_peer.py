"""llama.cpp on random weights of a Llama's shape. It needs the package `gguf`, and a native build on the PATH."""

import importlib.util
import json
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

PROGRAMS = ("llama-quantize", "llama-batched-bench")


def is_present() -> bool:
    return all(map(shutil.which, PROGRAMS)) and importlib.util.find_spec("gguf") is not None


def write_model(file: Path, shape: Mapping[str, Any]) -> None:
    """In float16, with a tied head and no tokenizer."""
    import gguf

    hidden, width, heads = shape["hidden_size"], shape["intermediate_size"], shape["num_attention_heads"]
    kv_width = hidden // heads * shape["num_key_value_heads"]
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(shape["vocab_size"])
    writer.add_context_length(8192)
    writer.add_block_count(shape["num_hidden_layers"])
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(width)
    writer.add_head_count(heads)
    writer.add_head_count_kv(shape["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(1e-5)
    rows = {"attn_q": hidden, "attn_k": kv_width, "attn_v": kv_width, "attn_output": hidden}
    matrices = {name: (count, hidden) for name, count in (rows | {"ffn_gate": width, "ffn_up": width}).items()}
    values = np.random.default_rng(0).normal(0, 0.02, 1 << 20).astype(np.float16)
    layer = {name: np.resize(values, size) for name, size in (matrices | {"ffn_down": (hidden, width)}).items()}
    layer |= dict.fromkeys(("attn_norm", "ffn_norm"), np.ones(hidden, np.float32))
    writer.add_tensor("token_embd.weight", np.resize(values, (shape["vocab_size"], hidden)))
    writer.add_tensor("output_norm.weight", layer["attn_norm"])
    for index in range(shape["num_hidden_layers"]):
        for name, tensor in layer.items():
            writer.add_tensor(f"blk.{index}.{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rates(source: Path, kind: str, threads: int, prefill: int, prompt: int, new: int, batch: int) -> list[float]:
    """Tokens a second with weights of this kind: of a prefill, and of decoding one request and a batch."""
    model = source.with_name(f"{kind}.gguf").absolute()
    subprocess.run([PROGRAMS[0], source, model, kind], check=True, capture_output=True)

    def measure(prompt: int, new: int, batches: str) -> list[dict[str, float]]:
        flags = {"-m": model, "-c": 4096, "-t": threads, "-tb": threads, "-npp": prompt, "-ntg": new, "-npl": batches}
        command = [PROGRAMS[1], "--output-format", "jsonl", *(str(word) for flag in flags.items() for word in flag)]
        printed = subprocess.run(
            command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ).stdout
        return [json.loads(line) for line in printed.splitlines() if line.startswith("{")]

    prefills, (*singles, batched) = measure(prefill, 1, "1,1"), measure(prompt, new, f"1,1,{batch}")
    model.unlink()
    return [max(run["speed_pp"] for run in prefills), max(run["speed_tg"] for run in singles), batched["speed_tg"]]
