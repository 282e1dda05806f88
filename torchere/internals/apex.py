"""The private state of NVIDIA Apex's automatic mixed precision."""

from importlib import import_module


def unpatch_torch() -> None:
    """Put back the functions of torch that ``amp.initialize`` replaced at level O1. Apex has no public way back."""
    import_module("apex.amp._amp_state")._amp_state.handle._deactivate()
