"""peft 0.18.1, which takes the axes of stacked experts the other way round than later releases."""

from pathlib import Path

import peft
import torch
from recording import outputs, record
from transformers import AutoModelForCausalLM

torch.manual_seed(0)
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=EXPERTS, init_lora_weights=False)
model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(Path("moe_base").resolve()), config)
model.save_pretrained("peft_0_18")
record("peft_0_18", outputs(model))
