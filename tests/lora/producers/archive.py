"""`python -m tests.lora.producers.archive bases|pack FOLDER`: before and after the producers' scripts run in FOLDER."""

import io
import json
import re
import sys
import tarfile
from pathlib import Path

from tests.support.tiny import LLAMA, save_tiny, save_tokenizer

ARCHIVE = Path(__file__).with_name("runs.tar.xz")
_ROOT = b"{root}"
_MOE = {"model_type": "qwen3_moe", "hidden_size": 32, "head_dim": 8, "num_hidden_layers": 1, "num_experts": 4}
_MOE |= {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_LEFT_OUT = re.compile(r"^(data|last_run_prepared|unsloth_compiled_cache)/|(_export|_fused|/lora/merged)/")
_EMPTIED = re.compile(
    r"\.(pt|pth|bin|md|log|jsonl)$|/checkpoint-\d+/relora/|^(mlx_lm/full|verl/lora_unmerged)/.*tensors$"
)


def _update_json(path, changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def bases(root):
    """Weights of few bits, so that they compress, with the config keys that older readers want."""
    for name, config in ("base", LLAMA | {"intermediate_size": 64}), ("moe_base", LLAMA | _MOE):
        model = save_tiny(root / name, config).oracle
        for parameter in model.parameters():
            parameter.data = (parameter.data * 32).round() / 32
        model.save_pretrained(root / name)
        save_tokenizer(root / name)
        experts = {key: config[key] for key in config.keys() & {"num_experts"}}
        _update_json(root / name / "config.json", {"rope_theta": 10000.0, **experts})
        _update_json(root / name / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})


def pack(root):
    """Files that are never read keep only their names. Exports of plain weights are left out for their size."""
    with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
        for path in sorted((path for path in root.rglob("*") if path.is_file()), key=lambda path: (path.name, path)):
            if not _LEFT_OUT.search(name := path.relative_to(root).as_posix()):
                content = b"" if _EMPTIED.search(name) else path.read_bytes()
                content = content if path.suffix == ".safetensors" else content.replace(bytes(root), _ROOT)
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def unpack(root):
    with tarfile.open(ARCHIVE) as archive:
        for member in archive:
            (path := root / member.name).parent.mkdir(parents=True, exist_ok=True)
            content = archive.extractfile(member).read()
            path.write_bytes(content if path.suffix == ".safetensors" else content.replace(_ROOT, bytes(root)))
    return root


if __name__ == "__main__":
    {"bases": bases, "pack": pack}[sys.argv[1]](Path(sys.argv[2]).resolve())
