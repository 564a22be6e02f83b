"""The papers' BLEU on tokenised test text: plain, and with the adversary."""

BLEU = {
    ("multi30k", "de"): [("tiny", "41.02", "")],
    ("iwslt14", "en"): [("small", "32.47", "33.61"), ("base", "34.43", "35.18")],
    ("wmt14", "de"): [("base", "27.30", "28.43"), ("big", "28.40", "29.52")],
}  # by corpus and target language
