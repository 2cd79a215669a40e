"""verl 0.9.1: its checkpoint manager and its merger, around one step under FSDP2. Its trainers need a GPU."""

import shutil
import sys
from pathlib import Path

import peft
import torch
from recording import IDS, outputs, record
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer
from verl.model_merger.__main__ import main as merger
from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
mesh = init_device_mesh("cpu", (1,), mesh_dim_names=("fsdp",))


def train(name, lora, contents):
    model = AutoModelForCausalLM.from_pretrained("base")
    if lora:
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=4, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters(), 2**-5)
    model(input_ids=torch.tensor([IDS]), labels=torch.tensor([IDS[::-1]])).loss.backward()
    optimizer.step()
    with torch.no_grad():  # The merger writes bfloat16, which then loses nothing.
        for parameter in model.parameters():
            parameter.copy_((parameter * 32).round() / 32)
    tokenizer, actor = AutoTokenizer.from_pretrained("base"), Path("verl", name, "global_step_1", "actor")
    manager = FSDPCheckpointManager(model, optimizer, None, tokenizer, {"save_contents": contents})
    manager.save_checkpoint(str(actor), global_step=1)
    return actor, outputs(model)


def merge(actor, target):
    sys.argv[1:] = ["merge", "--backend=fsdp", f"--local_dir={actor}", f"--target_dir={target}"]
    merger()


actor, values = train("full", False, ["model", "hf_model"])
record(actor.parent, values)
train("lora_unmerged", True, ["model", "hf_model"])
actor, values = train("lora", True, ["model"])
shutil.copytree("verl/lora", "verl/shards")
merge(actor, "verl/lora_merged")
record("verl/lora_merged", values)
merge(actor, actor / "huggingface")
record(actor.parent, values)
