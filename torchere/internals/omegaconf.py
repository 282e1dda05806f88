"""OmegaConf's private names."""

from typing import Any


def root_of(config: Any) -> Any:
    """The outermost container, which holds the values that resolvers have cached."""
    return config._get_root()
