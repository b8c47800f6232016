"""Split a language model between ranks, and compare it with the whole one.

torchrun --nproc-per-node=2 examples/tensor_parallel_model.py
mpirun -n 2 python examples/tensor_parallel_model.py
"""

import argparse
import json
import os
import sys
from typing import Any

import torch
import torch.distributed
from transformers import AutoModelForCausalLM, AutoTokenizer

import slantile as st
import slantile.torch


def join_ranks() -> Any:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        torch.distributed.init_process_group("gloo")
        return None  # the default group
    from mpi4py import MPI

    return MPI.COMM_WORLD


def projection_weights(model: Any) -> int:
    return sum(each.numel() for name, each in model.named_parameters() if "_proj." in name)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--new-tokens", type=int, default=24)
    return parser.parse_args()


@torch.no_grad()
def main() -> None:
    args = parse_arguments()
    group = join_ranks()
    rank, size = st.dist.rank_and_size(group)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    chat = [{"role": "user", "content": args.prompt}]
    inputs = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    slantile.torch.accelerate(model)
    all_weights = projection_weights(model)
    whole = model(**inputs).logits

    slantile.torch.shard_llama(model, group)  # splits the model in place

    # Every rank gets the same logits, bit for bit, so greedy decoding keeps them in step.
    sharded = model(**inputs).logits
    tokens = model.generate(**inputs, max_new_tokens=args.new_tokens, do_sample=False)
    if group is None:
        torch.distributed.destroy_process_group()
    if rank != 0:
        return

    same_bits = torch.equal(sharded, whole)
    report = {
        "text": tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True),
        "ranks": size,
        "share_of_projection_weights": projection_weights(model) / all_weights,
        "same_bits": same_bits,
    }
    print(json.dumps(report, indent=2))
    if not same_bits:
        sys.exit("the logits differ from those of the whole model")


if __name__ == "__main__":
    main()
