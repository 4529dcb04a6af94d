"""What formats do to a language model."""

from qdsl.evaluation.comparison import Report, Result, evaluate
from qdsl.evaluation.scores import perplexity

__all__ = ["Report", "Result", "evaluate", "perplexity"]
