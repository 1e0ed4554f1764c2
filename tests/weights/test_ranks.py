"""Two real ranks over gloo publish one snapshot."""

import multiprocessing
import os
import resource
import signal
from pathlib import Path

import loopback
import pytest
import torch
from architectures import LIKE_LLAMA, SUPPORTED
from killed_rank import publish_until_killed
from scripted import wait_until
from shared_memory import holders, open_snapshots

import tailrace as tr

pytest.importorskip("peft")
pytestmark = pytest.mark.slow

BUCKET = 4 << 20
# The embedding alone is eight buckets, and its rows do not split evenly.
LARGE = {**LIKE_LLAMA, "vocab_size": 32_769, "hidden_size": 256, "tie_word_embeddings": True}


@pytest.fixture(scope="module")
def ranks():
    class Trainer:
        def build(self, kind, options, how):
            import peft
            import transformers
            from torch.distributed.fsdp import fully_shard

            torch.manual_seed(0)
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.for_model(kind, **options)
            )
            layers = model.model.layers
            if how == "lora":
                config = peft.LoraConfig(r=3, target_modules=["q_proj"], init_lora_weights=False)
                model = peft.get_peft_model(model, config)
            self.unsharded = tr.Weights.of(model)
            if how == "ddp":
                model = torch.nn.parallel.DistributedDataParallel(model)
            else:
                mesh = torch.distributed.init_device_mesh("cpu", (2,))
                for module in *layers, model:
                    fully_shard(module, mesh=mesh)
            with torch.no_grad():
                model(torch.tensor([[3, 4]]))  # which leaves the root's parameters gathered
            self.model = model

        @tr.register(dispatch="all")
        def prepare(self, *arguments):
            self.build(*arguments)
            return self.unsharded

        @tr.register(dispatch="all")
        def publish(self, pairs=False):
            return tr.Weights.of(
                self.model.state_dict().items() if pairs else self.model, bucket_bytes=BUCKET
            )

        @tr.register(dispatch="all")
        def extra_bytes(self):
            """The growth of the process's peak memory. Writing a snapshot maps none of it."""
            Path("/proc/self/clear_refs").write_text("5")
            before = self.peak()
            tr.Weights.of(self.model, bucket_bytes=BUCKET)
            return self.peak() - before

        def peak(self):
            return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

        @tr.register(dispatch="all")
        def publish_without_room(self):
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (3 * BUCKET, limits[1]))
            try:
                return tr.Weights.of(self.model, bucket_bytes=BUCKET)
            except tr.InputError as error:
                return str(error)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with loopback.environment(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # so that memory freed earlier cannot hide a gather
        with tr.WorkerGroup(Trainer, 2, device="cpu") as group:
            yield group


def assert_same(weights, expected):
    found, wanted = (dict(*one.buckets()) for one in (weights, expected))
    assert found.keys() == wanted.keys() and all(torch.equal(found[name], wanted[name]) for name in wanted)
    assert (weights.config, weights.adapter) == (expected.config, expected.adapter)


def test_fsdp2_ranks_hold_at_most_two_buckets_and_fail_together(ranks):
    expected, _ = ranks.prepare("llama", LARGE, "fsdp")
    assert all("too little shared memory" in error for error in ranks.publish_without_room())
    first, second = ranks.publish()
    assert first.id == second.id and first.folder == second.folder and first.nbytes > 8 * BUCKET
    assert_same(second, expected)
    assert max(ranks.extra_bytes()) < 2 * BUCKET


@pytest.mark.parametrize(("kind", "how"), [("qwen3_moe", "fsdp"), ("llama", "lora"), ("llama", "ddp")])
def test_other_trainers(ranks, kind, how):
    expected, _ = ranks.prepare(kind, SUPPORTED[kind], how)
    for weights in ranks.publish():
        assert_same(weights, expected)


def test_pairs_of_shards(ranks):
    expected, _ = ranks.prepare("llama", LIKE_LLAMA, "fsdp")
    first, second = ranks.publish(pairs=True)
    assert first.id == second.id and first.specs == expected.specs


@pytest.mark.parametrize("victim", [0, 1], ids=["the writer", "the other"])
def test_a_rank_that_is_killed_gives_the_other_an_error_and_leaves_no_memory(victim, tmp_path):
    context = multiprocessing.get_context("spawn")
    reports, theirs = context.Pipe()
    given = [(rank, victim, tmp_path / "store", theirs) for rank in range(2)]
    processes = [context.Process(target=publish_until_killed, args=arguments) for arguments in given]
    with loopback.environment():
        try:
            for process in processes:
                process.start()
            assert reports.poll(300) and reports.recv() == "halfway"
            (number,) = open_snapshots(processes[0].pid)
            os.kill(processes[victim].pid, signal.SIGKILL)
            assert reports.poll(120)
            assert isinstance(error := reports.recv(), tr.WorkerError) and "a rank has died" in str(error)
            wait_until(lambda: not holders(number))
            assert processes[1 - victim].is_alive()
        finally:
            for process in processes:
                process.kill()
                process.join()
