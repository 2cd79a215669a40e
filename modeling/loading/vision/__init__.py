"""The vision tower and image processor of a checkpoint, both from transformers."""
