"""`tailrace rollout`: a prompt file to a folder of samples."""

import json
import math
import shlex
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Option

from tailrace._checks import one_of, real_number, whole_number
from tailrace.cli import functions, prompts, terminal
from tailrace.cli.model import look_up
from tailrace.cli.scores import TIMEOUT, choose_score
from tailrace.cli.settings import check_continues, settings_of
from tailrace.cli.summary import show, summarize
from tailrace.engines import VLLM, Engine, Local, SGLang
from tailrace.errors import InputError, RolloutError
from tailrace.prompts.reader import Prompts, open_table
from tailrace.prompts.tokenizing import TOO_LONG, Encoder
from tailrace.rollout import Limits, Sampling
from tailrace.rollout.core import policies
from tailrace.runs import RunReader
from tailrace.runs.layout import Settings
from tailrace.runs.revisable import RevisableRun

# The shards that may be sampled while the oldest waits for a long response. The weights never change, so it costs no
# staleness. With `sampling.SHARDS` at 4, these 32 hold 8 times what the engines can run at once.
AHEAD = 31
SERVERS: dict[str, type[VLLM | SGLang]] = {"vllm": VLLM, "sglang": SGLang}
# The options that count something, and so are at least 1.
COUNTS = (
    *("n", "engines", "ranks", "micro_batch_tokens", "limit", "max_new_tokens", "max_prompt_tokens"),
    *("max_turns", "max_episode_tokens", "open_episodes"),
)
# An option, and the field of `Limits` that it sets.
LIMITS = {
    "max_turns": "turns",
    "max_episode_tokens": "tokens",
    "max_tool_seconds": "seconds",
    "open_episodes": "episodes",
    "limit_reward": "reward",
}


