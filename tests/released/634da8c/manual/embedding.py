from transformers import ContinuousBatchingConfig, GenerationConfig
from modeling.integrations.continuous_batching import ContinuousModel

model = ContinuousModel("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
limits = ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=64)
results = model.generate_batch([[504, 3575, 282]], GenerationConfig(max_new_tokens=4), limits)
print([(result.generated_tokens, result.error) for result in results.values()])

import torch
import modeling
from modeling.attention import ForwardBatch, attach_state, state_parts

model = modeling.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
cache = [{part.name: torch.empty(8, 16, *part.shape) for part in parts} for parts in state_parts(model)]
attach_state(model, cache, page_size=16)

batch = ForwardBatch.from_block_table(torch.tensor([[3], [5]]), q_lens=[2, 1], kv_lens=[2, 1], page_size=16)
logits = model.logits(model(torch.tensor([504, 3575, 504]), batch))
