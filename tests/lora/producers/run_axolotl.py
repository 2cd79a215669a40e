"""axolotl 0.19.0. Set AXOLOTL_DO_NOT_TRACK=1."""

import json
from pathlib import Path

from axolotl.cli.merge_lora import do_cli as merge
from axolotl.cli.train import do_cli as train
from recording import PAIRS, record_trainers, write_rows

TRAINING = {"base_model": str(Path("base").resolve()), "datasets": [{"path": "data/text.jsonl", "type": "completion"}]}
TRAINING |= {"adapter": "lora", "lora_r": 2, "lora_alpha": 4, "lora_target_linear": True, "learning_rate": 2e-2}
TRAINING |= {"max_steps": 2, "save_steps": 1, "micro_batch_size": 2, "gradient_accumulation_steps": 1}
TRAINING |= {"warmup_steps": 0, "optimizer": "adamw_torch", "sequence_len": 64, "dataset_num_proc": 1}
TRAINING |= {"bf16": False, "fp16": False, "float32": True, "save_total_limit": 9}
TRAINING |= {"lora_mlp_kernel": False, "lora_qkv_kernel": False, "lora_o_kernel": False}
RESTARTS = {"jagged_restart_steps": 2, "jagged_restart_warmup_steps": 1, "jagged_restart_anneal_steps": 1}
RUNS = {
    "lora": {},
    "relora": {
        "relora": True,
        "max_steps": 5,
        "lora_target_linear": False,
        "lora_target_modules": ["v_proj"],
        **RESTARTS,
    },
    "qlora": {"adapter": "qlora", "load_in_4bit": True},
}

if __name__ == "__main__":  # axolotl spawns processes.
    write_rows("data/text.jsonl", [{"text": " ".join(pair)} for pair in PAIRS])
    record_trainers()
    for name, changes in RUNS.items():
        Path(f"data/{name}.yml").write_text(json.dumps(TRAINING | changes | {"output_dir": f"axolotl/{name}"}))
        train(f"data/{name}.yml")
    merge("data/lora.yml")
