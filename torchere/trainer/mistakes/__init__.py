"""Mistakes that can be seen while a model trains. Each gets one warning with the fix, and changes no result."""

from torchere.trainer.mistakes.checks import Mistakes

__all__ = ["Mistakes"]
