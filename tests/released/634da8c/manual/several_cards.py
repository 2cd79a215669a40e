import os

import modeling

ranks = int(os.environ.get("WORLD_SIZE", 1))  # This model's 9 heads allow 1, 3 or 9.
with modeling.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", tensor_parallel=ranks) as lm:
    print(lm.complete(["The capital of France is"], max_new_tokens=8)[0].text)
