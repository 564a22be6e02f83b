"""CTranslate2's side of a translator's or a language model's command."""

from typing import Any

import ctranslate2

from benchmarks.cases import Outcome, Request, Round
from benchmarks.commands import text

_SENTENCES, _TOKENS = 32, 2048  # in a batch


def start(request: Request, **options: Any) -> Round:
    """`options` are CTranslate2's own, for its threads and its type."""
    options = {"compute_type": "float32", "device": "auto"} | options
    if request.name == "translate":
        return _translation(request, options)
    model = _LanguageModel(request.export, options)
    return lambda: Outcome(text.answer(request, model))


def _translation(request: Request, options: dict[str, Any]) -> Round:
    import sentencepiece

    subwords = sentencepiece.SentencePieceProcessor(f"{request.export}/ct2/subwords.model")
    translator = ctranslate2.Translator(f"{request.export}/ct2", **options)
    forced = text.read_settings(request)["forced_length"]

    def run() -> Outcome:
        results = translator.translate_batch(
            subwords.encode(text.read_lines(request), out_type=str),
            max_batch_size=_SENTENCES,
            beam_size=request.flags["beam"],
            max_decoding_length=forced or 256,
        )
        end = forced - 1 if forced else None  # our last step may only end the sentence
        return Outcome([subwords.decode(result.hypotheses[0][:end]) for result in results])

    return run


class _LanguageModel:
    def __init__(self, folder: str, options: dict[str, Any]) -> None:
        from tokenizers import Tokenizer

        self.tokenizer = Tokenizer.from_file(f"{folder}/transformers/tokenizer.json")
        self._generator = ctranslate2.Generator(f"{folder}/ct2", **options)
        self._threads = options.get("inter_threads", 1)

    def score(self, windows: list[text.Window]) -> list[float]:
        tokens = [self._tokens(ids) for ids, _ in windows]
        results = self._generator.score_batch(tokens, max_batch_size=_TOKENS, batch_type="tokens")
        return [sum(one.log_probs[old:]) for one, (_, old) in zip(results, windows, strict=True)]

    def generate(self, prompts: list[list[int]], length: int) -> list[list[int]]:
        results = self._generator.generate_batch(
            [self._tokens(ids) for ids in prompts],
            max_batch_size=-(-len(prompts) // self._threads),
            max_length=length,
            end_token=[],
            include_prompt_in_result=False,
        )
        return [result.sequences_ids[0] for result in results]

    def _tokens(self, ids: list[int]) -> list[Any]:
        return [self.tokenizer.id_to_token(one) for one in ids]
