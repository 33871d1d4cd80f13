"""Where the checkout is."""

from pathlib import Path

TOP = Path(__file__).parents[2]
