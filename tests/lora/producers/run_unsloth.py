"""Unsloth 2026.10.9 with unsloth_zoo 2026.12.13 and peft 0.20.0. Set UNSLOTH_ALLOW_CPU=1.

Its loaders need a GPU. Importing it still patches peft and transformers, whose experts then run and save as in Unsloth.
"""

import os
from pathlib import Path

import unsloth  # noqa: F401

# isort: split
import peft
import torch
from recording import IDS, outputs, record
from transformers import AutoModelForCausalLM
from unsloth_zoo.hf_utils import fix_lora_auto_mapping

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
for layout in ("rank_major", "grouped_by_expert"):
    os.environ["UNSLOTH_MOE_LORA_B_LAYOUT"] = layout
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj"], target_parameters=EXPERTS)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(Path("moe_base").resolve()), config)
    fix_lora_auto_mapping(model)
    model(input_ids=torch.tensor([IDS]), labels=torch.tensor([IDS])).loss.backward()
    torch.optim.Adam(model.parameters(), 5e-2).step()
    model.save_pretrained(f"unsloth/{layout}")
    record(f"unsloth/{layout}", outputs(model))
