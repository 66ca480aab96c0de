"""The entry point of ``python -m diffqr``."""

import sys

from diffqr.cli._main import main

if __name__ == "__main__":
    sys.exit(main())
