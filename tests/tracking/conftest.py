from tests.tuning.searches import searched

__all__ = ["searched"]
