import modeling

lm = modeling.from_pretrained("runs/helpdesk/checkpoint-24")  # finds its base; the adapter is named "default"
lm.load_adapter("runs/helpdesk/checkpoint-12", name="early")  # loading also activates

pair = ("Message: My watch is broken.\nDesk:", " cedar")
late, early, base = lm.score([pair] * 3, adapter=["default", "early", None])
lm.set_adapter(None)  # the base, bit for bit

from transformers import AutoModelForCausalLM

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
lm.update_weights(name)  # a whole checkpoint with the same config, as a folder or hub id
live = AutoModelForCausalLM.from_pretrained(name)
lm.update_weights(live.state_dict())  # a live transformers model, or any part of one
