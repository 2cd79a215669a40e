"""Paged attention: dense (MHA and GQA) and MLA, with RoPE and the KV cache write."""
