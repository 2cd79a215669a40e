import json

import modeling

lm = modeling.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
question = [{"role": "user", "content": "What is the capital of France?"}]
schema = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
print(json.loads(lm.chat(question, json_schema=schema).content))
print(lm.chat(question, choices=["Paris", "Lyon"]).text)
