"""vLLM's FlashAttention backend, less some work on the CPU that our decode kernel does not need.

It is not for models with sliding windows: vLLM's builder learns of those only if its first build is not a fast one.
"""

from typing import Any

from modeling.integrations.hosted import interface
from modeling.integrations.vllm import flash_cache

_flash = interface("vllm.v1.attention.backends.flash_attn")
FlashAttentionBackend: Any = _flash.FlashAttentionBackend
FlashAttentionMetadataBuilder: Any = _flash.FlashAttentionMetadataBuilder


class MetadataBuilder(FlashAttentionMetadataBuilder):
    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        """`fast_build` leaves FlashAttention to schedule its own work. A graph's capture and replays agree on it."""
        few_tokens = common_attn_metadata.num_actual_tokens <= flash_cache.MAX_REQUESTS
        return super().build(common_prefix_len, common_attn_metadata, fast_build or few_tokens)


class FlashBackend(FlashAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type:
        return MetadataBuilder
