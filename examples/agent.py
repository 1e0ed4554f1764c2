"""GRPO on a CPU: a small model learns to call a tool, and to answer with its result. See docs/agents.md."""

import argparse
import random
import re

import torch
import transformers

import tailrace as tr
from tailrace.training import model_logprobs, policy_loss, prepare

TRAIN = "cat dog fox owl bee cow pig hen ant bat elk rat ape ram eel bear wolf deer frog duck seal crab"
HELD_OUT = "goat fish swan moth horse sheep mouse tiger zebra whale shark snake eagle camel otter panda"
LESSON = [("system", "Reply lookup(name) to get a code, then reply with the code.")]
LESSON += [("user", "Code of lion?"), ("assistant", "lookup(lion)"), ("tool", "52"), ("assistant", "52")]


async def agent(episode, row):
    messages = list(episode.messages)
    messages.append(await episode.chat(messages))
    if messages[-1]["content"] != f"lookup({row['animal']})":
        return 0.0
    code = str(random.Random(episode.id).randrange(10, 100))  # the tool: its result cannot be memorized
    answer = await episode.chat([*messages, {"role": "tool", "content": code}])
    return float(re.findall(r"\d+", answer["content"] or "") == [code])


def prompts(animals, tokenizer):
    rows = []
    for animal in animals.split():
        chat = [*LESSON, ("user", f"What is the code of the {animal}?")]
        rows.append({"animal": animal, "messages": [{"role": role, "content": text} for role, text in chat]})
    return tr.read_prompts(rows, tokenizer=tokenizer)


def learn(model, optimizer, batch):
    """One on-policy step. The mask gives the tool's tokens no weight."""
    batch = prepare(batch)
    policy_loss(model_logprobs(model, batch)["logprobs"], batch).backward()
    optimizer.step()
    optimizer.zero_grad()


def main(args):
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    trained = model.requires_grad_(False).base_model.layers[-8:].requires_grad_(True)  # at half the cost
    optimizer = torch.optim.Adam(trained.parameters(), lr=7e-5, fused=True)
    train, held_out = prompts(TRAIN, tokenizer), prompts(HELD_OUT, tokenizer)
    options = {"n": 8, "sampling": tr.Sampling(max_new_tokens=12), "seed": args.seed, "tokenizer": tokenizer}
    engines = [tr.engines.Local(args.model, device="cpu")]
    with tr.Run(args.out) as run, tr.Rollout(engines, agent=agent, **options) as rollout:
        if run.batches:
            raise SystemExit(f"{args.out} holds a run already")
        print(f"held-out success before: {rollout.generate(held_out, seed=args.seed)['reward'].mean():.1%}")
        for step, batch in zip(range(args.steps), rollout.stream(train, groups=4, epochs=None), strict=False):
            run.add(batch, metrics=rollout.metrics, loads=rollout.loads, tokenizer=tokenizer)
            print(f"step {step + 1}  reward {rollout.metrics['reward/mean']:.2f}", flush=True)
            learn(model, optimizer, batch)
            rollout.update_weights(model)
        print(f"held-out success after: {rollout.generate(held_out, seed=args.seed)['reward'].mean():.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", default="runs/agent", help="a new run folder, for `tailrace report`")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    main(parser.parse_args())
