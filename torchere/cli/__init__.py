"""A command line for a training program. ``main`` is the ``torchere`` command."""

from torchere.command import main

__all__ = ["main"]
