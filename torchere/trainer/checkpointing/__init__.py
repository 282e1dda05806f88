"""What a checkpoint holds, and how a run goes on from one.

``saving.py`` and ``restoring.py`` ask each part for its state and give it back. The fit loop's own is kept by
``loop_state.py``, and ``resume.py`` returns to it.
"""
