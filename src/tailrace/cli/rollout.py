"""`tailrace rollout`: a prompt file to a folder of samples."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tailrace.cli import summary, terminal
from tailrace.cli.model import look_up
from tailrace.engines import VLLM, Engine, Local, SGLang
from tailrace.errors import RolloutError, real_number, whole_number
from tailrace.prompts import read_prompts
from tailrace.rollout import Sampling, policies
from tailrace.runs import Run, RunReader

AHEAD = 31  # shards in flight behind the oldest, which together fill the engines 8 times over


def rollout(
    prompts: Annotated[Path, Argument(metavar="PROMPTS", help="A JSONL or Parquet file.")],
    model: Annotated[str, Option(help="A name on the Hugging Face hub, or a folder.")],
    out: Annotated[Path, Option(help="The run folder to write.")],
    n: Annotated[int, Option("-n", help="Samples for each prompt.")] = 8,
    engines: Annotated[int | None, Option(help="Local engines: 2, or none beside servers.")] = None,
    vllm: Annotated[list[str] | None, Option(metavar="URL...", help="vLLM servers.")] = None,
    sglang: Annotated[list[str] | None, Option(metavar="URL...", help="SGLang servers.")] = None,
    policy: Annotated[str, Option(help=f"One of: {', '.join(policies.POLICIES)}.")] = policies.DEFAULT,
    max_new_tokens: Annotated[int, Option(help="The longest response.")] = 256,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 1.0,
    top_p: Annotated[float, Option(help="Draw from the likeliest tokens with this mass.")] = 1.0,
    top_k: Annotated[int | None, Option(help="Draw from this many likeliest tokens.")] = None,
    seed: Annotated[int, Option(help="Decides every sample's random numbers.")] = 0,
    limit: Annotated[int | None, Option(help="Use only this many prompts, from the top.")] = None,
    prompt_column: Annotated[str | None, Option(help="The column that holds the prompt.")] = None,
    chat: Annotated[bool, Option(help="Put text prompts in the model's chat template.")] = True,
    dtype: Annotated[str | None, Option(help="Of local engines' weights, such as bfloat16.")] = None,
    patience: Annotated[float, Option(help="Seconds that an engine may be silent, or all be gone.")] = 120.0,
    max_failed: Annotated[float, Option(help="Stop once this share of the prompts has failed.")] = 0.1,
    ranks: Annotated[int, Option(help="Trainer ranks, for the summary.")] = 2,
    micro_batch_tokens: Annotated[int, Option(help="A micro-batch's cap, for the summary.")] = 4096,
    as_json: Annotated[bool, Option("--json", help="Print the summary as one JSON object.")] = False,
) -> None:
    """Sample responses to a file of prompts, and write them as Parquet. The same command again resumes."""
    options = locals()
    for name in ("n", "engines", "ranks", "micro_batch_tokens", "limit", "max_new_tokens"):
        if options[name] is not None:
            whole_number(terminal.flag(name), options[name], 1)
    whole_number("--seed", seed, 0)
    real_number("--patience", patience, 0, above=True)
    real_number("--max-failed", max_failed, 0, 1)
    policies.choose(policy)
    sampling = Sampling(max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p, top_k=top_k)
    pool: list[Engine] = [*map(VLLM, vllm or ()), *map(SGLang, sglang or ())]
    pool += [Local(model, dtype=dtype) for _ in range(engines or (0 if pool else 2))]
    read_prompts(prompts, prompt_column=prompt_column)  # its faults are the quickest to find
    known = look_up(model)

    from tailrace.cli.sampling import check, fill
    from tailrace.rollout import Rollout

    rows = read_prompts(prompts, tokenizer=known.tokenizer, prompt_column=prompt_column, chat=chat)[:limit]
    check(rows, known)
    settings = {"prompts": rows.fingerprint, "rows": len(rows), "model": model, "n": n, "seed": seed}
    with Run(out, settings=settings | asdict(sampling)) as run:
        source = Rollout(
            pool, n=n, sampling=sampling, seed=seed, policy=policy, max_staleness=AHEAD, patience=patience
        )
        failed = fill(run, source, rows, n=n, tokenizer=known.tokenizer, max_failed=max_failed)
        figures = summary.summarize(RunReader(out), ranks=ranks, micro_batch_tokens=micro_batch_tokens)
    if as_json:
        print(json.dumps(figures | {"failed": failed}))
    else:
        summary.show(figures)
        print(f"\nSamples are in {terminal.plain(str(out / 'samples'))}")
    if failed:
        raise RolloutError(f"{failed:,} of {len(rows):,} prompts failed; the same command tries them again")
