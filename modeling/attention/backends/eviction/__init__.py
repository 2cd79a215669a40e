"""The `eviction` backend, and the policies that score tokens for it."""
