"""Language models defined once against RadixAttention, with backend, cache and device chosen at load time."""

from modeling import registry, speculation
from modeling.api.completion import Completion
from modeling.api.language_model import LanguageModel
from modeling.api.load import from_config, from_pretrained, load_model
from modeling.api.perplexity import Perplexity
from modeling.api.scoring import Score
from modeling.batch_jobs.job import BatchResult, batch
from modeling.errors import ModelingError
from modeling.evaluation.evaluate import Evaluation, evaluate
from modeling.evaluation.metrics.judge import Judge
from modeling.evaluation.metrics.scorers import ScorerError
from modeling.evaluation.sweep.compare import compare
from modeling.evaluation.sweep.comparison import Sweep, Sweeps
from modeling.evaluation.sweep.sweep import sweep

__version__ = "0.1.0"
__all__ = [
    "BatchResult",
    "Completion",
    "Evaluation",
    "Judge",
    "LanguageModel",
    "ModelingError",
    "Perplexity",
    "Score",
    "ScorerError",
    "Sweep",
    "Sweeps",
    "batch",
    "compare",
    "evaluate",
    "from_config",
    "from_pretrained",
    "load_model",
    "registry",
    "speculation",
    "sweep",
]
