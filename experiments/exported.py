"""How often CTranslate2's greedy translation of a run's test set is our first try.

python -m experiments.exported runs/shipping/brief-0
"""

import argparse
import json
import tempfile

import ctranslate2
import sacrebleu
import sentencepiece

import adv_core


def main() -> None:
    """Exports a translator, and prints its agreement and BLEU in float32 and in int8."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir")
    run = adv_core.load_run(parser.parse_args().workdir)
    sources, references = map(list, zip(*run.dataset.read("test"), strict=True))
    found = {"advtext": run.translate_segments(sources, beam=1, stand_ins=False)}
    with tempfile.TemporaryDirectory() as folder:
        run.export(folder, format="ctranslate2")
        subwords = sentencepiece.SentencePieceProcessor(f"{folder}/subwords.model")
        pieces = subwords.encode(sources, out_type=str)
        for precision in ("float32", "int8"):
            translator = ctranslate2.Translator(folder, compute_type=precision, intra_threads=1)
            results = translator.translate_batch(pieces, beam_size=1, max_batch_size=64)
            found[precision] = [subwords.decode(result.hypotheses[0]) for result in results]
    for name, texts in found.items():
        same = sum(map(str.__eq__, texts, found["advtext"]))
        bleu = sacrebleu.corpus_bleu(texts, [references], lowercase=run.config.data.lowercase).score
        print(json.dumps({"by": name, "same": same, "sentences": len(texts), "bleu": bleu}))


if __name__ == "__main__":
    main()
