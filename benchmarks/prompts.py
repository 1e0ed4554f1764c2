"""From opening a file of 1.8 million prompts to its first tokenized rows, beside `datasets` and plain pyarrow.

The file is made up, in the shape of DAPO-Math-17k: verl's layout, with each prompt 100 times. Each reader runs in
a process of its own, and tokenizes only the rows that it is asked for.

Then the growth: the CPU time to open a file and to read all its rows, and the same for ten times the rows. Each is
the least of three runs. To compare with another version, run `growth` with its `src` in PYTHONPATH.

python benchmarks/prompts.py [tailrace] [datasets] [pyarrow] [growth]
"""

import csv
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, COPIES, FIRST = 18_000, 100, 512
FEW, FEW_TOKENIZED = 2000, 200  # rows, beside ten times as many


def made_up(count):
    random = np.random.default_rng(0)
    words = np.array(["".join(random.choice(list("etaoinshr"), 2 + size % 6)) for size in range(2000)])
    return [
        {
            "data_source": "math",
            "prompt": [{"role": "user", "content": " ".join(random.choice(words, random.integers(40, 140)))}],
            "reward_model": {"style": "rule", "ground_truth": str(row % 1000)},
            "extra_info": {"index": random.bytes(16).hex()},
        }
        for row in range(count)
    ]


def write(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            cells = ([row["prompt"][0]["content"], row["reward_model"]["ground_truth"]] for row in rows)
            csv.writer(file).writerows([["question", "answer"], *cells])
    else:
        path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))


def cpu_seconds(path, tokenizer):
    """To open the file, and then to read all its rows."""
    from tailrace import read_prompts

    began = time.process_time()
    prompts = read_prompts(path, tokenizer=tokenizer)
    opened = time.process_time()
    assert sum(1 for _ in prompts) == len(prompts)
    return opened - began, time.process_time() - opened


def growth(folder):
    from transformers import AutoTokenizer

    rows, loaded = made_up(10 * FEW), AutoTokenizer.from_pretrained(MODEL)
    print(f"\n{'CPU ms':20}{'rows':>7}{'open':>8}{'read':>8}{'rows':>9}{'open':>8}{'read':>8}{'growth':>8}")
    for tokenizer, few in ((None, FEW), (loaded, FEW_TOKENIZED)):
        for suffix in (".jsonl", ".json", ".csv", ".parquet"):
            line, totals = f"{suffix[1:] + ', tokenized' * bool(tokenizer):18}", []
            for count in (few, 10 * few):
                write(path := Path(folder, f"growth{suffix}"), rows[:count])
                opening, reading = np.min([cpu_seconds(path, tokenizer) for _ in range(3)], axis=0) * 1e3
                line += f"{count:9,}{opening:8.1f}{reading:8.1f}"
                totals.append(opening + reading)
            print(f"{line}{totals[1] / totals[0]:7.1f}x", flush=True)


def compare(folder, readers):
    path = Path(folder, "train.parquet")
    pq.write_table(pa.concat_tables([pa.Table.from_pylist(made_up(PROMPTS))] * COPIES), path)
    print(f"{PROMPTS * COPIES:,} rows, {path.stat().st_size / 1e6:.0f} MB, {os.cpu_count()} cores")
    print(f"{FIRST} rows{'in order':>13}{'shuffled':>11}{'then a row':>12}{'memory':>12}", flush=True)
    for reader in readers:
        subprocess.run([sys.executable, __file__, "--measure", reader, path], check=True)


def measure(reader, path):
    from transformers import AutoTokenizer

    from tailrace import read_prompts

    if reader == "datasets":
        import datasets

        datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def encode(row):
        return tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    encode({"prompt": [{"role": "user", "content": "warm"}]})
    shuffled = np.random.default_rng(0).choice(PROMPTS * COPIES, (2, FIRST)).tolist()
    before, began = peak(), time.perf_counter()
    if reader == "tailrace":
        prompts = read_prompts(path, tokenizer=tokenizer)
        read = prompts.__getitem__
    elif reader == "datasets":
        dataset = datasets.Dataset.from_parquet(path, cache_dir=str(Path(path).with_name("cache")))
        read = lambda row: encode(dataset[row])  # noqa: E731
    else:
        table = pq.read_table(path)
        read = lambda row: encode(table.slice(row, 1).to_pylist()[0])  # noqa: E731
    times = []
    for rows in (range(FIRST), *shuffled):
        for row in rows:
            read(row)
        times.append(time.perf_counter() - began)
    each = (times[2] - times[1]) / FIRST * 1e3
    print(f"{reader:10}{times[0]:9.2f} s{times[1]:9.2f} s{each:9.2f} ms{(peak() - before) / 1e6:9.0f} MB")
    if reader == "tailrace":
        began = time.perf_counter()
        assert prompts.fingerprint
        print(f"{'':10}and {time.perf_counter() - began:.2f} s for the fingerprint")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(*sys.argv[2:])
        sys.exit()
    asked = sys.argv[1:] or ["tailrace", "datasets", "pyarrow", "growth"]
    with tempfile.TemporaryDirectory() as folder:
        if readers := [name for name in asked if name != "growth"]:
            compare(folder, readers)
        if "growth" in asked:
            growth(folder)
