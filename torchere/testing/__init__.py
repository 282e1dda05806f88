"""The conformance kit: does a plugin keep the promises that users rely on?"""

from torchere.testing.checking import NOT_MADE, BrokenPromiseError, check_plugin, check_promises

__all__ = ["NOT_MADE", "BrokenPromiseError", "check_plugin", "check_promises"]
