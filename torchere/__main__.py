"""``python -m torchere``."""

import sys

from torchere.command import main

if __name__ == "__main__":
    sys.exit(main())
