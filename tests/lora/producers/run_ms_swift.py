"""ms-swift 4.6.0."""

from recording import PAIRS, conversation, record_trainers, write_rows
from swift import RLHFArguments, SftArguments, rlhf_main, sft_main

write_rows("data/chat.jsonl", [{"messages": conversation(*pair)} for pair in PAIRS])
write_rows("data/ranked.jsonl", [{"messages": conversation(*pair), "rejected_response": "No."} for pair in PAIRS])

TRAINING = {"model": "base", "model_type": "llama", "template": "default", "use_hf": True, "torch_dtype": "float32"}
TRAINING |= {"max_steps": 2, "save_steps": 1, "learning_rate": 2e-2, "lora_rank": 2, "gradient_accumulation_steps": 1}
TRAINING |= {"use_cpu": True, "fp16": False, "bf16": False, "report_to": ["none"], "dataloader_num_workers": 0}
RUNS = {
    "lora": {"create_checkpoint_symlink": True, "split_dataset_ratio": 0.25},
    "pissa": {"init_weights": "pissa"},
    "qlora": {"quant_method": "bnb", "quant_bits": 4},
}
record_trainers(final=False)
for name, changes in RUNS.items():
    sft_main(SftArguments(dataset=["data/chat.jsonl"], output_dir=f"ms_swift/{name}", **TRAINING, **changes))
rlhf_main(RLHFArguments(rlhf_type="rm", dataset=["data/ranked.jsonl"], output_dir="ms_swift/reward", **TRAINING))
