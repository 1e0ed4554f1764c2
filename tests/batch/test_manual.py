import re
from pathlib import Path


def test_the_examples_in_the_manual_hold():
    manual = (Path(__file__).parents[2] / "docs" / "batches.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert examples
    exec("".join(examples), {})
