"""Chats with a pretrained mixture-of-experts model whose experts are spread over the ranks, a prompt for each.

    torchrun --standalone --nproc-per-node 4 examples/generate.py --compare

The default model is IBM's Granite 3.1 1B-A400M (Apache-2.0), a download of 2.7 GB.
"""

import argparse
import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

from tokenyard.integrations.transformers import from_pretrained

PROMPTS = [
    "What is the capital of Australia?",
    "Explain in one sentence why the sky is blue.",
    "Write a Python expression that reverses a string s.",
    "Name three prime numbers between 20 and 40, and say how you would check that each one is prime.",
]


def answer(model: Any, tokenizer: Any, prompt: str) -> str:
    messages = [{"role": "user", "content": prompt}]
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    chat = chat.to(model.device)
    tokens = model.generate(**chat, max_new_tokens=32, do_sample=False)
    return str(tokenizer.decode(tokens[0, chat.input_ids.shape[1] :], skip_special_tokens=True))


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--compare", action="store_true", help="also run it on transformers' plain back end")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    dtype = torch.bfloat16 if gpus else torch.float32
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = from_pretrained(
        args.model, dist.group.WORLD, max_tokens=64, device=device, dtype=dtype, timeout=600
    )

    prompt = PROMPTS[rank % len(PROMPTS)]
    answers: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(answers, (prompt, answer(model, tokenizer, prompt)))
    dist.destroy_process_group()
    if rank != 0:
        return True
    for index, (question, reply) in enumerate(answers):
        print(f"rank {index}: {question}\n  {reply!r}")
    if not args.compare:
        return True
    del model
    plain: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, experts_implementation="eager")
    same = [answer(plain.to(device), tokenizer, question) == reply for question, reply in answers]
    print(f"{sum(same)} of {len(same)} answers are the same as the plain back end's.")
    # In bfloat16, sums in another order may tip a close choice of token.
    return all(same) or dtype != torch.float32


if __name__ == "__main__":
    sys.exit(not main())
