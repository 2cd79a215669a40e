"""Shards a model as the options ask."""

from modeling.layers import CausalLM
from modeling.options.loading import LoadOptions
from modeling.parallel.expert_parallel import apply_expert_parallel
from modeling.parallel.process_group import Ranks
from modeling.parallel.tensor_parallel import apply_tensor_parallel


def parallelize(model: CausalLM, options: LoadOptions, ranks: Ranks) -> list[str]:
    """Leave a model on the meta device with one rank's shard. Returns lines for `explain`."""
    lines = [f"data_parallel={options.data_parallel}: so many copies share out what is evaluated"]
    lines *= options.data_parallel > 1
    if options.ranks_per_copy == 1:
        return lines
    name = "tensor" if options.tensor_parallel > 1 else "expert"
    total = model.parameter_count
    details = (apply_tensor_parallel if name == "tensor" else apply_expert_parallel)(model, ranks)
    local_count = model.parameter_count
    model.parameters_on_other_ranks = total - local_count
    lines.append(f"{name}_parallel={ranks.size}: rank {ranks.rank} holds {local_count:,} parameters")
    return lines + [f"  {line}" for line in [*details, "all else, with embeddings and head: whole on every rank"]]
