import modeling

lm = modeling.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", speculate="suffix")
lm.complete(["one two three four, one two three four, one two"], max_new_tokens=32)
print(lm.stats.accepted_tokens, "of", lm.stats.drafted_tokens)

from modeling.speculation import Drafter, Drafts


class Repeat(Drafter):
    def propose(self, requests):
        return Drafts.from_lists([request.tokens[-1:].repeat(request.limit) for request in requests])


modeling.registry.register_drafter("repeat", Repeat)  # or the entry point group modeling.drafters
