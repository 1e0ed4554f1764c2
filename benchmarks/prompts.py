"""From opening a file of 1.8 million prompts to its first tokenized rows, beside `datasets` and plain pyarrow.

The file is made up, in the shape of DAPO-Math-17k: verl's layout, with each prompt 100 times. Each reader runs in
a process of its own, and tokenizes only the rows that it is asked for.

python benchmarks/prompts.py [READER...]
"""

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


def write(path):
    random = np.random.default_rng(0)
    words = np.array(["".join(random.choice(list("etaoinshr"), 2 + size % 6)) for size in range(2000)])
    rows = [
        {
            "data_source": "math",
            "prompt": [{"role": "user", "content": " ".join(random.choice(words, random.integers(40, 140)))}],
            "reward_model": {"style": "rule", "ground_truth": str(row % 1000)},
            "extra_info": {"index": random.bytes(16).hex()},
        }
        for row in range(PROMPTS)
    ]
    pq.write_table(pa.concat_tables([pa.Table.from_pylist(rows)] * COPIES), path)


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
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.parquet")
        write(path)
        print(f"{PROMPTS * COPIES:,} rows, {path.stat().st_size / 1e6:.0f} MB, {os.cpu_count()} cores")
        print(f"{FIRST} rows{'in order':>13}{'shuffled':>11}{'then a row':>12}{'memory':>12}", flush=True)
        for reader in sys.argv[1:] or ["tailrace", "datasets", "pyarrow"]:
            subprocess.run([sys.executable, __file__, "--measure", reader, path], check=True)
