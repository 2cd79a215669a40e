"""torchtune 0.6.1, with torchao 0.11.0: its recipe lora_finetune_single_device."""

import importlib.util
import json
import shutil
from pathlib import Path

import torch
import torchtune
from omegaconf import OmegaConf
from recording import IDS, logprobs, record

path = Path(torchtune.__file__).parents[1] / "recipes" / "lora_finetune_single_device.py"
spec = importlib.util.spec_from_file_location("recipe", path)
spec.loader.exec_module(recipes := importlib.util.module_from_spec(spec))


class Tokenizer:
    pad_id = 0


def examples(tokenizer):
    return [{"tokens": [1, *range(n, n + 15)], "labels": [1, *range(n, n + 15)]} for n in range(4, 12)]


class Recipe(recipes.LoRAFinetuneRecipeSingleDevice):
    def save_checkpoint(self, epoch):
        with torch.no_grad():
            logits = torch.cat(self._model(torch.tensor([IDS])), dim=1)[0]
        record(Path(self._output_dir, f"epoch_{epoch}"), logprobs(logits))
        super().save_checkpoint(epoch)


downloaded = shutil.copytree("base", "data/downloaded", dirs_exist_ok=True)  # `tune download` adds this file.
Path(downloaded, "original_repo_id.json").write_text(json.dumps({"repo_id": str(Path("base").resolve())}))
MODEL = {"_component_": "torchtune.models.llama2.lora_llama2", "vocab_size": 260, "num_layers": 2, "num_heads": 4}
MODEL |= {"num_kv_heads": 2, "embed_dim": 64, "intermediate_dim": 64, "max_seq_len": 64, "norm_eps": 1e-6}
MODEL |= {"lora_attn_modules": ["q_proj", "k_proj"], "apply_lora_to_mlp": True, "lora_rank": 2, "lora_alpha": 4}
TRAINING = {"device": "cpu", "dtype": "fp32", "seed": 0, "shuffle": False, "batch_size": 4, "compile": False}
TRAINING |= {"gradient_accumulation_steps": 1, "max_steps_per_epoch": None, "resume_from_checkpoint": False}
TRAINING |= {
    "enable_activation_checkpointing": False,
    "tokenizer": {"_component_": "__main__.Tokenizer"},
    "dataset": {"_component_": "__main__.examples"},
    "optimizer": {"_component_": "torch.optim.AdamW", "lr": 2e-2},
    "lr_scheduler": {"_component_": "torchtune.training.get_cosine_schedule_with_warmup", "num_warmup_steps": 0},
    "loss": {"_component_": "torchtune.modules.loss.CEWithChunkedOutputLoss"},
    "metric_logger": {"_component_": "torchtune.training.metric_logging.DiskLogger", "log_dir": "data/logs"},
}
for name, adapter_only, dora in ("lora", False, False), ("adapter_only", True, False), ("dora", True, True):
    checkpointer = {"_component_": "torchtune.training.FullModelHFCheckpointer", "model_type": "LLAMA2"}
    checkpointer |= {"checkpoint_dir": downloaded, "checkpoint_files": ["model.safetensors"]}
    output = {"output_dir": f"torchtune/{name}"}
    settings = {"model": MODEL | {"use_dora": dora}, "checkpointer": checkpointer | output, **output}
    settings |= {"save_adapter_weights_only": adapter_only, "epochs": 2 if adapter_only else 1}
    recipe = Recipe(config := OmegaConf.create(TRAINING | settings))
    recipe.setup(config)
    recipe.train()
