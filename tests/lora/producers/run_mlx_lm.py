"""mlx-lm 0.32.2, on mlx 0.32.5 for the CPU."""

import shutil
import sys
from pathlib import Path

import mlx.core as mx
from mlx_lm import fuse, load, lora
from recording import IDS, PAIRS, record, write_rows


def command(main, *arguments):
    sys.argv[1:] = map(str, arguments)
    main()


def logprobs(*model, **adapter):
    logits = load(*model, **adapter)[0](mx.array([IDS]))[0].astype(mx.float32)
    rows = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    return [rows[position, token].item() for position, token in enumerate(IDS[1:])]


for split in ("train", "valid"):
    write_rows(f"data/mlx/{split}.jsonl", [{"text": " ".join(pair)} for pair in PAIRS])
RUNS = {
    "lora": ("base", "lora", None),
    "dora": ("base", "dora", None),
    "embedding": ("base", "lora", ["model.embed_tokens", "lm_head", "self_attn.v_proj"]),
    "full": ("base", "full", None),
    "experts": ("moe_base", "lora", None),
}
for name, (base, kind, keys) in RUNS.items():
    base, run = str(Path(base).resolve()), Path("mlx_lm", name)
    write_rows("data/mlx.yml", [{"lora_parameters": {"rank": 2, "scale": 20.0, "dropout": 0.0, "keys": keys}}])
    command(
        *(lora.main, "--train", "--config=data/mlx.yml", "--data=data/mlx", "--learning-rate=2e-3", "--num-layers=1"),
        *("--model", base, "--fine-tune-type", kind, "--adapter-path", run, "--iters=3", "--save-every=2"),
    )
    record(run, logprobs(base, adapter_path=run))
    earlier = shutil.copytree(run, "data/earlier", dirs_exist_ok=True)
    shutil.copy(run / "0000002_adapters.safetensors", Path(earlier, "adapters.safetensors"))
    record(run / "0000002_adapters.safetensors", logprobs(base, adapter_path=earlier))
    if name in ("lora", "experts"):
        command(fuse.main, "--model", base, "--adapter-path", run, "--save-path", f"{run}_fused")
        record(f"{run}_fused", logprobs(f"{run}_fused"))
