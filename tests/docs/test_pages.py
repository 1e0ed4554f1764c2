"""The manual is short, its examples run, and its links lead somewhere. docs/contributing.md has the conventions."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import chatty
import loopback
import pytest
import tiny

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, *DOCS]
FOR_LOOK_UP = {"architecture", "benchmarks", "contributing", "formats", "reference", "troubleshooting"}
GUIDES = [page for page in DOCS if page.stem not in FOR_LOOK_UP]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOL_MODEL = "ibm-granite/granite-4.0-350m"
PEERS = {"datasets", "ray", "tensordict", "trl", "verl"}  # installed by make test-interop alone
# A fenced block, and the `text` block that follows it at once, which is its output.
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.S | re.M)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def runs_here(block):
    return block[1] == "python" or (block[1] == "sh" and re.search(r"^tailrace ", block[2], re.M))


def examples(page):
    return list(filter(runs_here, BLOCK.finditer(page.read_text())))


def script(page):
    """A page's examples in order, inside its setting if it has one, which supplies the names left to the reader."""
    shell = "import subprocess; subprocess.run(['bash', '-ec', {!r}], check=True)"
    code = "\n".join(one[2] if one[1] == "python" else shell.format(one[2]) for one in examples(page))
    setting = Path(__file__).parent / "settings" / f"{page.stem}.txt"
    return (setting.read_text() if setting.exists() else "PAGE").replace("PAGE", code)


@pytest.fixture(scope="session")
def tool_model(tmp_path_factory):
    """The folder of a tiny random model whose chat template has tools."""
    folder, model = tmp_path_factory.mktemp("tools"), tiny.model()
    model.resize_token_embeddings(chatty.SIZE, mean_resizing=False)
    model.config.max_position_embeddings = 2048
    model.save_pretrained(folder)
    chatty.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.slow
@each([page for page in PAGES if examples(page)])
def test_the_examples_run(page, tiny_model, tool_model, tmp_path, request):
    code = script(page)
    peers = PEERS.intersection(re.findall(r"^ *(?:import|from) (\w+)", code, re.M))
    if request.config.getoption("--require-peers", False):
        if not peers:
            pytest.skip("it needs no peer, so make test-slow runs it")
    elif missing := sorted(name for name in peers if importlib.util.find_spec(name) is None):
        pytest.skip(f"it needs {', '.join(missing)}: run make test-interop")
    (tmp_path / "page.py").write_text(
        code.replace(MODEL, str(tiny_model)).replace(TOOL_MODEL, str(tool_model))
    )
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    command = tmp_path / "bin" / "tailrace"
    command.parent.mkdir()
    command.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m tailrace "$@"\n')
    command.chmod(0o755)
    with loopback.environment():
        environment = {**os.environ, "PATH": f"{command.parent}{os.pathsep}{os.environ['PATH']}"}
        arguments = [sys.executable, "page.py", ROOT / "tests"]
        done = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    if MODEL not in code and TOOL_MODEL not in code:  # a tiny model says other things than the real one
        for block in examples(page):
            assert (block[3] or "") in re.sub(r" +\n", "\n", done.stdout)


@each(GUIDES)
def test_a_guide_has_a_running_example_in_its_first_15_lines(page):
    text = page.read_text()
    # tests/examples runs the programs in examples/.
    running = [
        one for one in BLOCK.finditer(text) if runs_here(one) or re.search(r"examples/\w+\.py", one[2])
    ]
    assert running and text.count("\n", 0, running[0].start(2)) < 15


def test_the_guides_have_under_12000_words():
    words = {page.name: len(page.read_text().split()) for page in GUIDES}
    assert sum(words.values()) < 12_000, words


def test_the_readme_leads_to_every_page():
    assert [page.name for page in DOCS if f"](docs/{page.name})" not in README.read_text()] == []


def test_the_readme_quotes_its_figures_from_the_benchmarks():
    def ratios(page):
        return set(re.findall(r"(\d+\.\d+)[x\N{MULTIPLICATION SIGN}]", page.read_text()))

    assert ratios(README) and ratios(README) <= ratios(ROOT / "docs" / "benchmarks.md")


def test_every_benchmark_has_its_section():
    names = set(re.findall(r"\bbench-([a-z_]+)", (ROOT / "Makefile").read_text())) - {"gpu"}
    assert names == set(re.findall(r"^## ([a-z_]+)$", (ROOT / "docs" / "benchmarks.md").read_text(), re.M))


@each(PAGES)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", BLOCK.sub("", target.read_text()), re.M)
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in anchors, f"{path}#{anchor}"


@pytest.mark.parametrize("name", ["architecture.md", "contributing.md"])
def test_the_source_files_that_a_page_names_exist(name):
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", (ROOT / "docs" / name).read_text())
    assert paths
    assert [
        path for path in paths if not any((top / path).exists() for top in (ROOT, ROOT / "src/tailrace"))
    ] == []
