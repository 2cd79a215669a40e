import modeling

lm = modeling.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
print(lm.chat([{"role": "user", "content": "What is the capital of France?"}]).text)
print([score.logprob for score in lm.score([("The sky is", " blue"), ("The sky is", " cheese")])])
