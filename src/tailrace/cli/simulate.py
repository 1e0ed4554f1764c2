"""`tailrace simulate`: what each policy would gain, before any GPU hours are spent."""

import json
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from rich.table import Table
from typer import Argument, Option

from tailrace._checks import real_number, whole_number
from tailrace._dynamic import Json
from tailrace.cli import terminal
from tailrace.engines.simulated.roofline import DRAFT_ACCEPTANCE
from tailrace.engines.simulated.simulation import Simulation, Step
from tailrace.engines.simulated.traces import MAX_SEQUENCES, MAX_TOKENS, read_trace
from tailrace.errors import InputError
from tailrace.rollout.core import policies
from tailrace.rollout.engine import Costs, Specs
from tailrace.runs import Run, RunReader
from tailrace.runs.layout import Settings
from tailrace.runs.work import MOST_TOKENS_PER_STEP, total_work

BASELINE = "least-in-flight"
DEFAULT_COSTS_MS = (7, 0.03, 0.00006, 0.03)  # of 8B parameters on one H100, the one device whose MFU is known
Totals = dict[str, float]  # of one policy's simulation


def simulate(
    trace: Annotated[
        Path | None,
        Argument(
            metavar="[TRACE]",
            help="A CSV of response lengths or of episodes, or a run folder. Else a synthetic workload.",
        ),
    ] = None,
    policy: Annotated[str | None, Option(help=f"One of: {', '.join(policies.POLICIES)}. Else all.")] = None,
    max_staleness: Annotated[int, Option(help="Batches that generation may run ahead.")] = 0,
    engines: Annotated[int, Option(help="Simulated engines.")] = 8,
    groups: Annotated[int, Option(help="Prompts in a batch; all, where there are fewer.")] = 128,
    n: Annotated[int, Option("-n", help="Samples for each prompt.")] = 8,
    steps: Annotated[int, Option(help="Batches.")] = 12,
    seed: Annotated[int, Option(help="Decides the draws.")] = 0,
    max_new_tokens: Annotated[int, Option(help="Responses are cut here, turn by turn.")] = 32_768,
    shuffle: Annotated[bool, Option(help="Draw at random, or go through the trace in order.")] = True,
    remember: Annotated[bool, Option(help="Let policies recognise a prompt that comes again.")] = False,
    keep_rate: Annotated[float, Option(help="The share of groups that dynamic sampling keeps.")] = 1.0,
    train_seconds: Annotated[float, Option(help="The training time for each batch.")] = 0.0,
    update_weights: Annotated[
        bool, Option(help="Interrupt running samples after each training step.")
    ] = False,
    step_ms: Annotated[float, Option(help="A decode step's fixed cost.")] = 7.0,
    sequence_ms: Annotated[float, Option(help="Added to a step by each running sequence.")] = 0.03,
    token_ms: Annotated[float, Option(help="Added to a step by each cached token.")] = 0.00006,
    prefill_ms: Annotated[float, Option(help="For each token read into the cache.")] = 0.03,
    max_sequences: Annotated[int, Option(help="How many sequences an engine runs at once.")] = MAX_SEQUENCES,
    max_tokens: Annotated[int, Option(help="How many tokens an engine's cache holds.")] = MAX_TOKENS,
    out: Annotated[Path | None, Option(help="A run folder to write, for `report`. Of one policy.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    tokens_per_step: Annotated[
        float | None, Option(help="What drafts are assumed to give. Else a run folder's figure, or 1.")
    ] = None,
    draft_acceptance: Annotated[
        float, Option(help="The share of drafted tokens that are right. All are paid for as prefill.")
    ] = DRAFT_ACCEPTANCE,
    parts: Annotated[
        int, Option(help="Train on each batch in this many parts, while its tail runs. See --train-seconds.")
    ] = 1,
) -> None:
    """Run the real scheduler in virtual time. The default engine models 8B parameters on one H100."""
    settings = dict(locals())  # the options, which a run folder records
    settings |= {"simulated": True, "trace": str(trace or "synthetic"), "policy": policy or policies.DEFAULT}
    del settings["out"], settings["as_json"]
    for name in ("engines", "groups", "n", "steps", "max_new_tokens", "max_sequences", "max_tokens", "parts"):
        whole_number(terminal.flag(name), settings[name], 1)
    for name in ("max_staleness", "seed", "train_seconds", "sequence_ms", "token_ms", "prefill_ms"):
        real_number(terminal.flag(name), settings[name], 0)
    real_number("--step-ms", step_ms, 0, above=True)
    real_number("--keep-rate", keep_rate, 0.02, 1)
    real_number("--draft-acceptance", draft_acceptance, 0.001, 1)
    if tokens_per_step is not None:
        real_number("--tokens-per-step", tokens_per_step, 1, MOST_TOKENS_PER_STEP)
    policies.choose(settings["policy"])
    if parts == 1:  # so that a folder from before this option still has the same settings
        del settings["parts"]

    lengths = read_trace(trace)
    tokens_per_step, source = (tokens_per_step, "assumed") if tokens_per_step else _recorded_drafts(trace)
    settings["tokens_per_step"] = tokens_per_step
    groups = settings["groups"] = min(groups, len(lengths.lengths))
    costs = Costs(
        step=step_ms / 1e3, sequence=sequence_ms / 1e3, token=token_ms / 1e3, prefill=prefill_ms / 1e3
    )
    specs = Specs(max_sequences=max_sequences, max_tokens=max_tokens, costs=costs)
    if (step_ms, sequence_ms, token_ms, prefill_ms) == DEFAULT_COSTS_MS:
        specs = replace(specs, device="H100", flops_per_token=16e9)
    draws = lengths.draw(
        groups=groups, n=n, steps=steps, seed=seed, shuffle=shuffle, remember=remember, keep_rate=keep_rate
    )
    simulation = Simulation(
        draws=draws,
        groups=groups,
        engines=[specs] * engines,
        max_new_tokens=max_new_tokens,
        max_staleness=max_staleness,
        train_seconds=train_seconds,
        parts=parts,
        update_weights=update_weights,
        tokens_per_step=tokens_per_step,
        draft_acceptance=draft_acceptance,
    )
    turns = (turn for draw in draws for episode in draw.turns() for turn in episode)
    longest = max(turn.given + min(turn.length, max_new_tokens) for turn in turns)
    if longest > max_tokens:
        raise InputError(f"a sample of {longest:,} tokens does not fit --max-tokens {max_tokens}")
    with Run(out, settings=settings) if out else nullcontext() as run:
        if run and run.batches:
            raise InputError(f"{out} already holds this simulation: choose another --out")
        results = {}
        for name in [policy] if policy else policies.POLICIES:
            with terminal.console(stderr=True).status(f"simulating {name}"):
                results[name] = _totals(simulation, name, run if name == settings["policy"] else None)
    figures = {
        **results[settings["policy"]],
        **{name: settings[name] for name in ("policy", "simulated", "trace", "tokens_per_step")},
        "tokens_per_step_source": source,
        "parts": parts,
        "lower_bound_seconds": simulation.lower_bound(),
        "policies": results,
        "baselines": _baselines(simulation, results),
    }
    if as_json:
        print(json.dumps(figures))
    else:
        _show(figures, settings)


def _recorded_drafts(trace: Path | None) -> tuple[float, str]:
    """The tokens a step of a run folder, and whether that figure is "measured" or "assumed"."""
    if trace and trace.is_dir():
        run = RunReader(trace)
        if rate := total_work(run.entries()).get("tokens_per_step"):
            return max(round(rate, 6), 1.0), "assumed" if run.settings.get("simulated") else "measured"
    return 1.0, "assumed"


def _baselines(simulation: Simulation, results: dict[str, Totals]) -> dict[str, Totals]:
    """`BASELINE` without staleness, drafts or parts, with each alone, and for episodes in lockstep.

    Empty if the simulation has none of these.
    """
    plain = replace(simulation, max_staleness=0, tokens_per_step=1.0, parts=1)
    variants = {
        "staleness_alone": replace(plain, max_staleness=simulation.max_staleness),
        "drafts_alone": replace(plain, tokens_per_step=simulation.tokens_per_step),
        "parts_alone": replace(plain, parts=simulation.parts),
        "lockstep": replace(plain, lockstep=bool(simulation.draws[0].episodes)),
    }
    if not (variants := {name: one for name, one in variants.items() if one != plain}):
        return {}
    known = results.get(BASELINE)
    with terminal.console(stderr=True).status("simulating the baseline"):
        return {
            name: known if known and variant == simulation else _totals(variant, BASELINE, None)
            for name, variant in {"on_policy": plain, **variants}.items()
        }


def _totals(simulation: Simulation, policy: str, run: Run | None) -> Totals:
    """Simulate one policy, and record its steps in `run`."""
    sums: Counter[str] = Counter()
    for step in simulation.run(policy):
        sums.update(step.metrics | {"idle": step.metrics["idle_share"] * step.metrics["seconds"]})
        if run:
            _record(run, step, simulation)
    tokens, seconds, cached = int(sums["tokens"]), sums["seconds"], sums["cached_tokens"]
    totals: Totals = {"samples": int(sums["samples"]), "tokens": tokens, "seconds": seconds}
    totals |= {"moves": int(sums["moves"]), "tokens_per_second": tokens / seconds}
    totals["idle_share"] = sums["idle"] / seconds
    if simulation.draws[0].episodes:
        totals["cached_share"] = cached / max(cached + sums["prefill_tokens"], 1)
    return totals


def _record(run: Run, step: Step, simulation: Simulation) -> None:
    import numpy as np

    from tailrace.batch import Batch

    groups = step.delivery.groups  # whose `turns` has only the last turn of each episode
    samples = [sample for group in groups for sample in sorted(group.turns, key=lambda turn: turn.index)]
    episodes = [episode for group in groups for episode in simulation.draws[group.number].turns()]
    lengths = [sum(min(turn.length, simulation.max_new_tokens) for turn in episode) for episode in episodes]
    columns = {
        "group": np.array([sample.group.number for sample in samples]),
        "sample": np.array([sample.index for sample in samples]),
        "prompt_tokens": np.array([len(sample.group.prompt.tokens) for sample in samples]),
        "response_tokens": np.array(lengths),
        "finish_reason": [sample.finish_reason for sample in samples],
        "engine": np.array([sample.engine for sample in samples]),
    }
    if simulation.draws[0].episodes:
        columns["turns"] = np.array([len(episode) for episode in episodes])
    ids = [f"s{sample.group.number}-{sample.index}" for sample in samples]
    run.add(Batch(columns, ids=ids), metrics=step.metrics, loads=step.loads)


def _show(figures: dict[str, Json], settings: Settings) -> None:
    out, trace = terminal.console(), settings["trace"]
    out.print(
        f"Simulated, on {'a synthetic workload' if trace == 'synthetic' else terminal.plain(trace)}: "
        f"{settings['steps']} steps of {settings['groups']} prompts x {settings['n']}, "
        f"{settings['engines']} engines, staleness {settings['max_staleness']}"
    )
    if (rate := figures["tokens_per_step"]) > 1:
        is_measured = figures["tokens_per_step_source"] == "measured"
        out.print(
            f"Drafts: {rate:.3g} tokens a step, {'measured in that run' if is_measured else 'an assumption'}.\n"
            f"Each step is charged for checking {(rate - 1) / settings['draft_acceptance']:.1f} drafted tokens "
            f"a sample, if {settings['draft_acceptance']:.0%} are right."
        )
    if (parts := figures["parts"]) > 1:
        warning = "" if settings["train_seconds"] else " Without --train-seconds, parts have nothing to gain."
        out.print(f"Training: {settings['train_seconds']:g} s a batch, in {parts} parts.{warning}")
    out.print()
    out.print(_table(figures))
    if baselines := figures["baselines"]:
        out.print(f"\nThe baseline is {BASELINE}, on-policy and without drafts{' or parts' * (parts > 1)}.")
    if "lockstep" in baselines:
        out.print(
            "It is sticky: an episode stays on its engine. In lockstep, each turn also waits for the batch."
        )
    for name, verb in (("staleness", "gives"), ("drafts", "give"), ("parts", "give")):
        if alone := baselines.get(f"{name}_alone"):
            gain = baselines["on_policy"]["seconds"] / alone["seconds"]
            out.print(f"{name.capitalize()} alone {verb} it {gain:.2f}x, with no change of policy.")


def _table(figures: dict[str, Json]) -> Table:
    """A row for each policy, with its speed against the baseline's."""
    results, baselines = figures["policies"], figures["baselines"]
    baseline = baselines.get("on_policy") or results.get(BASELINE, figures)

    def speed(seconds: float) -> list[object]:
        gain = baseline["seconds"] / seconds
        return [f"{seconds:,.1f}", round(figures["tokens"] / seconds), f"{gain:.2f}x"]

    has_episodes = "lockstep" in baselines
    shown = {"lockstep": baselines["lockstep"]} if has_episodes else {}
    # Without staleness, drafts or parts, the row of the policy `BASELINE` is the baseline's already.
    if baselines and (any(name.endswith("_alone") for name in baselines) or BASELINE not in results):
        shown["baseline"] = baseline
    rows = [
        [name, *speed(one["seconds"]), f"{one['idle_share']:.0%}", one["moves"]]
        + ([f"{one['cached_share']:.0%}"] if has_episodes else [])
        for name, one in (shown | results).items()
    ]
    header = ["policy", "seconds", "tokens/s", "speed", "idle", "moves"] + ["cached"] * has_episodes
    return terminal.table(header, [*rows, ["lower bound", *speed(figures["lower_bound_seconds"])]])
