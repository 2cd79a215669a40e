"""A checkpoint's tokenizer, including those whose published class is remote code."""
