import modeling

lm = modeling.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", attention="hip_attention")
print(lm.complete(["The capital of France is"], max_new_tokens=8)[0].text)
