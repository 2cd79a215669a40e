"""Each option of loading, sampling and evaluation once: its type, default, check and help."""
