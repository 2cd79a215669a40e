"""What the producers' scripts share. They run in a folder that holds `base`, each in its producer's environment."""

import json
from pathlib import Path

IDS = [1, 40, 50, 60, 70, 80, 90, 100]
PAIRS = [(f"What is {n} and {n}?", f"It is {n + n}.") for n in range(8)]


def record(folder, values):
    """Keep what the producer's own model in memory computes, as what loading `folder` must give."""
    path = Path("expected.json")
    expected = json.loads(path.read_text()) if path.exists() else {}
    expected[str(Path(folder).resolve().relative_to(Path.cwd()))] = values
    path.write_text(json.dumps(expected, indent=1))


def logprobs(logits):
    """Those of IDS after the first, from torch's logits [tokens, vocabulary]."""
    return logits.float().log_softmax(-1)[range(len(IDS) - 1), IDS[1:]].tolist()


def outputs(model):
    """A language model's `logprobs`, or a reward model's score."""
    import torch

    training, ids = model.training, torch.tensor([IDS])
    for module in model.modules():  # Otherwise bitsandbytes may repack its weights for inference in bfloat16.
        module.support_avx512bf16_for_cpu = False
    with torch.no_grad():
        output = model.eval()(input_ids=ids, attention_mask=torch.ones_like(ids))
    model.train(training)
    if hasattr(model, "v_head"):
        return [output[2][0, -1].item()]
    return output.logits[0].tolist() if output.logits.dim() == 2 else logprobs(output.logits[0])


def record_trainers(final=True):
    """Record each checkpoint of every transformers `Trainer`, and its output folder if the `final` model goes there."""
    from transformers import Trainer, TrainerCallback

    class Recorder(TrainerCallback):
        def on_save(self, args, state, control, model, **kwargs):
            record(Path(args.output_dir, f"checkpoint-{state.global_step}"), outputs(model))

        def on_train_end(self, args, state, control, model, **kwargs):
            if final:
                record(args.output_dir, outputs(model))

    train = Trainer.train

    def train_and_record(self, *args, **kwargs):
        self.add_callback(Recorder())
        return train(self, *args, **kwargs)

    Trainer.train = train_and_record


def write_rows(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def conversation(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
