"""Sequence classifiers and reward models, which have the head `score` in place of the LM head."""

from typing import Any

from modeling import checks
from modeling.layers import CausalLM, Head


class ClassifierHead(Head):
    """The last hidden state to a logit for each label. Like any head, it is never quantised."""

    def __init__(self, hidden: int, labels: int) -> None:
        super(Head, self).__init__(hidden, labels)


def is_classifier(config: Any) -> bool:
    return any(str(name).endswith("ForSequenceClassification") for name in getattr(config, "architectures", None) or ())


def make_classifier(model: CausalLM) -> None:
    """Put the head `score` in place of the LM head, on the meta device."""
    labels = checks.integer("The number of labels", model.config.num_labels, least=1)
    model.add_module("score", ClassifierHead(model.remove_lm_head().weight.shape[1], labels))
