"""`lm.embed`: each text's last hidden state, as a unit vector."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.api.text.prompts import Prompt, Prompts
from modeling.arrays import Array, upload
from modeling.engine.engine import Engine
from modeling.engine.request import Job, Request
from modeling.errors import ModelingError


def embed(engine: Engine, encoders: Sequence[Prompts], texts: Sequence[Prompt]) -> Tensor:
    requests = []
    for index, (encoder, text) in enumerate(zip(encoders, texts, strict=True)):
        tokens = encoder.prompt(text, f"text {index}")
        requests.append(Request(tokens, wanted=np.array([len(tokens) - 1]), adapter=encoder.adapter))
    vectors = torch.empty(len(texts), engine.model.config.hidden_size, dtype=torch.float32, device=engine.device.torch)

    def reader(hidden: Tensor, numbers: Array) -> None:
        vectors[upload(numbers, vectors.device)] = F.normalize(hidden.float(), dim=1)

    engine.run(Job(requests, reader))
    if not vectors.isfinite().all():
        raise ModelingError("The model's hidden states are not finite. If it runs in float16, try bfloat16 or float32.")
    return vectors
