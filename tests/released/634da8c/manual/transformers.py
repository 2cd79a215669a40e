import modeling
from transformers import AutoTokenizer

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model = modeling.from_pretrained(name, dtype="auto", device_map="auto").eval()  # was AutoModelForCausalLM
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")

batch = tokenizer(["The capital of France is", "Two and two"], padding=True, return_tensors="pt").to(model.device)
print(model(**batch, labels=batch.input_ids).loss)
print(tokenizer.batch_decode(model.generate(**batch, max_new_tokens=8)))
