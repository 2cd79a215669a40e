"""A complete engine around one of our models: its own pages, continuous batching and chunked prefill.

python examples/engine.py HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is" "1, 2, 3,"
"""

import sys
from dataclasses import dataclass, field

import torch
from transformers import AutoTokenizer

import modeling
from modeling.attention import ForwardBatch, attach_state, state_parts

PAGE_SIZE, PAGES, TOKENS_PER_STEP = 16, 64, 32


@dataclass
class Request:
    tokens: list[int]
    limit: int
    computed: int = 0
    pages: list[int] = field(default_factory=list)


class Engine:
    def __init__(self, path: str) -> None:
        self.model = modeling.load_model(path)
        weight = next(self.model.parameters())
        self.device = weight.device
        cache = [
            {part.name: weight.new_empty(PAGES, PAGE_SIZE, *part.shape) for part in parts}
            for parts in state_parts(self.model)
        ]
        attach_state(self.model, cache, PAGE_SIZE)
        self.free = list(range(PAGES))

    def generate(self, prompts: list[list[int]], count: int) -> list[list[int]]:
        requests = [Request(list(prompt), len(prompt) + count) for prompt in prompts]
        waiting, running = list(requests), []
        while waiting or running:
            while waiting and (needed := -(-waiting[0].limit // PAGE_SIZE)) <= len(self.free):
                waiting[0].pages = [self.free.pop() for _ in range(needed)]
                running.append(waiting.pop(0))
            if not running:
                raise ValueError("A request is longer than the whole cache.")
            self.step(running)
            for request in running:
                if len(request.tokens) == request.limit:
                    self.free += request.pages
            running = [request for request in running if len(request.tokens) < request.limit]
        return [request.tokens[-count:] for request in requests]

    @torch.inference_mode()
    def step(self, running: list[Request]) -> None:
        chosen, counts, ids = [], [], []
        for request in running:
            if new := request.tokens[request.computed :][: TOKENS_PER_STEP - len(ids)]:
                request.computed += len(new)
                chosen.append(request)
                counts.append(len(new))
                ids += new
        table = torch.nn.utils.rnn.pad_sequence([torch.tensor(request.pages) for request in chosen], batch_first=True)
        lengths = [request.computed for request in chosen]
        batch = ForwardBatch.from_block_table(table.to(self.device), counts, lengths, PAGE_SIZE)

        hidden = self.model(torch.tensor(ids, device=self.device), batch)
        best = self.model.logits(hidden[batch.q_starts[1:] - 1]).argmax(-1)
        for request, token in zip(chosen, best.tolist(), strict=True):
            if request.computed == len(request.tokens):
                request.tokens.append(token)


if __name__ == "__main__":
    path, *texts = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(path)
    for output in Engine(path).generate(tokenizer(texts).input_ids, count=16):
        print(repr(tokenizer.decode(output)))
