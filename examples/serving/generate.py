"""Generate greedily with the tuned `smollm.vmfb` on the CPU, and check that Transformers picks the same tokens."""

import sys

import numpy as np
import torch
from export import NAME, tokenized
from transformers import AutoModelForCausalLM, AutoTokenizer

from specmgr.api import LoadedModel, load

QUESTION, COUNT = "Why is the sky blue?", 32


def generate(module: LoadedModel, prompt: list[int]) -> list[int]:
    tokens = [int(module.prefill(np.array([prompt]), np.array([0])).argmax())]
    for position in range(len(prompt), len(prompt) + COUNT - 1):
        tokens.append(int(module.decode(np.array([tokens[-1:]]), np.array([position])).argmax()))
    return tokens


def main() -> None:
    tokenizer, prompt = AutoTokenizer.from_pretrained(NAME), tokenized(QUESTION)
    tokens = generate(load("smollm.vmfb", parameters="model=smollm.imported.irpa"), prompt)
    print(tokenizer.decode(tokens))

    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, use_kernels=False)
    expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=COUNT)[0, len(prompt) :]
    if tokens != expected.tolist():
        sys.exit(f"Transformers generates other tokens: {tokenizer.decode(expected)}")
    print(f"Transformers generates the same {COUNT} tokens.")


if __name__ == "__main__":
    main()
