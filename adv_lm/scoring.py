"""BLEU, chrF and the paired bootstrap, all by sacreBLEU."""

import dataclasses
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import regex
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest

from adv_lm.tokenizers.subwords import lower

# sacreBLEU's own choices, then the languages without spaces for which it has no rule.
_TOKENIZERS = {
    **dict.fromkeys(["zh", "zho", "chi", "cmn", "yue"], "zh"),
    **dict.fromkeys(["ja", "jpn", "jp"], "ja-mecab"),
    **dict.fromkeys(["ko", "kor"], "ko-mecab"),
    **dict.fromkeys(["th", "tha", "lo", "lao", "km", "khm", "my", "mya"], "char"),
    **dict.fromkeys(["bo", "bod", "dz", "dzo"], "char"),
}
_LETTERS = regex.compile(r"[\p{Letter}\p{Mark}]+")
_UNSPACED_LETTERS = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Tibetan}\p{Yi}\p{Line_Break=Complex_Context}]+"
)


def primary_code(language: str) -> str:
    """The language's code without its script or region: zh for zh-CN, zh_Hans or ZH."""
    return re.split(r"[-_.]", language.lower())[0]


def choose_tokenizer(language: str, references: Sequence[str]) -> str:
    """The tokeniser that sacreBLEU's command takes for a target language.

    It is `char` where that one needs MeCab and MeCab is absent. It is also `char` for any other
    language that is written without spaces, as its code or most of the references' letters show.

    >>> [choose_tokenizer(language, []) for language in ("de", "zh-CN", "th")]
    ['13a', 'zh', 'char']
    """
    name = _TOKENIZERS.get(primary_code(language))
    if name is None:
        return "char" if _is_unspaced(references) else "13a"
    try:
        BLEU(tokenize=name)
    except RuntimeError:  # MeCab comes with sacrebleu[ja] and sacrebleu[ko]
        return "char"
    return name


def score_against_several(
    hypotheses: Sequence[str], references: Sequence[Sequence[str]]
) -> dict[str, Any]:
    """BLEU and chrF with their signatures, for hypotheses that each have their own references."""
    streams = list(itertools.zip_longest(*references))  # sacreBLEU takes None for a missing one
    tokenizer = choose_tokenizer("", [own[0] for own in references])
    return _corpus_scores(_metrics(tokenizer, lowercase=False), hypotheses, streams)


@dataclasses.dataclass(frozen=True)
class Scorer:
    """Scores translations against their references.

    Attributes:
      language: the translations', as a code such as de or zh-CN.
      lowercase: ignore case.
      tokenizer: sacreBLEU's, or "auto" for that of `choose_tokenizer`.
      moses: "tokenised" adds the BLEU that older papers give, and "split_compounds" also splits
        hyphenated words first; "off" adds nothing. Moses finds no words in a script without
        spaces, so there it is the same as BLEU.
    """

    language: str
    lowercase: bool = False
    tokenizer: str = "auto"
    moses: str = "off"

    def score(self, hypotheses: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
        """Computes each metric, with its signature."""
        hypotheses, references = self._cased(hypotheses), self._cased(references)
        tokenizer = self._tokenizer(references)
        results = _corpus_scores(_metrics(tokenizer, self.lowercase), hypotheses, [references])
        if self.moses == "off":
            return results
        if tokenizer in ("zh", "ja-mecab", "char") and _is_unspaced(references):
            results["tokenised_bleu"] = results["bleu"]
        else:
            metric = BLEU(tokenize="none", force=True)
            tokenised = self._tokenised(hypotheses), [self._tokenised(references)]
            results["tokenised_bleu"] = metric.corpus_score(*tokenised).score
        return results

    def compare(
        self, hypotheses: Sequence[str], others: Sequence[str], references: Sequence[str]
    ) -> dict[str, Any]:
        """The other system's results, how far ours are above them, and the bootstrap's p-values."""
        hypotheses, others, references = map(self._cased, (hypotheses, others, references))
        metrics = _metrics(self._tokenizer(references), self.lowercase)
        systems = [("other", others), ("ours", hypotheses)]
        signatures, scores = PairedTest(systems, metrics, [references], test_type="bs")()
        results: dict[str, Any] = {}
        for name, key in zip(metrics, signatures, strict=True):
            other, ours = scores[key]
            assert not isinstance(other, str) and not isinstance(ours, str)  # noqa: PT018
            results[name], results[f"{name}_difference"] = other.score, ours.score - other.score
            # sacreBLEU counts only resamples strictly past the difference. When all resamples are
            # alike, as for two scores of 0 or a lone sentence, it calls any difference significant.
            has_no_evidence = math.isclose(ours.score, other.score) or len(references) == 1
            results[f"{name}_p_value"] = 1.0 if has_no_evidence else ours.p_value
            results[f"{name}_signature"] = str(signatures[key])
        return results

    def _cased(self, texts: Sequence[str]) -> Sequence[str]:
        """Lower-cases as the subwords do, since sacreBLEU's own rule misreads the Turkish İ."""
        return [lower(text) for text in texts] if self.lowercase else texts

    def _tokenizer(self, references: Sequence[str]) -> str:
        is_auto = self.tokenizer == "auto"
        return choose_tokenizer(self.language, references) if is_auto else self.tokenizer

    def _tokenised(self, texts: Sequence[str]) -> list[str]:
        from sacremoses import MosesTokenizer  # slow to import

        moses = MosesTokenizer(primary_code(self.language))
        if self.lowercase:
            # Moses reads case to tell a sentence's end from an abbreviation, and lower-case output
            # has none. So both sides lose theirs, and get rules that do without it.
            for prefixes in (moses.NONBREAKING_PREFIXES, moses.NUMERIC_ONLY_PREFIXES):
                prefixes[:] = [prefix.lower() for prefix in prefixes]
            moses.islower = lambda _: False  # any word after a full stop may start a sentence
            # IWSLT14's standard preparation also straightens the test set's apostrophes.
            texts = [text.replace("’", "'") for text in texts]
        lines = [moses.tokenize(text, return_str=True) for text in texts]
        if self.moses == "split_compounds":
            return [re.sub(r"(\S)-(\S)", r"\1 ##AT##-##AT## \2", line) for line in lines]
        return lines


def _metrics(tokenizer: str, lowercase: bool) -> dict[str, Any]:
    return {
        "bleu": BLEU(lowercase=lowercase, tokenize=tokenizer, force=True),
        "chrf": CHRF(lowercase=lowercase),
    }


def _corpus_scores(
    metrics: dict[str, Any], hypotheses: Sequence[str], streams: Sequence[Sequence[str | None]]
) -> dict[str, Any]:
    results = {}
    for name, metric in metrics.items():
        results[name] = metric.corpus_score(hypotheses, streams).score
        results[f"{name}_signature"] = str(metric.get_signature())
    return results


def _is_unspaced(texts: Sequence[str]) -> bool:
    """Whether most letters are of scripts that put no spaces between words."""
    text = " ".join(texts)
    return 2 * len("".join(_UNSPACED_LETTERS.findall(text))) > len("".join(_LETTERS.findall(text)))
