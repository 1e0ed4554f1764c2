"""What the driver moves in a pipeline of three stages over the big batch, with and without a store.

Linux counts the bytes of the driver's reads and writes. Memory that is mapped, or received in another way,
would escape that count, so the growth of the driver's peak resident memory is measured as well.
"""

import time
from pathlib import Path

import torch.distributed as dist
import workloads

import tailrace as tr


class Generator:
    def __init__(self, prompts):
        self.batch = workloads.big(prompts=prompts // dist.get_world_size(), seed=dist.get_rank()).batch

    @tr.register
    def generate(self, store):
        batch = tr.Batch(dict(self.batch.items()))
        return batch if store is None else store.put(batch)

    @tr.register
    def nbytes(self):
        return self.batch.nbytes


class Critic:
    @tr.register(dispatch="balanced", columns=["tokens"])
    def values(self, batch):
        return tr.Batch({"values": batch["tokens"].with_values((batch["tokens"].values % 7).float())})


class Trainer:
    @tr.register(dispatch="balanced")
    def step(self, batch):
        sums = {
            name: column.values.sum().item()
            for name, column in batch.items()
            if isinstance(column, tr.Ragged)
        }
        return sums | {"rows": len(batch)}


def pipeline(generator, critic, trainer, store):
    if store is None:
        batch = tr.Batch.concat(generator.generate(None))
        return trainer.step(batch.join(critic.values(batch.select("tokens"))))
    meta = critic.values(tr.BatchMeta.concat(generator.generate(store)))
    metrics = trainer.step(meta)
    store.drop(meta)
    return metrics


def counters(name, *keys):
    fields = dict(line.split(":", 1) for line in Path("/proc/self", name).read_text().splitlines())
    return sum(int(fields[key].split()[0]) for key in keys)


def measure(*parts):
    """The metrics, the bytes read and written, the growth of peak memory, and the seconds."""
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak
    memory, moved, start = counters("status", "VmHWM"), counters("io", "rchar", "wchar"), time.perf_counter()
    metrics = pipeline(*parts)
    seconds, moved = time.perf_counter() - start, counters("io", "rchar", "wchar") - moved
    return metrics, moved, (counters("status", "VmHWM") - memory) * 1024, seconds


def main():
    with (
        tr.Store.local() as store,
        tr.WorkerGroup(Generator, 2, args=[512], device="cpu") as generator,
        tr.WorkerGroup(Critic, 2, device="cpu") as critic,
        tr.WorkerGroup(Trainer, 2, device="cpu") as trainer,
    ):
        nbytes = sum(generator.nbytes())
        print(f"The batch has {nbytes / 1e6:.0f} MB. The most bytes and the least time of three steps:\n")
        print(
            "| the driver passes | read and written, MB | of the batch | peak memory growth, MB | step, ms |"
        )
        print("| --- | --- | --- | --- | --- |")
        results = []
        for name, through in (("BatchMeta", store), ("Batch", None)):
            pipeline(generator, critic, trainer, through)
            steps = [measure(generator, critic, trainer, through) for _ in range(3)]
            metrics, moved, memory, seconds = zip(*steps, strict=True)
            results += metrics
            print(
                f"| {name} | {max(moved) / 1e6:.2f} | {max(moved) / nbytes:.2%} | {max(memory) / 1e6:.1f} "
                f"| {min(seconds) * 1000:.0f} |"
            )
        assert all(metrics == results[0] for metrics in results), "the two ways must compute the same"


if __name__ == "__main__":
    main()
