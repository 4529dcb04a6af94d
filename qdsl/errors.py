"""The one family of errors."""


class QdslError(Exception):
    """Anything that qdsl refuses or cannot do. The message names the cause."""
