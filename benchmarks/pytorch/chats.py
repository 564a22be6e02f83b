"""Times `transformers` with `peft` as `benchmarks.chats` times advtext, in both precisions.

python -m benchmarks.pytorch.chats e2e/train.csv mr ref
"""

import json
import sys
import time
from typing import Any

import peft
import torch
import transformers

from benchmarks.chat_cases import NEW_TOKENS, ROUNDS, Chat, prompts_of, read_chats

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_EXAMPLES = 48  # in a round


def main() -> None:
    """Prints each round's examples a second, and tokens a second at batch 1 and 16."""
    chats = read_chats(*sys.argv[1:])
    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL, padding_side="left")
    for dtype in (torch.bfloat16, torch.float32):
        base = transformers.AutoModelForCausalLM.from_pretrained(_MODEL, dtype=dtype)
        adapters = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        model = peft.get_peft_model(base, adapters, autocast_adapter_dtype=False)
        for rows in (8, 16):
            rates = _train(model.train(), _batches(tokenizer, chats, rows))
            print(json.dumps({"dtype": str(dtype), "batch": rows, "examples_per_second": rates}))
        model = model.merge_and_unload().eval()  # which answers faster than the adapters do
        for rows in (1, 16):
            rates = _generate(model, tokenizer, prompts_of(chats)[:rows])
            print(json.dumps({"dtype": str(dtype), "batch": rows, "tokens_per_second": rates}))


def _batches(tokenizer: Any, chats: list[Chat], rows: int) -> list[dict[str, Any]]:
    """Batches from evenly spaced places in the chats sorted by length, with almost no padding."""
    encoded = tokenizer.apply_chat_template(chats, return_dict=False)
    order = sorted(range(len(chats)), key=lambda index: len(encoded[index]))
    count, batches = _EXAMPLES // rows, []
    for number in range(count):
        first = int((number + 0.5) / count * len(order)) - rows // 2
        chosen = order[first : first + rows]
        batch = tokenizer.pad({"input_ids": [encoded[i][:-1] for i in chosen]}, return_tensors="pt")
        labels = batch["input_ids"].clone()
        for row, index in enumerate(chosen):
            prompt = tokenizer.apply_chat_template(
                chats[index][:1], add_generation_prompt=True, return_dict=False
            )
            labels[row, : len(prompt) + 1 - len(encoded[index])] = -100
        batches.append({**batch, "labels": labels})
    return batches


def _train(model: Any, batches: list[dict[str, Any]]) -> list[float]:
    weights = [x for x in model.parameters() if x.requires_grad]
    optimizer, rates = torch.optim.AdamW(weights, lr=1e-4, fused=True), []
    for own in [batches[:1], *[batches] * ROUNDS]:  # the first round warms up
        start = time.perf_counter()
        for batch in own:
            model(**batch, use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        rates.append(_EXAMPLES / (time.perf_counter() - start))
    return rates[1:]


@torch.inference_mode()
def _generate(model: Any, tokenizer: Any, prompts: list[Chat]) -> list[float]:
    inputs = tokenizer.apply_chat_template(
        prompts, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    )
    rates = []
    for length in [2, *[NEW_TOKENS] * ROUNDS]:
        start = time.perf_counter()
        model.generate(**inputs, min_new_tokens=length, max_new_tokens=length, do_sample=False)
        rates.append(len(prompts) * length / (time.perf_counter() - start))
    return rates[1:]


if __name__ == "__main__":
    main()
