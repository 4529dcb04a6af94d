"""What formats do to a language model."""

from qdsl.evaluation.comparison import evaluate
from qdsl.evaluation.results import Report, Result
from qdsl.evaluation.scores import perplexity

__all__ = ["Report", "Result", "evaluate", "perplexity"]
