"""Block drafters and Gemma 4's assistants, with what their authors' code makes of them."""

import functools
import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, MuseGlimmerAssistantModel

from tests.support import families
from tests.support.draft_heads import Headed
from tests.support.tiny import Tiny, load_oracle, randomise, tokens

GOLDEN = families.GOLDEN / "block_drafters"
RECORDED = ["dflash", "dflash2", "dspark_gated", "dspark_rnn", "deepspec_qwen3", "deepspec_gemma4"]
PROMPTS = [tokens(21, 0, 64) + tokens(seed, seed, 64) for seed in (1, 2, 3)]
BLOCK, MASK_ID, WINDOW = 4, 3, 5


class Recorded:
    """Three greedy drafts after each of the first nine tokens that the target adds to `PROMPTS`."""

    def __init__(self, folder):
        stored, self._rounds = load_file(folder / "expected.safetensors"), {}
        for number, prompt in enumerate(PROMPTS):
            parts = {name[2:]: tensor for name, tensor in stored.items() if name.startswith(f"{number}.")}
            ids = parts.pop("ids").tolist()
            for step in range(9):
                self._rounds[tuple(ids[: len(prompt) + 1 + step])] = {name: part[step] for name, part in parts.items()}

    def drafts(self, ids, count):
        return {name: part[:count] for name, part in self._rounds[tuple(ids)].items()}


def recorded(name):
    target = GOLDEN / ("target_gemma4" if "gemma4" in name else "target_qwen3")
    return Headed(Tiny(target, load_oracle(target)), GOLDEN / name, Recorded(GOLDEN / name))


def with_config(head, folder, config):
    shutil.copytree(head.speculate, folder)
    (folder / "config.json").write_text(json.dumps(config))
    return head._replace(speculate=folder)


class Glimmer:
    """transformers' DFlash. `sees(query, key)` gives positions' visibility in place of its own mask."""

    def __init__(self, model, target, sees=None, first_row=1, embedding_scale=1.0, finish=lambda logits: logits):
        self.model, self.target, self.sees = model, target.oracle, sees
        self.first_row, self.embedding_scale, self.finish = first_row, embedding_scale, finish

    @torch.no_grad()
    def drafts(self, ids, count):
        states = self.target(torch.tensor([ids[:-1]]), output_hidden_states=True, use_cache=False).hidden_states
        context = torch.cat([states[layer + 1] for layer in self.model.config.target_layer_ids], -1)
        block = self.target.get_input_embeddings().weight[[ids[-1], *[MASK_ID] * (BLOCK - 1)]] * self.embedding_scale
        keys = torch.arange(len(ids) - 1 + BLOCK)
        sees = self.sees or (lambda query, key: (query - key).abs() <= WINDOW)
        mask = torch.where(sees(keys[-BLOCK:, None], keys), 0, -torch.inf)[None, None]
        y = self.model(block[None], context, {"sliding_attention": mask}).last_hidden_state[0]
        logits = self.finish(self.target.lm_head(y[self.first_row :][:count]))
        return {"logits": logits, "tokens": logits.argmax(1)}


def with_glimmer(target, folder, taps=(0, 1)):
    sizes = {
        "hidden_size": target.oracle.config.get_text_config().hidden_size,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
    }
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "sliding_window": WINDOW}
    block = {"block_size": BLOCK, "mask_token_id": MASK_ID, "target_layer_ids": list(taps)}
    config = AutoConfig.for_model("muse_glimmer_assistant", **sizes, **block, attn_implementation="eager")
    randomise(model := MuseGlimmerAssistantModel(config).eval(), 3)
    model.save_pretrained(folder)
    return Headed(target, folder, Glimmer(model, target))


def as_z_lab(head, nested=(), **changes):
    """Rewrites a drafter of `with_glimmer` in z-lab's format, with full attention."""
    config, weights = families.read(head.speculate)
    nested = {key: config.pop(key) for key in ("mask_token_id", "target_layer_ids")} | dict(nested)
    config |= {"model_type": "qwen3", "architectures": ["DFlashDraftModel"], "dflash_config": nested}
    config |= {"layer_types": ["full_attention"] * 2, "vocab_size": head.target.oracle.config.vocab_size, **changes}
    names = {"encoder.fc.weight": "fc.weight", "encoder.output_norm_enc.weight": "hidden_norm.weight"}
    save_file({names.get(n, n): tensor.clone() for n, tensor in weights.items()}, head.speculate / "model.safetensors")
    (head.speculate / "config.json").write_text(json.dumps(config))
    head.definition.sees = lambda query, key: key + query >= 0
    return head


class Assistant:
    """transformers' assistant, on the keys that the target's cache holds before its last token."""

    def __init__(self, model, target):
        self.model, self.target = model, target.oracle

    @torch.no_grad()
    def drafts(self, ids, count):
        output = self.target.model(torch.tensor([ids[:-1]]), return_shared_kv_states=True, use_cache=False)
        shared, state, position = dict(output.shared_kv_states), output.last_hidden_state[:, -1:], len(ids) - 1
        shared["sliding_attention"] = [
            x[:, :, 1 - self.target.config.sliding_window :] for x in shared["sliding_attention"]
        ]
        step = functools.partial(self.model, position_ids=torch.tensor([[position]]), shared_kv_states=shared)
        token, rows = torch.tensor([ids[-1:]]), []
        for _ in range(count):
            result = step(inputs_embeds=torch.cat([self.target.get_input_embeddings()(token), state], -1))
            token, state, logits = result.logits.argmax(-1), result.last_hidden_state, result.logits[0, 0]
            rows.append(logits.where(logits > logits.min(), -torch.inf) if self.model.masked_embedding else logits)
        return {"logits": torch.stack(rows), "tokens": torch.stack(rows).argmax(1)}


def with_assistant(family, folder):
    """The unified family's assistant scores all tokens, and the other's only those of some clusters."""
    target, clustered = families.make(family, folder / "target"), family == "gemma4_text"
    text = {key: value for key, value in families.VARIANTS[family].items() if "moe" not in key and "expert" not in key}
    text |= {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "num_kv_shared_layers": 2}
    text |= {"layer_types": text["layer_types"][:2], "use_double_wide_mlp": False}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    sizes = {"backbone_hidden_size": 64, "num_centroids": 16, "centroid_intermediate_top_k": 3}
    config = AutoConfig.for_model(
        family.replace("text", "assistant"), text_config=text, use_ordered_embeddings=clustered, **sizes
    )
    randomise(model := AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval(), 4)
    if clustered:
        model.masked_embedding.token_ordering.copy_(torch.randperm(128, generator=torch.Generator().manual_seed(0)))
    model.save_pretrained(folder / "assistant")
    return Headed(target, folder / "assistant", Assistant(model, target))
