"""Sparse attention: DeepSeek's indexer and KV compressor, and Double Sparsity."""
