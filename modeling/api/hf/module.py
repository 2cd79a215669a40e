"""What scripts call on a transformers model besides `forward` and `generate`."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from modeling.errors import ModelingError
from modeling.layers import CausalLM, Embedding
from modeling.loading.weights import weight_bytes


class ModuleMethods:
    """Device and dtype are settled at load, along with kernels and cache. Calls that would change them are refused."""

    device: torch.device
    dtype: torch.dtype
    generation_config: Any
    training = False
    main_input_name = "input_ids"
    input_modalities: tuple[str, ...] = ("text",)
    output_modalities = ("text",)

    @property
    def model(self) -> CausalLM:
        raise NotImplementedError

    def eval(self) -> Self:
        return self

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise ModelingError("This model cannot train. Train with transformers, and pass update_weights the result.")
        return self

    def to(self, *arguments: Any, **options: Any) -> Self:
        try:
            device, dtype, *_ = torch._C._nn._parse_to(*arguments, **options)
        except (RuntimeError, TypeError) as error:
            raise ModelingError(f"to() takes a device or a dtype, not {arguments or options}.") from error
        if dtype not in (None, self.dtype):
            raise ModelingError(f"The model is in {self.dtype}. To change that, pass dtype={dtype} to from_pretrained.")
        if device and (device.type != self.device.type or device.index not in (None, self.device.index or 0)):
            raise ModelingError(
                f"The model is on {self.device}. To change that, pass device='{device}' to from_pretrained."
            )
        return self

    def cuda(self, device: int | str | torch.device | None = None) -> Self:
        return self.to(f"cuda:{device}" if isinstance(device, int) else device or "cuda")

    def cpu(self) -> Self:
        return self.to("cpu")

    def half(self) -> Self:
        return self.to(torch.float16)

    def bfloat16(self) -> Self:
        return self.to(torch.bfloat16)

    def parameters(self) -> Iterator[nn.Parameter]:
        return self.model.parameters()

    def num_parameters(self) -> int:
        return self.model.parameter_count

    def can_generate(self) -> bool:
        return True

    def _prepare_generation_config(self, generation_config: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
        """A pipeline calls this for its own config, and for the options that are not of generation."""
        config = copy.deepcopy(generation_config or self.generation_config)
        unused = config.update(**options)
        if not config.do_sample and "temperature" not in options:
            config.temperature = None  # It is the pipeline's default, which greedy decoding would refuse.
        return config, unused

    def compute_transition_scores(
        self,
        sequences: Tensor,
        scores: Sequence[Tensor],
        beam_indices: Tensor | None = None,
        normalize_logits: bool = False,
    ) -> Tensor:
        """[rows, new tokens]: the score of each token that `generate` chose, and 0 after a beam's end."""
        if not scores or (
            beam_indices is None and (len(scores) > sequences.shape[1] or len(scores[0]) != len(sequences))
        ):
            raise ModelingError("scores must be those that generate gave for sequences, with output_scores=True.")
        device = scores[0].device
        every_row = torch.arange(len(sequences))[:, None].expand(-1, len(scores))
        rows = (every_row if beam_indices is None else beam_indices).to(device).long()
        chosen = sequences[:, -rows.shape[1] :].to(device)
        steps = (step.log_softmax(-1) if normalize_logits else step for step in scores[: rows.shape[1]])
        picked = torch.stack([step[rows[:, i], chosen[:, i]] for i, step in enumerate(steps)], 1)
        return picked.masked_fill(rows < 0, 0)

    def get_input_embeddings(self) -> nn.Module:
        return next(module for module in self.model.modules() if isinstance(module, Embedding | nn.Embedding))

    def get_output_embeddings(self) -> nn.Module | None:
        return self.model.lm_head

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """By our names, under which projections such as `qkv_proj` are fused."""
        return self.model.named_parameters()

    def get_memory_footprint(self, return_buffers: bool = True) -> int:
        return weight_bytes(self.model, self.dtype)

    def tie_weights(self) -> None:
        """Loading has tied them."""

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        return self.train(requires_grad)

    def named_modules(self, *_: Any, **__: Any) -> NoReturn:
        """Refused. It is the first thing that peft calls when it wraps a model."""
        raise ModelingError(
            "This model cannot be wrapped, by peft or others. To use an adapter, call lm.load_adapter(folder) in place "
            "of PeftModel.from_pretrained(lm, folder). Its own modules are in lm.model."
        )

    modules = named_modules

    def resize_token_embeddings(self, *_: Any, **__: Any) -> NoReturn:
        raise ModelingError(
            "resize_token_embeddings would add untrained rows. A fine-tune brings its own vocabulary: "
            "pass its folder to load_adapter or from_pretrained, and drop this call."
        )

    def float(self) -> Self:
        return self.to(torch.float32)
