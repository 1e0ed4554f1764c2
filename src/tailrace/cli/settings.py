"""The settings that the command keeps in its run folder, and which of them a later command may change."""

import os
from dataclasses import asdict

from tailrace.errors import InputError
from tailrace.prompts import Prompts
from tailrace.rollout import Sampling
from tailrace.runs.journal import plain_json
from tailrace.runs.layout import Settings, differences
from tailrace.runs.revisable import RevisableRun

# These options are settings only when given, so that a folder from before they existed still has the same settings.
PROMPT_OPTIONS = ("system", "prompt_format", "prefill", "template_kwargs")
AGENT_OPTIONS = ("max_turns", "max_episode_tokens", "max_tool_seconds", "limit_reward", "tool_format")
SCORE_SETTINGS = ("score", "answer_column", "score_timeout", "score_code")
SCORE_COLUMNS = "score_columns"  # the setting that lists the samples' columns which the score wrote
_HINTS = {
    "n": "-n may only grow",
    "rows": "--limit may only grow",
    "score": "a scored run stays scored, so give --score",
    "prompts": "the prompts' fingerprint covers the file, the tokenizer and the options by which the file is read",
}


def settings_of(prompts: Prompts, sampling: Sampling, options: Settings) -> Settings:
    """All that decides the samples, as it reads back from JSON. `options` are those that are not None."""
    settings = {"prompts": prompts.fingerprint, "rows": len(prompts)}
    settings |= {name: options[name] for name in ("model", "n", "seed")}
    settings |= {name: value for name, value in asdict(sampling).items() if name != "stop" or value}
    if "agent" in options:
        settings["agent"] = os.path.normpath(options["agent"])
    settings |= {name: options[name] for name in (*PROMPT_OPTIONS, *AGENT_OPTIONS) if name in options}
    return dict(plain_json("settings", settings))


def check_continues(run: RevisableRun, wanted: Settings, all_prompts: Prompts) -> None:
    """Refuse settings under which the folder's samples would not have been drawn. `all_prompts` has no `--limit`."""
    held = run.settings
    allowed = {SCORE_COLUMNS, *SCORE_SETTINGS} - (set() if "score" in wanted else {"score"})
    for name in ("n", "rows"):
        if isinstance(held.get(name), int) and held[name] <= wanted[name]:
            allowed.add(name)
    # A fingerprint covers the number of rows, so the folder's is compared with that of as many rows.
    is_resized = isinstance(rows := held.get("rows"), int) and rows != wanted["rows"]
    if is_resized and all_prompts[:rows].fingerprint == held.get("prompts"):
        allowed.add("prompts")
    refused = {name: words for name, words in differences(held, wanted).items() if name not in allowed}
    if refused.keys() & {"model", *PROMPT_OPTIONS}:  # the cause of another fingerprint, in plainer words
        refused.pop("prompts", None)
    if run.batches and refused:
        causes = (f"{words} ({_HINTS[name]})" if name in _HINTS else words for name, words in refused.items())
        raise InputError(f"{run.path} holds a run with other settings: {'; '.join(causes)}")
