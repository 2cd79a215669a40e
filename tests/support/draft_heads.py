"""Tiny checkpoints with draft heads, and what those heads compute, in code that the package does not share."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.support import families, stateful
from tests.support.tiny import LLAMA, Tiny, save_tiny

EAGLE3 = families.GOLDEN / "eagle3"
EAGLE3_TARGET = LLAMA | {"vocab_size": 128, "hidden_size": 32, "num_hidden_layers": 6, "num_attention_heads": 2}


class Headed(NamedTuple):
    target: Tiny
    speculate: object
    definition: object
    """Has `features(ids)`, `step(ids, features)` giving features and logits, and `target_id(place)`."""


def rms_norm(x, weight, eps=1e-6):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def draft_logits(definition, ids, count):
    """The logits of each of `count` greedy drafts after `ids`, from whole passes with no cache."""
    features, following, found = definition.features(ids[:-1]), list(ids[1:]), []
    for _ in range(count):
        states, logits = definition.step(torch.tensor(following), features)
        found.append(logits[-1])
        features, following = (
            torch.cat([features, states[-1:]]),
            [*following, definition.target_id(logits[-1].argmax())],
        )
    return torch.stack(found).float()


class Eagle3:
    """The formulas of the paper in float64, on the tensors of a head in the speculators format."""

    def __init__(self, folder, target=None):
        self.config, self.target = json.loads((folder / "config.json").read_text()), target
        self.w = {
            n: t.double() if t.is_floating_point() else t for n, t in load_file(folder / "model.safetensors").items()
        }

    def fuse(self, aux_hidden_states):
        w, aux_hidden_states = self.w, aux_hidden_states.double()
        if self.config["norm_before_fc"]:
            aux_hidden_states = rms_norm(aux_hidden_states, w["input_norm.weight"])
        if self.config["fc_norm"]:
            aux_hidden_states = torch.cat(
                [rms_norm(x, w[f"fc_norm.{i}.weight"]) for i, x in enumerate(aux_hidden_states.split(32, -1))], -1
            )
        return aux_hidden_states @ w["fc.weight"].T

    @torch.no_grad()
    def features(self, ids):
        model, last = self.target.oracle.model, []
        with model.layers[-1].register_forward_hook(lambda _, __, output: last.append(output)):
            states = [*model(torch.tensor([ids]), output_hidden_states=True).hidden_states[:-1], *last]
        return self.fuse(
            torch.cat([states[i][0] for i in self.config["eagle_aux_hidden_state_layer_ids"] or (2, 3, 3)], -1)
        )

    def step(self, ids, features):
        w, x = self.w, features
        for layer in range(self.config["transformer_layer_config"]["num_hidden_layers"]):
            tensors = {name.split(".", 2)[2]: t for name, t in w.items() if name.startswith(f"layers.{layer}.")}
            if layer:
                inputs = rms_norm(x, tensors["input_layernorm.weight"])
            else:
                normed = rms_norm(x, tensors["hidden_norm.weight"])
                inputs = torch.cat(
                    [rms_norm(w["embed_tokens.weight"][ids], tensors["input_layernorm.weight"]), normed], -1
                )
                x = normed if self.config["norm_before_residual"] else x
            x = x + self._attention(inputs, tensors)
            h = rms_norm(x, tensors["post_attention_layernorm.weight"])
            gate, up = (h @ tensors[f"mlp.{name}_proj.weight"].T for name in ("gate", "up"))
            x = x + (F.silu(gate) * up) @ tensors["mlp.down_proj.weight"].T
        normed = rms_norm(x, w["norm.weight"])
        return normed if self.config["norm_output"] else x, normed @ w["lm_head.weight"].T

    def target_id(self, place):
        return int(place + self.w["d2t"][place] if "d2t" in self.w else place)

    @staticmethod
    def _attention(x, w):
        def heads(name):
            y = (x @ w[f"self_attn.{name}_proj.weight"].T).unflatten(1, (-1, 16)).transpose(0, 1)
            return rms_norm(y, w[norm]) if (norm := f"self_attn.{name}_norm.weight") in w else y

        def rope(y):
            angles = torch.arange(len(x))[:, None] * 500.0 ** -(torch.arange(8).double() / 8)
            turned = torch.complex(*y.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
            return torch.cat([turned.real, turned.imag], -1)

        out = F.scaled_dot_product_attention(rope(heads("q")), rope(heads("k")), heads("v"), is_causal=True)
        return out.transpose(0, 1).flatten(1) @ w["self_attn.o_proj.weight"].T


def flat_eagle3(folder):
    """The golden Llama head as EAGLE and SpecForge store one: a flat config, `midlayer`, a pickle and no embedding."""
    config, weights = families.read(EAGLE3 / "llama")
    flat = config["transformer_layer_config"] | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 48}
    flat["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [0, 2, 4], "use_aux_hidden_state": True}
    kept = {
        n.replace("layers.0.", "midlayer."): t for n, t in weights.items() if not n.startswith(("embed", "input_norm"))
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(flat))
    torch.save(kept, folder / "pytorch_model.bin")
    return folder


def with_eagle3(folder, name):
    target = save_tiny(folder / "target", EAGLE3_TARGET)
    if name != "flat":
        return Headed(target, EAGLE3 / name, Eagle3(EAGLE3 / name, target))
    definition = Eagle3(EAGLE3 / "llama", target)
    definition.config |= {"norm_before_fc": False, "norm_before_residual": False}
    definition.config["eagle_aux_hidden_state_layer_ids"] = [1, 3, 5]
    definition.w["embed_tokens.weight"] = target.oracle.model.embed_tokens.weight.detach().double()
    return Headed(target, flat_eagle3(folder / "head"), definition)


class MTP:
    """The publishers' formulas around a model of one block, which transformers runs."""

    def __init__(self, target, block, extra, offset=0.0):
        self.target, self.block, self.w, self.offset = target.oracle, block.oracle.model, extra, offset

    @torch.no_grad()
    def features(self, ids):
        return self.target.model(torch.tensor([ids]), use_cache=False).last_hidden_state[0]

    def normed(self, ids, features):
        inputs, config = {"enorm": self.target.get_input_embeddings()(ids), "hnorm": features}, self.target.config
        eps = getattr(config, "rms_norm_eps", None) or config.layer_norm_epsilon
        return (rms_norm(x, self.w[name] + self.offset, eps) for name, x in inputs.items())

    @torch.no_grad()
    def step(self, ids, features):
        inputs = torch.cat(list(self.normed(ids, features)), -1) @ self.w["eh_proj"].T
        hidden = self.block(inputs_embeds=inputs[None], use_cache=False).last_hidden_state[0]
        return hidden, self.target.lm_head(hidden)

    def target_id(self, place):
        return int(place)


