"""Every checkpoint of a training run, compared with its base."""
