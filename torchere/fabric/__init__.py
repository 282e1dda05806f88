"""For a program that keeps its own loop."""

from torchere.fabric.fabric import Fabric
from torchere.fabric.module import FabricModule, is_wrapped

__all__ = ["Fabric", "FabricModule", "is_wrapped"]