class PlainResidualMTP(MTP):
    """GLM-5.3's block has no hyper-connections. Here they leave each stream as the one residual would be."""

    def __init__(self, target, block, extra, offset):
        super().__init__(target, block, extra, offset)
        self.target.config.rms_norm_eps = self.target.config.text_config.rms_norm_eps
        layer = self.block.language_model.layers[0]
        layer.attn_hc.forward = layer.ffn_hc.forward = lambda x: (x.new_ones(x.shape[:3]), torch.eye(3), x[:, :, 0])


class StreamsMTP(MTP):
    def as_input(self, streams):
        return streams[None]

    @staticmethod
    def _with_streams(model, ids):
        streams = []
        with model.layers[-1].register_forward_hook(lambda _, __, output: streams.append(output[0])):
            hidden = model(ids[None], use_cache=False).last_hidden_state[0]
        return streams[0], hidden

    @torch.no_grad()
    def features(self, ids):
        return self._with_streams(self.target.model, torch.tensor(ids))[0]

    @torch.no_grad()
    def step(self, ids, features):
        embeddings, streams = self.normed(ids, features)
        inputs = streams @ self.w["h_proj"].T + (embeddings @ self.w["e_proj"].T)[:, None]
        with self.block.layers[0].register_forward_pre_hook(lambda _, given: (self.as_input(inputs), *given[1:])):
            streams, hidden = self._with_streams(self.block, ids)
        return streams, self.target.lm_head(hidden)


class GatedStreamsMTP(StreamsMTP):
    """Qwen4's streams lie end to end, and each has its own part of the norm's weight."""

    @torch.no_grad()
    def step(self, ids, features):
        return super().step(ids, features.view(len(ids), -1, 64))

    def as_input(self, streams):
        return streams.flatten(1)[None]


