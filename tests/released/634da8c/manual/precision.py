import modeling

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
lm = modeling.from_pretrained(name, quantize="int8")  # rounds a plain checkpoint; a quantised one needs no option
lm = modeling.from_pretrained(name, kv_cache_dtype="fp8_e4m3")  # one byte a value in the cache
lm = modeling.from_pretrained(name, deterministic=True)  # results that do not depend on the batch
