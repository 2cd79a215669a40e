"""The scheduler, the runner, and the object that `from_pretrained` returns."""
