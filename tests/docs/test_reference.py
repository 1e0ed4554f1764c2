"""docs/reference.md says what the code does, and leaves nothing out.

It declares a call in a `text` block, or in the first cell of a table headed "Call". Other tables are known by their
first heading too: "Argument", "Column", "Metric", "Policy" and "Flag".
"""

import dataclasses
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import chatty
import pytest
from scripted import Scripted

import tailrace as tr
from tailrace.balance import attention_cost
from tailrace.rollout.core.policies import POLICIES
from tailrace.rollout.stream import Step, Stream
from tailrace.runs import RunReader

TEXT = (Path(__file__).parents[2] / "docs" / "reference.md").read_text()
SECTIONS = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", TEXT, re.S | re.M))
ADAPTERS = [f"tailrace.interop.{name}" for name in ("areal", "nemo", "tensordict", "trl", "verl")]
# Users are handed these and do not make them, so the reference leaves out their constructors.
NOT_CONSTRUCTED = {
    *("BatchMeta", "Engine", "Episode", "MicroBatches", "Plan", "Prompts", "Rebalanced", "Store", "Weights"),
    *("MicroBatchSpec", "SequenceSample", "SequenceSplitSpec"),  # these follow AReaL's own documentation
}


def rows(heading, text=TEXT):
    """The cells of each row, in every table with that first heading."""
    tables = re.findall(rf"^\| {heading} \|.*\n\|[-|]+\n((?:\|.*\n)+)", text, re.M)
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in "".join(tables).splitlines()]


def names(heading, text=TEXT):
    return [name for cells in rows(heading, text) for name in re.findall(r"`(.*?)`", cells[0])]


def signature_blocks(text):
    return "".join(re.findall(r"^```text\n(.*?)^```", text, re.S | re.M)).replace("\n    ", " ").splitlines()


def parameters(function):
    """As the reference writes them: without annotations, and with a default that is a record as `Sampling()`."""
    signature = inspect.signature(function)
    kept = [one.replace(annotation=one.empty) for one in signature.parameters.values() if one.name != "self"]
    text = str(signature.replace(parameters=kept, return_annotation=signature.empty))
    for default in (one.default for one in kept):
        if dataclasses.is_dataclass(default) and default == type(default)():
            text = text.replace(repr(default), f"{type(default).__name__}()")
    return text


def members(kind):
    """A class's public methods and properties. Those of an engine stand once, under `Engine`."""
    for name in dir(kind):
        owner = next(base for base in kind.__mro__ if name in vars(base))
        inherited = kind is not tr.engines.Engine and issubclass(kind, tr.engines.Engine)
        if name.startswith("_") or not owner.__module__.startswith("tailrace"):
            continue
        if inherited and hasattr(tr.engines.Engine, name):
            continue
        if inspect.isroutine(member := getattr(kind, name)) and callable(member):
            yield f"{kind.__name__}.{name}{parameters(member)}"
        elif isinstance(member, property) or hasattr(member, "func"):  # the second is a cached_property
            yield f"{kind.__name__}.{name}"


def public_calls():
    modules = {f"tr.{name}": getattr(tr, name) for name in ("agents", "collectives", "engines", "training")}
    modules |= {"tr": tr} | {name: importlib.import_module(name) for name in ADAPTERS}
    public = {
        f"{at}.{name}": getattr(module, name) for at, module in modules.items() for name in module.__all__
    }
    public |= {"tailrace.balance.attention_cost": attention_cost, "tailrace.runs.RunReader": RunReader}
    for name, value in public.items():
        if inspect.ismodule(value):
            continue
        error = inspect.isclass(value) and issubclass(value, Exception)
        yield name if error or value.__name__ in NOT_CONSTRUCTED else name + parameters(value)
        if inspect.isclass(value) and not name.startswith("tailrace.interop"):
            yield from members(value)
    yield from members(Stream)
    yield from members(Step)


def test_the_calls_are_the_public_ones_with_their_defaults():
    assert {*signature_blocks(TEXT), *names("Call")} == set(public_calls())


@pytest.mark.parametrize("title", [title for title, text in SECTIONS.items() if signature_blocks(text)])
def test_a_section_explains_the_arguments_of_its_signatures(title):
    arguments = re.findall(r"(?:\(|, )([a-z_]+)(?=[=,)])", "\n".join(signature_blocks(SECTIONS[title])))
    assert set(names("Argument", SECTIONS[title])) == set(arguments)


def test_the_policies():
    assert {name.partition(":")[0] for name in names("Policy")} == set(POLICIES)


def test_the_columns_and_metrics_are_those_of_real_rollouts():
    pytest.importorskip("transformers", "5.15")  # which parses tool calls

    def score(group):
        return [1.0] * len(group)

    columns, metrics, tokenizer = set(), set(), chatty.tokenizer()
    prompts = tr.Prompts.mix({"NAME": tr.read_prompts([{"prompt": "What is 2 + 3?"}], tokenizer=tokenizer)})
    agent = tr.agents.tools([chatty.add])
    simulated = tr.engines.Simulated(lambda prompt, seed: 3)
    for engine, options in [(Scripted(flops_per_token=1), {}), (simulated, {"agent": agent})]:
        with tr.Rollout([engine], n=2, tokenizer=tokenizer, peak_flops=1e12, **options) as rollout:
            with rollout.paused():
                pass
            others = {"curriculum": tr.Curriculum()} if options else {"baseline": True}
            for batch in rollout.stream(prompts, groups=1, score=score, **others):
                columns |= set(batch.columns) - {"prompt"}
                metrics |= {re.sub(r"^idle_share/\d+", "idle_share/ENGINE", key) for key in rollout.metrics}
    assert set(names("Column")) == columns
    assert set(names("Metric")) - {"finish/REASON"} == metrics


def help_text(*command):
    return subprocess.check_output([sys.executable, "-m", "tailrace", *command, "--help"], text=True)


@pytest.mark.slow
def test_the_flags_are_the_commands_own_with_their_defaults():
    commands = re.findall(r"^  (\w+)", help_text().partition("\nCommands:")[2], re.M)
    assert {f"tailrace {name}" for name in commands} == {
        title for title in SECTIONS if title.startswith("tailrace")
    }
    for command in commands:
        actual = {}
        for entry in re.split(r"\n  (?=-)", help_text(command).partition("\nOptions:")[2])[1:]:
            default = re.search(r"\[default:\s+(.*?)\]", entry, re.S)
            for flag in re.match(r"[\w-]+(?: / [\w-]+)?", entry)[0].split(" / "):
                actual[flag] = "".join(default[1].split()) if default else ""
        del actual["--help"]
        table = rows("Flag", SECTIONS[f"tailrace {command}"])
        assert {flag: cells[1] for cells in table for flag in re.findall(r"`(.*?)`", cells[0])} == actual
