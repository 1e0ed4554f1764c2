#!/usr/bin/env bash
# Installs the project in a clean environment outside the checkout, and runs the main job there.
# With no argument it builds a wheel; otherwise the argument is what pip installs, such as git+file://$PWD.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"${PYTHON:-python3}" -m venv env
[ $# -gt 0 ] || env/bin/pip wheel --quiet --no-deps --wheel-dir . "$root"
env/bin/pip install --quiet --constraint "$root/constraints.txt" "${1:-$(echo ./tailrace-*.whl)}"

cp "$root/tests/tiny.py" "$root/examples/prompts.jsonl" .
env/bin/python -c 'import tiny; tiny.save("model")'
env/bin/tailrace rollout prompts.jsonl --model model --out run -n 2 --max-new-tokens 8 --json >summary.json
env/bin/tailrace report run
env/bin/python - <<'PYTHON'
import json
from pathlib import Path

import tailrace as tr


class Worker:
    @tr.register()
    def work(self): ...


package = Path(tr.__file__).parent
assert package.is_relative_to(Path.cwd()) and (package / "py.typed").exists()
assert json.loads(Path("summary.json").read_text())["samples"] == 32
assert Path("run/report.html").stat().st_size
for start in (tr.Store.ray, lambda: tr.WorkerGroup(Worker, backend="ray")):
    try:
        start()
    except tr.TailraceError as error:
        assert "pip install '.[ray]'" in str(error), error
    else:
        raise AssertionError("a clean environment has no Ray")
print("The installed package runs the main job.")
PYTHON
