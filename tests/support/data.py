"""Reads examples as `evaluate` would, without making a task of them."""

from modeling.evaluation.data import examples
from modeling.evaluation.data.hf_datasets import Selection
from modeling.options.evaluation import EvaluationOptions


def read_examples(data, **options):
    return examples.read_examples(data, EvaluationOptions(**options), Selection(options.get("split")))
