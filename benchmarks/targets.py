"""How a benchmark with targets ends. `make bench` repeats these lines at its own end."""

import sys
from pathlib import Path


def exit_with(results):
    """Name each missed target of these (target, met) pairs, and exit 1 if there is one."""
    missed = dict.fromkeys(target for target, met in results if not met)
    lines = [f"Missed in {Path(sys.argv[0]).stem}: {target}" for target in missed]
    print("\n".join(lines) or "Every target is met.")
    sys.exit(bool(missed))
