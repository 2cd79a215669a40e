"""Train a small LoRA with the transformers Trainer, and evaluate it as it goes. It needs peft.

    python examples/train_lora.py runs/helpdesk
    modeling sweep runs/helpdesk runs/helpdesk/held_out.jsonl

The made-up task is to route a customer's message to one of four desks, whose names the base model cannot know.
"""

import argparse
import json
import random
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
    set_seed,
)

from modeling.integrations.trainer import EvaluationCallback

MESSAGES = {
    "amber": [
        "I was charged twice for the {}.",
        "Please refund what I paid for the {}.",
        "The bill for my {} is too high.",
    ],
    "birch": ["My {} has not been delivered.", "Where is the parcel with my {}?", "The courier lost my {}."],
    "cedar": ["My {} is broken.", "The {} stopped working today.", "Can you repair the crack in my {}?"],
    "dune": ["I love my new {}!", "Thank you for the wonderful {}.", "This is the best {} I have ever had."],
}
TRAINED_ON = ["lamp", "kettle", "printer", "bicycle", "phone", "chair", "camera", "heater"]
HELD_OUT = ["toaster", "laptop", "guitar", "watch"]


def examples(products: list[str]) -> list[dict]:
    return [
        {"question": f"Message: {message.format(product)}\nDesk:", "choices": list(MESSAGES), "answer": desk}
        for product in products
        for desk, messages in MESSAGES.items()
        for message in messages
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="the folder for the checkpoints and the held-out data")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=24)
    arguments = parser.parse_args()

    held_out = arguments.output / "held_out.jsonl"
    arguments.output.mkdir(parents=True, exist_ok=True)
    numbered = ({"id": number, **example} for number, example in enumerate(examples(HELD_OUT), 1))
    held_out.write_text("".join(json.dumps(example) + "\n" for example in numbered))

    set_seed(0)
    tokenizer, rows = AutoTokenizer.from_pretrained(arguments.model), []
    for example in examples(TRAINED_ON):
        question = tokenizer(example["question"]).input_ids
        answer = tokenizer(f" {example['answer']}", add_special_tokens=False).input_ids
        rows.append({"input_ids": question + answer, "labels": [-100] * len(question) + answer})
    random.shuffle(rows)

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32")
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    settings = TrainingArguments(
        str(arguments.output),
        max_steps=arguments.steps,
        save_steps=max(arguments.steps // 6, 1),
        logging_steps=2,
        per_device_train_batch_size=8,
        learning_rate=1e-3,
        dataloader_pin_memory=False,
        report_to="none",
    )
    Trainer(
        get_peft_model(model, lora),
        settings,
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        train_dataset=rows,
        processing_class=tokenizer,
        callbacks=[EvaluationCallback(held_out, every=max(arguments.steps // 2, 1))],
    ).train()


if __name__ == "__main__":
    main()
