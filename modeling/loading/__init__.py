"""From a folder or hub id to a filled model. No code from a checkpoint is ever run."""
