"""Language models defined once against RadixAttention, with backend, cache and device chosen at load time."""

from modeling import registry
from modeling.errors import ModelingError
from modeling.evaluation.comparison import Sweep
from modeling.evaluation.evaluate import Evaluation, evaluate
from modeling.evaluation.sweep import sweep
from modeling.loading.assembly import load_model
from modeling.runtime.completion import Completion
from modeling.runtime.language_model import LanguageModel
from modeling.runtime.load import from_config, from_pretrained
from modeling.runtime.perplexity import Perplexity
from modeling.runtime.scoring import Score

__version__ = "0.1.0"
__all__ = [
    "Completion",
    "Evaluation",
    "LanguageModel",
    "ModelingError",
    "Perplexity",
    "Score",
    "Sweep",
    "evaluate",
    "from_config",
    "from_pretrained",
    "load_model",
    "registry",
    "sweep",
]
