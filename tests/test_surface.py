"""What is public is kept for good, so every addition is deliberate."""

import subprocess
import sys

import tailrace as tr

PUBLIC = {
    tr: "Batch DeadlineError EngineError FormatError InputError Plan Prompts Ragged Rollout RolloutError "
    "Run Sampling TailraceError collectives engines plan read_prompts training "
    "WorkerError WorkerGroup register through_store "
    "BatchMeta ExhaustedError Store StoreError Scorer rewards_differ Episode LimitError Limits agents Weights "
    "Curriculum",
    tr.agents: "environment tools",
    tr.collectives: "MicroBatches Rebalanced broadcast_batch gather_batch gather_lists gather_rows "
    "micro_batches rebalance scatter_batch scatter_stream",
    tr.training: "group_advantages loss_weights packed_inputs per_token response_logprobs "
    "divide_gradients gae model_logprobs policy_loss prepare",
    tr.engines: "Costs Engine Local Request Result SGLang Simulated Specs VLLM",
}


def test_the_public_names():
    for module, names in PUBLIC.items():
        assert sorted(module.__all__) == sorted(names.split())
        assert all(getattr(module, name) is not None for name in module.__all__)


def test_the_light_parts_load_neither_torch_nor_transformers():
    code = (
        "import sys, tailrace as tr, tailrace.cli\n"
        "tr.plan([3, 1], ranks=2), tr.read_prompts, tr.Sampling(), tr.engines.Local('model')\n"
        "tr.engines.VLLM('http://127.0.0.1:1'), tr.engines.SGLang('http://127.0.0.1:1')\n"
        "print({'torch', 'transformers', 'ray', 'aiohttp'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
