"""The conformance kit: does a plugin keep the promises that users rely on?"""

from torchere.testing.promises import BrokenPromiseError, check_plugin, check_promises

__all__ = ["BrokenPromiseError", "check_plugin", "check_promises"]
