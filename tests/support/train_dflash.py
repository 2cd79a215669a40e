"""`train_dflash.py TARGET DATA OUTPUT` trains a DFlash drafter with speculators, in a process that can import it.

DATA is JSON: sequences of one length. OUTPUT gets the drafter, and in `accepted.json` how many of its drafts are right
after each position of each sequence, by that library's own forward pass.
"""

import json
import sys
from pathlib import Path

import torch
from speculators.models.dflash import DFlashDraftModel
from transformers import AutoModelForCausalLM, Qwen3Config

TAPS, BLOCK, STEPS = [1, 2, 3], 8, 250

folder, data, output = sys.argv[1:]
ids = torch.tensor(json.loads(Path(data).read_text()))
target, last = AutoModelForCausalLM.from_pretrained(folder), []
with torch.no_grad(), target.model.layers[-1].register_forward_hook(lambda _, __, x: last.append(x)):
    taps = torch.cat([target(ids, output_hidden_states=True).hidden_states[layer] for layer in TAPS], -1)

torch.manual_seed(0)
sizes = {name: getattr(target.config, name) for name in ("vocab_size", "hidden_size")}
layers = Qwen3Config(
    **sizes, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, head_dim=16
)
drafter = DFlashDraftModel.from_training_args(
    layers,
    draft_vocab_size=sizes["vocab_size"],
    block_size=BLOCK,
    verifier_name_or_path=folder,
    target_layer_ids=TAPS,
    mask_token_id=3,
    draft_attn_impl="eager",
)


def inputs(row):
    ones = torch.ones_like(ids[row, None])
    return taps[row, None], ids[row, None], ones, last[0][row, None], ones


options = DFlashDraftModel.get_trainer_kwargs(loss_fn="ce", loss_implementation="eager", max_anchors=24)[0]
optimiser = torch.optim.AdamW([weight for weight in drafter.parameters() if weight.requires_grad], 1e-2)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=STEPS)
for step in range(STEPS):
    optimiser.zero_grad()
    drafter(*inputs(step % len(ids)), **options)[1].backward()
    optimiser.step()
    schedule.step()

drafter.save_pretrained(output)
accepted = []
with torch.no_grad():
    for row in range(len(ids)):
        _, logits, targets, _, _ = drafter._backbone_forward(*inputs(row), max_anchors=ids.shape[1] - BLOCK)
        right = (logits.argmax(-1) == targets.argmax(-1)).view(-1, BLOCK)[:, 1:]
        accepted.append(right.cumprod(1).sum(1).tolist())
Path(output, "accepted.json").write_text(json.dumps(accepted))
