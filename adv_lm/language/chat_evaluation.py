"""A run's `evaluate` on chats: the perplexity of the answers, and the scores of its own."""

import itertools
import json
from typing import TYPE_CHECKING, Any

import numpy as np

from adv_core.display import say
from adv_core.errors import UserError
from adv_core.evaluation import Score
from adv_core.own_files import EVALUATION
from adv_lm.language.chatting import by_prompt, score_answers
from adv_lm.language.data.chat_corpus import windows_in_memory
from adv_lm.language.evaluation import bits_per_byte, log_probabilities, score_of_mean
from adv_lm.language.sampling import MAX_ROWS
from adv_lm.tokenizers.chat_template import Chat

if TYPE_CHECKING:
    from adv_lm.language.run import LanguageModelRun


def evaluate(
    run: "LanguageModelRun", given: list[Chat] | None, split: str, generate: bool
) -> dict[str, Any]:
    """Returns the metrics of the given chats, or else of a split of the run's own."""
    if generate and run.others:
        raise UserError("An ensemble writes no answers. Give --generate one --workdir.")
    score, more, is_partial = (_together if run.others else _alone)(run, given, split)
    results = {
        "split": split,
        **run.origin(),
        "perplexity": score.perplexity,
        **more,
        "loss": score.loss,
        "tokens": score.tokens,
        "unknown_share": 0.0,
        "partial": is_partial,
    }
    if not generate:
        return results

    examples = by_prompt(run.dataset.chats(split) if given is None else given)
    cap = run.config.max_eval_batches
    answers = run.chat_model.answer_greedily(run.params, examples[: cap and cap * MAX_ROWS])
    results["partial"] = is_partial or len(answers) < len(examples)
    if given is None:  # a user's own input stays out of the run folder
        lines = (json.dumps(answer, ensure_ascii=False) + "\n" for answer in answers)
        run.keep(f"{EVALUATION}/{split}.answers.jsonl", "".join(lines).encode())
    return results | score_answers(answers)


def _alone(
    run: "LanguageModelRun", given: list[Chat] | None, split: str
) -> tuple[Score, dict[str, float], bool]:
    """Returns the answers' score, their bits per byte, and whether some were left out."""
    chat_model, limit = run.chat_model, run.model.max_length
    if given is None:
        windows = run.dataset.windows(split, chat_model.template, limit)
    else:
        windows = windows_in_memory(given, chat_model.template, limit)
        for warning in chat_model.describe_long(windows.chat_lengths):
            say(warning)
    score, more = chat_model.evaluate(run.params, chat_model.evaluated_batches(windows, run.config))
    return score, more, score.tokens < int(windows.answer_lengths.sum())


def _together(
    run: "LanguageModelRun", given: list[Chat] | None, split: str
) -> tuple[Score, dict[str, float], bool]:
    """`_alone` for an ensemble. Its members pack their rows differently, so it goes by chat."""
    remaining, cap = iter(given or run.dataset.chats(split)), run.config.max_eval_batches
    chats = list(itertools.islice(remaining, cap and cap * run.config.batch_size))
    measured = (x.chat_model.measure(x.params, chats, log_probabilities) for x in run.members)
    score = score_of_mean([np.concatenate(log_ps) for log_ps in measured])
    encoded = run.chat_model.template.encode(chats)
    rows = ({"targets": ids[None], "weights": is_answer[None]} for ids, is_answer in encoded)
    bits = bits_per_byte(score, run.chat_model.sizes, rows)
    return score, bits, next(remaining, None) is not None
