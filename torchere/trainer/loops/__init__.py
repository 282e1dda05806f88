"""What happens in which order: ``fit.py``, ``evaluate.py`` and ``predict.py``.

``automatic.py`` and ``manual.py`` turn a training batch into calls of ``torchere.optimization.Update``.
"""
