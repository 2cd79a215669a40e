"""SFT, DPO and GRPO with TRL on one LoRA, with a sweep after each stage against the one before. It needs trl and peft.

    python examples/post_train.py runs/stages

The made-up task is to route a customer's message to a desk. SFT teaches the desks' names in wordy answers, DPO prefers
short answers, and GRPO rewards an answer that is the right name and nothing else.
"""

import argparse
from pathlib import Path

import trl
from datasets import Dataset
from peft import LoraConfig, PeftModel
from train_lora import HELD_OUT, MESSAGES, TRAINED_ON
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

import modeling
from modeling.integrations import rollout_func

NEW_TOKENS = 10


def questions(products: list[str]) -> list[dict]:
    return [
        {"prompt": f"Message: {message.format(product)}\nDesk:", "desk": desk}
        for product in products
        for desk, messages in MESSAGES.items()
        for message in messages
    ]


def demonstrations(rows: list[dict]) -> list[dict]:
    endings = ["", " desk will help you.", " desk will help you."]
    return [
        {"prompt": row["prompt"], "completion": f" {row['desk']}{endings[i // 12 % 3]}"} for i, row in enumerate(rows)
    ]


def preferences(rows: list[dict]) -> list[dict]:
    return [
        {"prompt": row["prompt"], "chosen": f" {row['desk']}", "rejected": f" {row['desk']} desk will help you."}
        for row in rows
    ]


def routing(row: dict, content: str) -> dict[str, bool]:
    return {"name_alone": content.strip() == row["desk"], "right_desk": content.split()[:1] == [row["desk"]]}


def reward(completions: list[str], desk: list[str], **_: object) -> list[float]:
    return [sum(routing({"desk": name}, text).values()) / 2 for text, name in zip(completions, desk, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="the folder for the three runs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=24, help="of SFT; the other stages take a quarter of them")
    parser.add_argument("--limit", type=int, default=24, help="the held-out examples of each sweep")
    arguments = parser.parse_args()

    set_seed(0)
    rows, held_out = questions(TRAINED_ON), questions(HELD_OUT)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def model(after: str | None = None) -> object:
        base = AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32")
        return PeftModel.from_pretrained(base, arguments.output / after, is_trainable=True) if after else base

    def settings(stage: str, steps: int, learning_rate: float) -> dict:
        plain = {"bf16": False, "gradient_checkpointing": False, "dataloader_pin_memory": False, "report_to": "none"}
        run = {"output_dir": str(arguments.output / stage), "max_steps": max(steps, 1), "save_strategy": "no"}
        return plain | run | {"learning_rate": learning_rate, "per_device_train_batch_size": 8}

    def train_and_judge(trainer: object, stage: str, before: str | None) -> None:
        trainer.train()
        trainer.save_model()
        trainer.save_state()
        result = modeling.sweep(
            arguments.output / stage,
            {"routing": held_out, "preferences": preferences(held_out)},
            baseline=arguments.output / before if before else arguments.model,
            scorer=routing,
            samples=2,
            stop="\n",
            max_new_tokens=4 * NEW_TOKENS,
            limit=arguments.limit,
        )
        print(f"\n{stage} against {before or 'the base'}\n\n{result}\nReport: {result.report}\n")

    sft = trl.SFTTrainer(
        model(),
        args=trl.SFTConfig(**settings("sft", arguments.steps, 2e-3)),
        train_dataset=Dataset.from_list(demonstrations(rows)),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    train_and_judge(sft, "sft", None)

    dpo = trl.DPOTrainer(
        model("sft"),
        args=trl.DPOConfig(**settings("dpo", arguments.steps // 4, 5e-5)),
        train_dataset=Dataset.from_list(preferences(rows)),
        processing_class=tokenizer,
    )
    train_and_judge(dpo, "dpo", "sft")

    sampling = {"num_generations": 4, "max_completion_length": NEW_TOKENS, "gradient_accumulation_steps": 2}
    grpo = trl.GRPOTrainer(
        model("dpo"),
        reward_funcs=reward,
        args=trl.GRPOConfig(**settings("grpo", arguments.steps // 4, 2e-4), **sampling),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        rollout_func=rollout_func,
    )
    train_and_judge(grpo, "grpo", "dpo")


if __name__ == "__main__":
    main()
