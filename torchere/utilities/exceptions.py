"""Lightning's name for ``ConfigurationError``."""

from torchere.errors import ConfigurationError

MisconfigurationException = ConfigurationError