def rollout(
    sources: prompts.Sources,
    model: Annotated[str, Option(help="A name on the Hugging Face hub, or a folder.")],
    out: Annotated[Path, Option(help="The run folder to write.")],
    n: Annotated[int, Option("-n", help="Samples for each prompt.")] = 8,
    engines: Annotated[int | None, Option(help="Local engines: 2, or none beside servers.")] = None,
    launch: Annotated[
        str | None,
        Option(metavar="vllm|sglang", help="Start such a server, or --engines of them, one on each GPU."),
    ] = None,
    launch_python: Annotated[
        str | None, Option(metavar="PATH", help="The Python that has it. Else this one.")
    ] = None,
    launch_args: Annotated[
        str | None, Option(metavar="TEXT", help="Its further flags, quoted as in a shell.")
    ] = None,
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
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="A response ends with this text. Can be repeated.")
    ] = None,
    score: Annotated[
        str | None,
        Option(metavar="exact|number|MODULE:FUNCTION", help="Gives each sample its reward."),
    ] = None,
    answer_column: Annotated[
        str | None, Option(metavar="NAME", help="For --score. Else a usual name, such as answer.")
    ] = None,
    score_timeout: Annotated[
        float | None, Option(help=f"A function's seconds for one sample. Else {TIMEOUT:g}.")
    ] = None,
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
    prompt_column: prompts.PromptColumn = None,
    layout: prompts.Layout = None,
    encoding: prompts.Encoding = None,
    system: prompts.System = None,
    prompt_format: prompts.PromptFormat = None,
    prefill: prompts.Prefill = None,
    template_kwargs: prompts.TemplateKwargs = None,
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
    """Sample responses to a file of prompts, score them, and write them as Parquet.

    The same command again resumes. With a larger -n or --limit, or another --score, it keeps the samples.
    """
    options = {name: value for name, value in locals().items() if value is not None}
    _check_options(options)
    stop = [prompts.with_line_breaks(text) or "" for text in stop or ()]
    sampling = Sampling(
        max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p, top_k=top_k, stop=stop
    )
    pool = _engines(options)
    # Before the model, since the file's faults are the quickest to find.
    table = open_table(sources, prompt_column, layout, encoding, prompt_format)
    with redirect_stdout(sys.stderr):  # standard output is the summary's, whatever the user's code prints
        act = None if agent is None else functions.load("--agent", agent, ("episode", "row"))
        scoring = choose_score(table, options, stop)
    known = look_up(model)

    from tailrace.cli.recorder import Recorder
    from tailrace.cli.sampling import check_prompts, fill
    from tailrace.rollout import Rollout

    if max_prompt_tokens is None and known.context and too_long != "error":
        # A prompt that has to be cut anyway leaves room for its response.
        room = min(max_new_tokens, known.context // 2) if too_long == "cut" else 1
        max_prompt_tokens = known.context - room
    encoder = Encoder(
        tokenizer=known.tokenizer,
        chat=chat,
        max_prompt_tokens=max_prompt_tokens,
        too_long=too_long,
        system=system,
        prefill=prefill,
        template_kwargs=prompts.parse_template_kwargs(template_kwargs),
    )
    all_rows = Prompts(table.prompt_column, table, range(table.size), encoder)
    rows = all_rows[:limit]
    check_prompts(rows, known)
    settings = settings_of(rows, sampling, options) | (scoring.settings if scoring else {})
    limits = {field: options[name] for name, field in LIMITS.items() if name in options}
    sampler = Rollout(
        pool,
        n=n,
        sampling=sampling,
        seed=seed,
        policy=policy,
        max_staleness=AHEAD,
        patience=patience,
        tokenizer=known.tokenizer,
        agent=act,
        limits=Limits(**limits) if limits else None,
        tool_format=tool_format,
    )
    with RevisableRun(out, settings=settings) as run, redirect_stdout(sys.stderr), scoring or nullcontext():
        check_continues(run, settings, all_rows)
        prompts.show_first(rows, known.tokenizer)
        recorder = Recorder(
            run, settings, score=scoring, tokenizer=known.tokenizer, prompt_columns=table.columns
        )
        recorder.score_stored()
        noun = "samples" if agent is None else "episodes"
        failed, skipped = fill(recorder, sampler, rows, model=known, max_failed=max_failed, noun=noun)
        if not run.batches:
            raise InputError(f"all {len(rows):,} prompts of {table.name} are too long, and were skipped")
        summary = summarize(RunReader(out), table.columns, ranks=ranks, micro_batch_tokens=micro_batch_tokens)
    if recorder.timed_out:
        print(f"--score timed out or crashed on {recorder.timed_out:,} {noun}, which got 0", file=sys.stderr)
    summary |= {"prompts": len(rows), "failed": failed, "skipped": skipped}
    if as_json:
        print(json.dumps(summary))
    else:
        show(summary, out)
    faults = [f"{failed:,} of {len(rows):,} prompts failed"] if failed else []
    if scoring and (unscored := summary["samples"] - summary.get("rewarded", 0)):
        faults.append(f"{unscored:,} of {summary['samples']:,} {noun} have no reward, since --score failed")
    if faults:
        raise RolloutError(f"{', and '.join(faults)}; the same command tries them again")


def _engines(given: Settings) -> list[Engine]:
    """The servers at the given URLs, then those to launch, or else local engines. None starts yet."""
    model, count, dtype = given["model"], given.get("engines", 0), given.get("dtype")
    pool: list[Engine] = [kind(url) for name, kind in SERVERS.items() for url in given.get(name, ())]
    if "launch" not in given:
        if "launch_python" in given or "launch_args" in given:
            raise InputError("--launch-python and --launch-args need --launch")
        return pool + [Local(model, dtype=dtype) for _ in range(count or (0 if pool else 2))]
    server, python = SERVERS[one_of("--launch", given["launch"], SERVERS)], given.get("launch_python")
    try:
        flags = [*(["--dtype", dtype] if dtype else []), *shlex.split(given.get("launch_args", ""))]
    except ValueError as error:
        raise InputError(f"--launch-args cannot be split into words: {error}") from None
    places = [[device] for device in range(count)] if count > 1 else [None]
    return pool + [server.launch(model, devices=devices, python=python, args=flags) for devices in places]


def _check_options(given: Settings) -> None:
    """`given` has the options that are not None. `Sampling` checks its own."""
    for name in COUNTS:
        whole_number(terminal.flag(name), given.get(name, 1), 1)
    for name in ("patience", "max_tool_seconds", "score_timeout"):
        real_number(terminal.flag(name), given.get(name, 1), 0, above=True)
    whole_number("--seed", given["seed"], 0)
    real_number("--max-failed", given["max_failed"], 0, 1)
    real_number("--limit-reward", given.get("limit_reward", 0), -math.inf)
    one_of("--too-long", given["too_long"], TOO_LONG)
    policies.choose(given["policy"])
    for name in (*LIMITS, "tool_format"):
        if name in given and "agent" not in given:
            raise InputError(f"{terminal.flag(name)} is for episodes: give --agent too")
    for name in ("answer_column", "score_timeout"):
        if name in given and "score" not in given:
            raise InputError(f"{terminal.flag(name)} is for scores: give --score too")
