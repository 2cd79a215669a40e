"""Acceptance and wall time of speculation with real weights: SmolLM2-360M-Instruct in float32 on the CPU.

Each request runs alone and is new to the drafter. The time is that of the whole greedy call, prefill included.
Acceptance by temperature is counted over all prompts, with a fixed number of drafts.
"""

from collections.abc import Iterator

import modeling
from benchmarks.measure import Figure, wall_seconds

TARGET, SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
_CODE = """def load_orders(path):
    orders = []
    with open(path) as handle:
        for line in handle:
            name, count, price = line.strip().split(",")
            orders.append({"name": name, "count": int(count), "price": float(price)})
    return orders


def total_price(orders, discount=0.0):
    total = 0.0
    for order in orders:
        total += order["count"] * order["price"]
    return round(total * (1 - discount), 2)
"""
_NOTICE = (
    "The town libary will be closed from Monday to Wednesday while the heating is repaired. Books that are due on "
    "those days can be returned on Thursday without a fine. The reading group will meet in the school hall instead, "
    "at the usual time of seven in the evening. Parking behind the building stays open, but the side entrance is "
    "blocked by scaffolding. We are sorry for the trouble, and we look forward to seeing you again soon."
)
TASKS = {
    "editing": [
        f"Rename the function total_price to order_total. Give the whole code again.\n\n```python\n{_CODE}```",
        f"Correct the spelling in this text, and change nothing else.\n\n{_NOTICE}",
    ],
    "extraction": [
        f"{_NOTICE}\n\nList each thing that changes for visitors, one to a line.",
        f"```python\n{_CODE}```\n\nList the name and the parameters of each function.",
    ],
    "open questions": ["Why is the sky blue?", "How would you plan a small vegetable garden?"],
}


def _measure(speculate: str | None) -> Iterator[tuple[str, float, str]]:
    with modeling.from_pretrained(TARGET, device="cpu", speculate=speculate) as lm:
        lm.complete(["Once upon a time"], max_new_tokens=8)
        for task, prompts in TASKS.items():
            before = lm.stats
            chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
            seconds = wall_seconds(lambda chats=chats: [lm.chat(chat, max_new_tokens=160) for chat in chats])
            done = {name: value - getattr(before, name) for name, value in vars(lm.stats).items()}
            tokens = done["generated_tokens"]
            note = f"{tokens / done['steps']:.2f} tokens a step"
            note += f", {done['accepted_tokens']} of {done['drafted_tokens']} drafts accepted"
            yield task, tokens / seconds, note


def _acceptance() -> Iterator[Figure]:
    chats = [[{"role": "user", "content": prompt}] for prompts in TASKS.values() for prompt in prompts]
    for temperature in (0, 0.6, 1):
        with modeling.from_pretrained(TARGET, device="cpu", speculate=SMALL, draft_tokens=4) as lm:
            lm.chat(chats, max_new_tokens=160, temperature=temperature, seed=0)
            gained, note = lm.stats.tokens_per_verification, f"{lm.stats.verifications} verifications"
            yield Figure(f"135M, 4 drafts, temperature {temperature}", gained or 1.0, "tokens a step", note=note)


def run() -> Iterator[Figure]:
    plain = {task: rate for task, rate, _ in _measure(None)}
    for name, speculate in (("suffix", "suffix"), ("135M", SMALL)):
        for task, rate, note in _measure(speculate):
            target = 2 * plain[task] if (name, task) == ("suffix", "editing") else None
            note = f"{rate / plain[task]:.2f} times {plain[task]:.1f}; {note}"
            yield Figure(f"{name}, {task}", rate, "tok/s", target=target, note=note)
    yield from _acceptance()
