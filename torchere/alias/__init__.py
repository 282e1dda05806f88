"""Running programs and libraries that import Lightning. The core knows nothing of this."""

from torchere.alias.switch import as_lightning

__all__ = ["as_lightning"]
