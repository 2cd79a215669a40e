"""LLaMA-Factory 0.9.5, with transformers 4.57.6, peft 0.18.0 and TRL 0.24.0."""

import json
from pathlib import Path

from llamafactory.train.tuner import export_model, run_exp
from recording import PAIRS, record, record_trainers, write_rows

write_rows("data/sft.jsonl", [{"instruction": q, "input": "", "output": a} for q, a in PAIRS])
write_rows("data/rm.jsonl", [{"instruction": q, "input": "", "chosen": a, "rejected": "No."} for q, a in PAIRS])
ranked = {"ranking": True, "columns": {"prompt": "instruction", "chosen": "chosen", "rejected": "rejected"}}
datasets = {"sft": {"file_name": "sft.jsonl"}, "rm": {"file_name": "rm.jsonl", **ranked}}
Path("data/dataset_info.json").write_text(json.dumps(datasets))

MODEL = {"model_name_or_path": str(Path("base").resolve()), "template": "default"}
TRAINING = {"do_train": True, "max_steps": 2, "save_steps": 1, "learning_rate": 2e-2, "lora_rank": 2}
TRAINING |= {"use_cpu": True, "report_to": "none", "stage": "sft", "dataset": "sft"}
REWARD = {"stage": "rm", "dataset": "rm"}
RUNS = {
    "lora": {},
    "pissa": {"pissa_init": True, "pissa_convert": True, "pissa_iter": -1},
    "reward": REWARD,
    "full_reward": REWARD | {"finetuning_type": "freeze", "freeze_trainable_layers": 1, "save_strategy": "no"},
}
record_trainers()
for name, changes in RUNS.items():
    run_exp(MODEL | TRAINING | changes | {"output_dir": f"llama_factory/{name}"})
for name, stage in ("lora", "sft"), ("reward", "rm"):
    run, merged = f"llama_factory/{name}", f"llama_factory/{name}_export"
    export_model(MODEL | {"adapter_name_or_path": run, "export_dir": merged, "stage": stage, "infer_dtype": "float32"})
    record(merged, json.loads(Path("expected.json").read_text())[run])
