"""Makes `rows.py`, the model that these tests share, importable by its bare name."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))
