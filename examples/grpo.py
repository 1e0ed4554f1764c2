"""GRPO and DAPO, on a CPU or on a GPU for each rank: a small model learns to answer a sum, and then to stop.

    python examples/grpo.py --out runs/grpo [--dapo] [--staleness 1] [--backend ray]

The same command again resumes, and `tailrace report runs/grpo` draws the run. See docs/grpo.md.
"""

import argparse
import contextlib
import itertools
import re
import shutil
from pathlib import Path

import torch
import transformers
from torch.nn.parallel import DistributedDataParallel

import tailrace as tr
from tailrace.collectives import micro_batches
from tailrace.training import model_logprobs, policy_loss, prepare

TOKENS = ["prompt_ids", "response_ids"]
FETCHED = [*TOKENS, "group", "logprobs", "advantages", "weights"]
SHOWN = {"reward": ".2f", "length/mean": ".1f", "logprob_gap": ".1e", "held_out_reward": ".2f"}


def sums(tokenizer):
    """The prompts to train on, and those held out. For your own, see `tr.read_prompts`."""
    train, held_out = [], []
    for a, b in itertools.product(range(1, 10), repeat=2):
        system = {"role": "system", "content": "Reply with only the number."}
        chat = [system, {"role": "user", "content": f"What is {a}+{b}?"}]
        tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        (held_out if abs(a - b) in (3, 7) else train).append({"prompt_ids": tokens, "answer": str(a + b)})
    return train, held_out


def score(group):
    """Half for the right last number, a quarter for ending, and a quarter for saying nothing else."""
    return [
        (2 * (re.findall(r"\d+", text)[-1:] == [answer]) + (end == "stop") + text.strip().isdecimal()) / 4
        for text, answer, end in zip(group["response"], group["answer"], group["finish_reason"], strict=True)
    ]


class Trainer:
    """One rank. It fetches its own rows from the store, and DDP averages the ranks' gradients."""

    def __init__(self, args, checkpoint, device):
        transformers.logging.disable_progress_bar()
        model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint or args.model, dtype="float32")
        model.requires_grad_(False).base_model.layers[-args.layers :].requires_grad_(True)  # at half the cost
        self.model = DistributedDataParallel(model.to(device), gradient_as_bucket_view=True, init_sync=False)
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0, fused=True)
        if checkpoint:
            self.optimizer.load_state_dict(torch.load(checkpoint / "optimizer.pt"))
        self.clip, self.max_tokens = (0.8, 1.28 if args.dapo else 1.2), args.max_tokens

    @tr.register(dispatch="balanced", by=TOKENS, together="group", columns=FETCHED)
    def update(self, batch):
        """One optimizer step. Returns the logprobs from before it, which become a column in the store."""
        parts, outputs = micro_batches(batch, by=TOKENS, max_tokens=self.max_tokens, together="group"), []
        for part in parts:
            with contextlib.nullcontext() if part is parts[-1] else self.model.no_sync():
                logprobs = model_logprobs(self.model, part)["logprobs"]
                policy_loss(logprobs, part, clip=self.clip).backward()
            outputs.append(logprobs.with_values(logprobs.values.detach().cpu()))
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, error_if_nonfinite=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return tr.Batch({"trainer_logprobs": parts.restore(outputs)}, ids=batch.ids)

    @tr.register(dispatch="first")
    def weights(self):
        return tr.Weights.of(self.model)  # only a handle: the engines read the tensors from shared memory

    @tr.register(dispatch="first")
    def save(self, checkpoint):
        self.model.module.save_pretrained(checkpoint)
        torch.save(self.optimizer.state_dict(), checkpoint / "optimizer.pt")


def learn(batch, store, trainers, args):
    """Train on one batch. Returns its logprobs under the weights that the engines still hold."""
    batch = prepare(batch, mode="token" if args.dapo else "sequence", averaged_over=trainers.size)
    meta = trainers.update(store.put(batch))
    logprobs = store.get(meta, ["trainer_logprobs"])["trainer_logprobs"]
    for _ in range(args.updates - 1):
        trainers.update(meta)
    store.drop(meta)
    return logprobs