_ONE_BLOCK = {
    "deepseek_v3": {"first_k_dense_replace": 0},
    "deepseek_v32": {"first_k_dense_replace": 0},
    "deepseek_v4": {"compress_ratios": [0], "num_hash_layers": 0},
    "glm4_moe": {"first_k_dense_replace": 0},
    "glm4_moe_lite": {"mlp_layer_types": ["sparse"]},
    "glm5_next": {"layer_types": ["full_attention"], "mlp_layer_types": ["sparse"], "index_topk_pattern": "F"},
    "glm_moe_dsa": {"first_k_dense_replace": 0, "index_topk_pattern": "F"},
    "nemotron_h": {"hybrid_override_pattern": "*E", "num_hidden_layers": 2},
    "qwen3_5_text": {"layer_types": ["full_attention"]},
    "qwen3_5_moe_text": {"layer_types": ["full_attention"]},
    "qwen3_next": {"layer_types": ["full_attention"], "mlp_only_layers": []},
    "qwen4_text": {"layer_types": ["full_attention"]},
    "qwen4_moe_text": {"layer_types": ["full_attention"]},
    "qwen4_exp_text": {"layer_types": ["full_attention"], "ple_layer_ids": []},
}
MTP_FAMILIES = list(_ONE_BLOCK)


def _save(folder, family, **changes):
    if family in stateful.CONFIGS | stateful.HYBRIDS:
        return stateful.save_stateful(folder, family, **changes)
    return save_tiny(folder, (families.CONFIGS | families.RELATIVES)[family] | changes)


def with_mtp(folder, family):
    """A checkpoint that holds its MTP head under the publisher's names."""
    target = _save(folder / "target", family, **({"mlp_only_layers": [0]} if family == "qwen3_next" else {}))
    block = _save(folder / "block", family, **{"num_hidden_layers": 1} | _ONE_BLOCK[family])
    (config, weights), generator = families.read(target.folder), torch.Generator().manual_seed(2)
    kind = GatedStreamsMTP if family.startswith("qwen4") else StreamsMTP if family == "deepseek_v4" else MTP
    shapes = {"enorm": (64,), "hnorm": (3, 64) if kind is GatedStreamsMTP else (64,)}
    shapes |= {"e_proj": (64, 64), "h_proj": (64, 64)} if kind is not MTP else {"eh_proj": (64, 128)}
    extra = {n: 0.2 * torch.randn(shape, generator=generator) + (len(shape) == 1) for n, shape in shapes.items()}
    tensors = {
        n.removeprefix("model.").removeprefix("language_model."): t for n, t in families.read(block.folder)[1].items()
    }
    tensors = {n: t for n, t in tensors.items() if not n.startswith(("embed", "lm_head", "head."))}
    tensors |= {f"{name}.weight": x.flatten() if name == "hnorm" else x for name, x in extra.items()}
    for name, tensor in tensors.items():
        if family.startswith("qwen"):
            for ours, theirs in {
                "enorm": "pre_fc_norm_embedding",
                "hnorm": "pre_fc_norm_hidden",
                "eh_proj": "fc",
                "e_proj": "fc_embedding",
                "h_proj": "fc_hidden",
            }.items():
                name = theirs + ".weight" if name == f"{ours}.weight" else name
            weights[f"mtp.{name}"] = tensor
        elif family == "nemotron_h":
            name = name.removeprefix("backbone.").replace("norm_f.", "layers.1.final_layernorm.")
            if not name.startswith("embed"):
                weights[f"mtp.{name if name.startswith('layers.') else f'layers.0.{name}'}"] = tensor
        elif family == "glm5_next":
            name = "shared_head.norm.weight" if name == "norm.weight" else name.removeprefix("layers.0.")
            if not name.startswith(("hc_", "visual.")):
                weights[f"model.language_model.layers.{config['num_hidden_layers']}.{name}"] = tensor
        elif family == "deepseek_v4":
            weights[f"mtp.0.{name.removeprefix('layers.0.')}"] = tensor
        else:
            name = "shared_head.norm.weight" if name == "norm.weight" else name.removeprefix("layers.0.")
            weights[f"model.layers.{config['num_hidden_layers']}.{name}"] = tensor
    if family in ("deepseek_v3", "deepseek_v32", "glm4_moe"):
        for name, shared in {"embed_tokens": "model.embed_tokens", "shared_head.head": "lm_head"}.items():
            weights[f"model.layers.{config['num_hidden_layers']}.{name}.weight"] = weights[f"{shared}.weight"].clone()
    if family == "glm5_next":
        kind, config["text_config"]["num_nextn_predict_layers"] = PlainResidualMTP, 1
    save_file(weights, target.folder / "model.safetensors", {"format": "pt"})
    Path(target.folder, "config.json").write_text(
        json.dumps(config | {"num_nextn_predict_layers": 1, "num_mtp_layers": 1})
    )
    shutil.rmtree(block.folder)
    return Headed(target, "mtp", kind(target, block, extra, offset=float(family.startswith("qwen"))))


def with_head(folder, name):
    return with_mtp(folder, name) if name in MTP_FAMILIES else with_eagle3(folder, name.removeprefix("eagle3-"))
