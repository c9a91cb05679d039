"""Export a language model's prefill and decode step, which share its weights and its cache, to `smollm.pt2`."""

import torch
from torch.export.pt2_archive._package import package_pt2
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE_LENGTH, LONGEST_PROMPT = 256, 128


class Step(TorchExportableModuleWithStaticCache):
    """Adds tokens to the cache from a position on, and returns the logits of the next token."""

    def forward(self, tokens: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        return super().forward(tokens, cache_position=position)[:, -1]


def tokenized(question: str) -> list[int]:
    tokenizer, chat = AutoTokenizer.from_pretrained(NAME), [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, use_kernels=False)
    model.generation_config.update(use_cache=True, cache_implementation="static")
    step = Step(model, batch_size=1, max_cache_len=CACHE_LENGTH).eval()
    chat = tokenized("What is the capital of France?")
    prompt, token = torch.tensor([chat[:-1]]), torch.tensor([chat[-1:]])
    any_length = {"tokens": {1: torch.export.Dim("length", max=LONGEST_PROMPT)}, "position": None}
    with torch.no_grad():
        programs = {
            "prefill": torch.export.export(step, (prompt, torch.tensor([0])), dynamic_shapes=any_length),
            "decode": torch.export.export(step, (token, torch.tensor([len(chat) - 1]))),
        }
    package_pt2("smollm.pt2", exported_programs=programs)


if __name__ == "__main__":
    main()