def train(args, prompts, held_out, run, rollout, store, trainers):
    def evaluate():  # with a seed of its own, so that only the weights differ from one time to the next
        return {"held_out_reward": rollout.generate(held_out, n=4, seed=0, score=score)["reward"].mean()}

    def record(batch, metrics, **more):  # after a kill, the run resumes from the last step that got here
        run.add(batch, metrics=metrics, state=rollout.state_dict(), **more)
        shown = [f"{name} {metrics[name]:{form}}" for name, form in SHOWN.items() if name in metrics]
        print(f"step {run.batches - 1:<3}", *shown, sep="  ", flush=True)

    if run.batches:
        rollout.update_weights(trainers.weights())
        rollout.load_state_dict(run.state)
    else:  # step 0 has no samples, only the untrained model's evaluation
        record(tr.Batch(), evaluate(), loads=rollout.loads)

    first = run.batches
    keep = tr.rewards_differ if args.dapo else None
    stream = rollout.stream(prompts, groups=args.groups, epochs=None, score=score, keep=keep)
    for step, batch in zip(range(first, args.steps + 1), stream, strict=False):
        logprobs = learn(batch, store, trainers, args)
        gap = (logprobs.values - batch["logprobs"].values).abs().max()  # near zero at staleness 0
        metrics = rollout.metrics | {"reward": batch["reward"].mean(), "logprob_gap": gap}
        loads, failures = rollout.loads, rollout.failures
        if step == first + 1:  # did the first update reach every engine whole?
            print(drift := rollout.check_drift(*(batch[n][:4] for n in TOKENS), logprobs[:4], tolerance=1e-3))
            if not drift.ok:
                raise SystemExit(1)

        weights, saving = trainers.weights(), trainers.save.submit(run.path / f"step-{step}")
        rollout.update_weights(weights)  # while the checkpoint is written
        if step % args.evaluate_every == 0 or step == args.steps:
            metrics |= evaluate()
        saving.result()
        record(batch, metrics, loads=loads, failures=failures)
        shutil.rmtree(run.path / f"step-{step - 1}", ignore_errors=True)


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--out", type=Path, default="runs/grpo", help="the run folder")
    add("--steps", type=int, default=8, help="batches to train on")
    add("--groups", type=int, default=4, help="prompts in a batch")
    add("-n", type=int, default=8, help="samples of each prompt")
    add("--max-new-tokens", type=int, default=12)
    add("--lr", type=float, default=1e-4)
    add("--layers", type=int, default=8, help="how many of the last layers are trained")
    add("--updates", type=int, default=1, help="optimizer steps on each batch")
    add("--dapo", action="store_true", help="dynamic sampling, clip-higher and a token-level loss")
    add("--staleness", type=int, default=0, help="how many batches generation may run ahead")
    add("--seed", type=int, default=0)
    add("--evaluate-every", type=int, default=4)
    add("--engines", type=int, default=2)
    add("--ranks", type=int, default=torch.cuda.device_count() or 2)
    add("--max-tokens", type=int, default=512, help="of a micro-batch")
    add("--backend", choices=["local", "ray"], default="local", help="for the store and the trainers")
    return parser.parse_args()


def main(args):
    if args.backend == "ray":
        import ray

        ray.init()  # joins the cluster in RAY_ADDRESS, or starts one
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    free = {"out", "steps", "evaluate_every", "engines", "ranks", "max_tokens", "backend"}  # on resuming
    run = tr.Run(args.out.absolute(), settings={k: v for k, v in vars(args).items() if k not in free})
    checkpoint = run.path / f"step-{run.batches - 1}" if run.batches > 1 else None
    device = "cuda" if torch.cuda.device_count() >= args.ranks else "cpu"
    engines = [tr.engines.Local(args.model, dtype="float32") for _ in range(args.engines)]
    options = {"n": args.n, "seed": args.seed, "max_staleness": args.staleness, "tokenizer": tokenizer}
    placement = {"size": args.ranks, "backend": args.backend, "device": device}
    with (
        run,
        tr.Rollout(engines, sampling=tr.Sampling(max_new_tokens=args.max_new_tokens), **options) as rollout,
        tr.Store.ray() if args.backend == "ray" else tr.Store.local() as store,
        tr.WorkerGroup(Trainer, args=[args, checkpoint, device], **placement) as trainers,
    ):
        train(args, *sums(tokenizer), run, rollout, store, trainers)


if __name__ == "__main__":
    main(arguments())
