"""Every use of another library's private name, so that a new release of it can break only this folder.

tests/internals checks that each name is still there, and that no other folder uses one.
"""
