import modeling

lm = modeling.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
first, second = lm.complete(["1, 2, 3,", "Monday, Tuesday,"], max_new_tokens=8, stop="\n")
print(first.text, first.token_ids, first.finish_reason)

for piece in lm.stream([{"role": "user", "content": "Name a colour."}], max_new_tokens=16):
    print(piece, end="")
print(lm.stats.computed_tokens, lm.stats.reused_tokens)
