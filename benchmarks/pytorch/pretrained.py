"""The sides that `transformers` provides: a language model's commands, and LoRA with `peft`."""

from typing import Any

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from benchmarks.cases import Outcome, Request, Round
from benchmarks.commands import text
from benchmarks.pytorch.head import Step, Wrap
from benchmarks.pytorch.optimizer import make_update

_WINDOWS = 16  # in a batch


def start(request: Request, is_half: bool = False) -> Round:
    """`generate`, `score` or `evaluate`, with any adapters merged."""
    model = _LanguageModel(f"{request.export}/transformers", is_half)
    return torch.inference_mode()(lambda: Outcome(text.answer(request, model)))


def training(config: Any, params: dict[str, Any], wrap: Wrap) -> Step:
    """One step of LoRA. In bfloat16 all weights are of that type, which spares the casts."""
    import peft

    dtype, rank = torch.bfloat16 if wrap.is_half else torch.float32, config.lora.rank
    base = AutoModelForCausalLM.from_pretrained(config.model.pretrained, dtype=dtype)
    lora = peft.LoraConfig(r=rank, lora_alpha=rank * config.lora.scale, target_modules="all-linear")
    model = peft.get_peft_model(base, lora, autocast_adapter_dtype=False).train()
    peft.set_peft_model_state_dict(model, params)
    update = make_update(model, config)
    wrap = wrap._replace(is_half=False)
    wrap.layers(base.model.layers)

    @wrap
    def cross_entropy(hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(base.lm_head(hidden).float(), targets)

    def step(batch: dict[str, Any]) -> tuple[Tensor, int]:
        hidden = base.model(batch["inputs"], use_cache=False).last_hidden_state
        loss = cross_entropy(hidden.flatten(0, 1), batch["targets"].flatten())
        loss.backward()
        update(batch["rate_scale"])
        return loss.detach(), batch["targets"].numel()

    return step


class _LanguageModel:
    def __init__(self, folder: str, is_half: bool) -> None:
        dtype = torch.bfloat16 if is_half else torch.float32
        self.tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
        self._model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()

    def score(self, windows: list[text.Window]) -> list[float]:
        order = sorted(range(len(windows)), key=lambda index: len(windows[index][0]))
        totals = [0.0] * len(windows)
        for first in range(0, len(order), _WINDOWS):
            chosen = order[first : first + _WINDOWS]
            ids = pad_sequence([torch.tensor(windows[index][0]) for index in chosen], True)
            logits = self._model(ids[:, :-1], use_cache=False).logits.flatten(0, 1).float()
            losses = F.cross_entropy(logits, ids[:, 1:].flatten(), reduction="none")
            for index, own in zip(chosen, losses.view(len(ids), -1), strict=True):
                tokens, old = windows[index]
                totals[index] = -own[old : len(tokens) - 1].sum().item()
        return totals

    def generate(self, prompts: list[list[int]], length: int) -> list[list[int]]:
        ids = pad_sequence(list(map(torch.tensor, prompts)), True, -1, "left")
        inputs = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}
        limits = {"max_new_tokens": length, "max_length": None, "pad_token_id": 0}
        found = self._model.generate(**inputs, **limits, do_sample=False, eos_token_id=None)
        return found[:, ids.shape[1] :].tolist()
