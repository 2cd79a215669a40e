"""Import this first, to run the makers' wheel of vLLM on a CPU. As a script, it is the command `vllm`.

The wheel has no CPU kernels, so six of its operations are given here in Python. Scheduler, block manager, prefix cache,
loader and attention layer are vLLM's own.
"""

import importlib.util
import os
from importlib.metadata import version

from packaging.version import Version

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    OMP_NUM_THREADS="1",
)
if Version(version("vllm")) >= Version("0.35"):  # Their model runner's own Triton kernels run in the interpreter.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

import torch
from llvmlite.binding import ffi

ops = importlib.import_module("vllm._cpu_ops" if importlib.util.find_spec("vllm._cpu_ops") else "vllm._custom_ops")


def slot_mapping(query_start_loc, positions, block_table, out, block_size):
    request = torch.repeat_interleave(query_start_loc.diff().long())
    positions = positions[: len(request)]
    out[: len(request)] = block_table[request, positions // block_size] * block_size + positions % block_size


def store(key, value, key_cache, value_cache, slots, *_, **__):
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots // cache.shape[2], :, slots % cache.shape[2]] = new[: len(slots)]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, **features):
    for request, length in enumerate(seq_lens.tolist()):
        rows = slice(*query_start_loc[request : request + 2].tolist())
        k, v = (
            cache[block_table[request]].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache)
        )
        k, v = (x.repeat_interleave(query.shape[1] // len(x), 0) for x in (k, v))
        scores = query[rows].transpose(0, 1) @ k.mT * scale
        distance = torch.arange(length - scores.shape[1], length)[:, None] - torch.arange(length)
        if cap := features["softcap"]:
            scores = cap * (scores / cap).tanh()
        if features["alibi_slopes"] is not None:
            scores = scores - features["alibi_slopes"][:, None, None] * distance
        window = features["sliding_window"] if features["sliding_window"] > 0 else length
        scores = scores.masked_fill((distance < 0) | (distance >= window), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        total = total if features["s_aux"] is None else total.logaddexp(features["s_aux"][:, None, None])
        output[rows] = ((scores - total).exp() @ v.nan_to_num()).transpose(0, 1)


def attend_latents(out, query, cache, scale, block_table, seq_lens):
    for request, length in enumerate(seq_lens.tolist()):
        latents = cache[block_table[request]].flatten(0, 1)[:length]
        out[request] = (query[request] @ latents.T * scale).softmax(-1) @ latents[:, : out.shape[-1]]


# As a worker starts, vLLM 0.31 reads `vars` of every module's globals. llvmlite would look for a function `__dict__`.
ffi.lib._fntab["__dict__"] = {}
ops.mla_decode_kvcache_cpu = attend_latents
torch.ops._C.init_cpu_memory_env = lambda *_: None
torch.ops._C.compute_slot_mapping_kernel_impl = slot_mapping
ops.cpu_attn_get_scheduler_metadata = lambda **_: None
ops.cpu_attn_reshape_and_cache = store
ops.cpu_attention_with_kv_cache = attend


if __name__ == "__main__":
    importlib.import_module("vllm.entrypoints.cli.main").main()
