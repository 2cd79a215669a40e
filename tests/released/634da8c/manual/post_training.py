import modeling

lm = modeling.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
rows = [{"prompt": "Name a colour.", "words": 8}, {"prompt": "Name a fruit.", "words": 3}]


def brief(row, output):
    return len(output.split()) <= row["words"]


print(modeling.evaluate(lm, rows, chat=True, scorer=brief, samples=4, max_new_tokens=12).metrics)

lm.sleep()  # the KV cache is dropped, and the weights wait on the host
lm.wake()

lm.sleep(keep_weights=False)  # where new weights will come anyway
lm.wake()
lm.update_weights("HuggingFaceTB/SmolLM2-135M-Instruct")  # or a trainer's state_dict(), whole or in parts
