"""`tailrace rollout`: a prompt file to a folder of samples."""

import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from tailrace._checks import real_number, whole_number
from tailrace.cli import functions, summary, terminal
from tailrace.cli.launch import Launch, LaunchArgs, LaunchPython, launched
from tailrace.cli.model import look_up
from tailrace.cli.prompts import (
    Encoding,
    Layout,
    Prefill,
    PromptColumn,
    PromptFormat,
    Sources,
    System,
    TemplateKwargs,
    parse_template_kwargs,
    show_first,
)
from tailrace.engines import VLLM, Engine, Local, SGLang
from tailrace.errors import InputError, RolloutError
from tailrace.prompts.reader import Prompts, open_table
from tailrace.prompts.tokenizing import TOO_LONG, Encoder
from tailrace.rollout import Limits, Sampling
from tailrace.rollout.core import policies
from tailrace.runs import Run, RunReader

AHEAD = 31  # shards in flight behind the oldest, which together fill the engines 8 times over
# An option, and the field of `Limits` that it sets.
LIMITS = {
    "max_turns": "turns",
    "max_episode_tokens": "tokens",
    "max_tool_seconds": "seconds",
    "open_episodes": "episodes",
    "limit_reward": "reward",
}


def rollout(
    sources: Sources,
    model: Annotated[str, Option(help="A name on the Hugging Face hub, or a folder.")],
    out: Annotated[Path, Option(help="The run folder to write.")],
    n: Annotated[int, Option("-n", help="Samples for each prompt.")] = 8,
    engines: Annotated[int | None, Option(help="Local engines: 2, or none beside servers.")] = None,
    launch: Launch = None,
    launch_python: LaunchPython = None,
    launch_args: LaunchArgs = None,
    vllm: Annotated[list[str] | None, Option(metavar="URL...", help="vLLM servers.")] = None,
    sglang: Annotated[list[str] | None, Option(metavar="URL...", help="SGLang servers.")] = None,
    policy: Annotated[str, Option(help=f"One of: {', '.join(policies.POLICIES)}.")] = policies.DEFAULT,
    max_new_tokens: Annotated[
        int, Option(help="The longest response, or with --agent the longest turn.")
    ] = 256,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 1.0,
    top_p: Annotated[float, Option(help="Draw from the likeliest tokens with this mass.")] = 1.0,
    top_k: Annotated[int | None, Option(help="Draw from this many likeliest tokens.")] = None,
    seed: Annotated[int, Option(help="Decides every sample's random numbers.")] = 0,
    agent: Annotated[
        str | None, Option(metavar="MODULE:FUNCTION", help="Runs each sample. MODULE may be a .py file.")
    ] = None,
    max_turns: Annotated[int | None, Option(help=f"Of an episode. Else {Limits.turns}.")] = None,
    max_episode_tokens: Annotated[int | None, Option(help="That the model writes in an episode.")] = None,
    max_tool_seconds: Annotated[
        float | None, Option(help=f"The agent's own time in an episode. Else {Limits.seconds:g}.")
    ] = None,
    open_episodes: Annotated[int | None, Option(help=f"At once. Else {Limits.episodes}.")] = None,
    limit_reward: Annotated[float | None, Option(help="Of an episode that spends a limit. Else 0.")] = None,
    tool_format: Annotated[
        str | None, Option(help="Of the model's tool calls. Else by its template.")
    ] = None,
    limit: Annotated[int | None, Option(help="Use only this many prompts, from the top.")] = None,
    prompt_column: PromptColumn = None,
    layout: Layout = None,
    encoding: Encoding = None,
    system: System = None,
    prompt_format: PromptFormat = None,
    prefill: Prefill = None,
    template_kwargs: TemplateKwargs = None,
    max_prompt_tokens: Annotated[int | None, Option(help="The longest prompt. Else what fits.")] = None,
    too_long: Annotated[str, Option(help=f"For a longer prompt, one of: {', '.join(TOO_LONG)}.")] = "error",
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
    for name in (
        "n",
        "engines",
        "ranks",
        "micro_batch_tokens",
        "limit",
        "max_new_tokens",
        "max_prompt_tokens",
        "max_turns",
        "max_episode_tokens",
        "open_episodes",
    ):
        if options[name] is not None:
            whole_number(terminal.flag(name), options[name], 1)
    whole_number("--seed", seed, 0)
    real_number("--patience", patience, 0, above=True)
    real_number("--max-failed", max_failed, 0, 1)
    if max_tool_seconds is not None:
        real_number("--max-tool-seconds", max_tool_seconds, 0, above=True)
    if limit_reward is not None:
        real_number("--limit-reward", limit_reward, float("-inf"))
    episodic = {name: options[name] for name in (*LIMITS, "tool_format") if options[name] is not None}
    if episodic and agent is None:
        raise InputError(f"{terminal.flag(next(iter(episodic)))} is for episodes: give --agent too")
    policies.choose(policy)
    if too_long not in TOO_LONG:
        raise InputError(f"--too-long must be one of {', '.join(TOO_LONG)}, not {too_long!r}")
    sampling = Sampling(max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p, top_k=top_k)
    pool: list[Engine] = [*map(VLLM, vllm or ()), *map(SGLang, sglang or ())]
    pool += launched(launch, model, count=engines, dtype=dtype, python=launch_python, args=launch_args) or [
        Local(model, dtype=dtype) for _ in range(engines or (0 if pool else 2))
    ]
    # Before the model, since the file's faults are the quickest to find.
    table, column = open_table(sources, prompt_column, layout, encoding, prompt_format)
    with redirect_stdout(sys.stderr):  # standard output is the summary's, whatever the agent prints
        function = None if agent is None else functions.load("--agent", agent, ("episode", "row"))
    known = look_up(model)

    from tailrace.cli.sampling import check, fill
    from tailrace.rollout import Rollout

    if max_prompt_tokens is None and known.context and too_long != "error":
        # A prompt that has to be cut anyway leaves room for its response.
        max_prompt_tokens = known.context - (
            min(max_new_tokens, known.context // 2) if too_long == "cut" else 1
        )
    encoder = Encoder(
        tokenizer=known.tokenizer,
        chat=chat,
        max_prompt_tokens=max_prompt_tokens,
        too_long=too_long,
        system=system,
        prefill=prefill,
        template_kwargs=parse_template_kwargs(template_kwargs),
    )
    rows = Prompts(column, table, range(table.size)[:limit], encoder)
    check(rows, known)
    settings = {"prompts": rows.fingerprint, "rows": len(rows), "model": model, "n": n, "seed": seed}
    settings |= {name: value for name, value in asdict(sampling).items() if name != "stop" or value}
    acting: dict[str, Any] = {}
    if agent is not None:
        settings |= {"agent": os.path.normpath(agent), **episodic}
        settings.pop("open_episodes", None)  # which changes no sample
        limits = Limits(**{field: episodic[name] for name, field in LIMITS.items() if name in episodic})
        acting = {
            "agent": function,
            "limits": limits,
            "tokenizer": known.tokenizer,
            "tool_format": tool_format,
        }
    source = Rollout(
        pool,
        n=n,
        sampling=sampling,
        seed=seed,
        policy=policy,
        max_staleness=AHEAD,
        patience=patience,
        **acting,
    )
    with Run(out, settings=settings) as run, redirect_stdout(sys.stderr):
        show_first(rows, known.tokenizer)
        noun = "episodes" if acting else "samples"
        failed = fill(run, source, rows, n=n, model=known, max_failed=max_failed, noun=noun)
        if not run.batches:
            raise InputError(f"all {len(rows):,} prompts of {table.name} are too long, and were skipped")
        figures = summary.summarize(RunReader(out), ranks=ranks, micro_batch_tokens=micro_batch_tokens)
        if acting:
            figures |= summary.summarize_episodes(RunReader(out), prompt_columns=table.columns)
    skipped = len(rows) - failed - figures["samples"] // n
    if as_json:
        print(json.dumps(figures | {"failed": failed, "skipped": skipped}))
    else:
        summary.show(figures)
        if skipped:
            print(f"\nSkipped {skipped:,} of {len(rows):,} prompts as too long")
        print(f"\nSamples are in {terminal.plain(str(out / 'samples'))}")
    if failed:
        raise RolloutError(f"{failed:,} of {len(rows):,} prompts failed; the same command tries them again")
