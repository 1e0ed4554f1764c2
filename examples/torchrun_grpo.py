"""GRPO under torchrun and FSDP2: a small model learns to answer a sum, and then to stop. See docs/torchrun.md."""

import argparse
import os
import re
import shutil

import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import tailrace as tr


def reward(sample):
    right = re.findall(r"\d+", sample["response"])[-1:] == [sample["answer"]]
    return (right + (sample["finish_reason"] == "stop")) / 2


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--out", default="runs/fsdp", help="the same folder again resumes")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--lr", type=float, default=1e-4)
args, ranks, first = parser.parse_args(), int(os.environ["WORLD_SIZE"]), os.environ["RANK"] == "0"
device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
torch.distributed.init_process_group("gloo" if device == "cpu" else "cpu:gloo,cuda:nccl")
mesh = torch.distributed.init_device_mesh(device, (ranks,))  # also picks this rank's GPU
model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype="float32").requires_grad_(False)
trained = model.base_model.layers[-8:].requires_grad_(True)  # only the last layers, at half the cost
for module in *model.base_model.layers, model:
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(trained.parameters(), lr=args.lr, weight_decay=0)

run = tr.Run(args.out, settings={"model": args.model}) if first else None
[done] = tr.collectives.gather_lists([run.batches] if first else [])
if done:
    dcp.load({"all": (saved := [*get_state_dict(model, optimizer)])}, checkpoint_id=f"{args.out}/step-{done}")
    set_state_dict(model, optimizer, model_state_dict=saved[0], optim_state_dict=saved[1])
weights, stream = tr.Weights.of(model), None  # on every rank, since it gathers
if first:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    engines, sampling = [tr.engines.Local(args.model)], tr.Sampling(max_new_tokens=12)
    rollout = tr.Rollout(engines, n=8, sampling=sampling, tokenizer=tokenizer)
    rollout.update_weights(weights)
    rollout.load_state_dict(run.state or rollout.state_dict())
    pairs = [(a, b) for a in range(9) for b in range(9)]
    sums = [{"prompt": f"Give only the number: {a}+{b}?", "answer": str(a + b)} for a, b in pairs]
    prompts = tr.read_prompts(sums, tokenizer=tokenizer)
    batches = rollout.stream(prompts, groups=4, epochs=None, score=tr.Scorer(reward))
    stream = (tr.training.prepare(batch, averaged_over=ranks) for batch in batches)

split = {"by": ["prompt_ids", "response_ids"], "together": "group"}
for step, mine in zip(range(done, args.steps), tr.collectives.scatter_stream(stream, **split), strict=False):
    for part in tr.collectives.micro_batches(mine, max_tokens=2048, **split):
        tr.training.policy_loss(tr.training.model_logprobs(model, part)["logprobs"], part).backward()
    optimizer.step()
    optimizer.zero_grad()
    weights = tr.Weights.of(model)
    dcp.save({"all": [*get_state_dict(model, optimizer)]}, checkpoint_id=f"{args.out}/step-{step + 1}")
    if first:
        rollout.update_weights(weights)
        run.add(tr.Batch(), metrics=rollout.metrics, state=rollout.state_dict())  # the step counts from here
        shutil.rmtree(f"{args.out}/step-{step}", ignore_errors=True)
        print(f"step {step + 1}  reward {rollout.metrics['reward/mean']:.2f}", flush=True)
torch.distributed.barrier()
os._exit(0)  # FSDP2 never frees gloo's threads, which can abort a normal exit. The engines end with us.
