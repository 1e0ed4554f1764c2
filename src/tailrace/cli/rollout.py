"""`tailrace rollout`: a prompt file to a folder of samples."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tailrace.cli import summary, terminal
from tailrace.cli.model import look_up
from tailrace.errors import InputError, RolloutError, whole_number
from tailrace.prompts import read_prompts
from tailrace.rollout import Sampling, policies
from tailrace.runs import Run


def rollout(
    prompts: Annotated[Path, Argument(metavar="PROMPTS", help="A JSONL or Parquet file.")],
    model: Annotated[str, Option(help="A name on the Hugging Face hub, or a folder.")],
    out: Annotated[Path, Option(help="The run folder to write.")],
    n: Annotated[int, Option("-n", help="Samples for each prompt.")] = 8,
    engines: Annotated[int, Option(help="Local engines.")] = 2,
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
    ranks: Annotated[int, Option(help="Trainer ranks, for the summary.")] = 2,
    micro_batch_tokens: Annotated[int, Option(help="A micro-batch's cap, for the summary.")] = 4096,
    as_json: Annotated[bool, Option("--json", help="Print the summary as one JSON object.")] = False,
) -> None:
    """Sample responses to a file of prompts, and write them as Parquet."""
    counts = {"-n": n, "--engines": engines, "--ranks": ranks, "--micro-batch-tokens": micro_batch_tokens}
    for flag, count in {**counts, "--limit": 1 if limit is None else limit}.items():
        whole_number(flag, count, 1)
    whole_number("--seed", seed, 0)
    policies.choose(policy)
    sampling = Sampling(max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p, top_k=top_k)
    read_prompts(prompts, prompt_column=prompt_column)  # its faults are the quickest to find
    known = look_up(model)

    from rich.live import Live

    from tailrace.batch import Batch
    from tailrace.engines import Local
    from tailrace.rollout import Rollout
    from tailrace.rollout.sources import Source

    rows = list(
        read_prompts(prompts, tokenizer=known.tokenizer, prompt_column=prompt_column, chat=chat)[:limit]
    )
    source = Source(rows, context=known.context, vocabulary=known.vocabulary)
    for row in range(len(source)):
        source.prompt(row)

    errors = terminal.console(stderr=True)
    pool = [Local(model, dtype=dtype) for _ in range(engines)]
    settings = {"prompts": str(prompts), "model": model, "n": n, "seed": seed, **asdict(sampling)}
    with Run(out, settings=settings) as folder:
        if folder.batches:
            raise InputError(f"{out} already holds this run: choose another --out")

        def save(batch: "Batch") -> None:
            folder.add(
                batch, metrics=run.metrics, loads=run.loads, failures=run.failures, tokenizer=known.tokenizer
            )

        with Rollout(pool, n=n, sampling=sampling, seed=seed, policy=policy) as run:
            total = len(rows) * n
            with Live(
                get_renderable=lambda: terminal.progress(run.progress(), total),
                console=errors,
                transient=True,
            ):
                try:
                    batch = run.generate(rows)
                except RolloutError as error:
                    if error.finished:
                        save(error.finished)
                    raise
                progress = run.progress()
        save(batch)
    figures = summary.summarize(batch, progress, ranks=ranks, micro_batch_tokens=micro_batch_tokens)
    if as_json:
        print(json.dumps(figures))
    else:
        summary.show(figures)
        print(f"\nSamples are in {terminal.plain(str(out / 'samples'))}")
