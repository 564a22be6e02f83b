"""A translator's export, its ensembles and its scores for pairs."""

import json
import shutil
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import sentencepiece

from adv_core import UserError, load_ensemble, train
from adv_core.cli import main
from adv_core.data.text import normalise
from adv_core.devices.sharding import Layout, is_sharded
from adv_lm.nmt import export
from adv_lm.tokenizers.subwords import Subwords, plain_spaces
from tests.adv_lm.nmt import reference
from tests.adv_lm.nmt.conftest import SPLITS, write_folder
from tests.adv_lm.reference import float64, log_softmax
from tests.support import ROOT, snapshot, together, with_twin

PAIRS = SPLITS["test"]
GERMAN, ENGLISH = map(list, zip(*PAIRS, strict=True))


@pytest.fixture(scope="module")
def unlike(translator, tiny, tmp_path_factory):
    """Two translators of one vocabulary, which differ in all else."""
    sizes = {"model__layers": 2, "model__width": 16, "data__max_length": 32}
    config = tiny(model__pre_norm=not translator.config.model.pre_norm, seed=1, **sizes)
    return translator, train(config, tmp_path_factory.mktemp("other"))


@pytest.fixture(params=["twins", pytest.param("unlike", marks=pytest.mark.slow)])
def members(request, translator):
    return with_twin(translator) if request.param == "twins" else request.getfixturevalue("unlike")


def next_log_p(runs, source, target):
    """[T, V] the logarithm of the runs' mean probabilities before each of the target's ids."""
    p = []
    for run in runs:
        params = float64(run.params)
        hidden = reference.hidden(params, source, target, run.model.spec)
        p.append(np.exp(log_softmax(hidden @ params["embedding"].T)))
    return np.log(np.mean(p, axis=0))


def log_p(runs, *pair):
    source, target = runs[0].vocabulary.encode(pair)
    return next_log_p(runs, source, target)[range(len(target)), target].sum()


def printed(capsys, *arguments):
    capsys.readouterr()
    main([str(argument) for argument in arguments])
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_ctranslate2_gives_our_greedy_text_and_the_formulas_probabilities(members, tmp_path):
    ctranslate2, run = pytest.importorskip("ctranslate2"), members[1]
    run.export(tmp_path, format="ctranslate2")
    theirs = ctranslate2.Translator(str(tmp_path), compute_type="float32")
    subwords = sentencepiece.SentencePieceProcessor(str(tmp_path / "subwords.model"))
    sources, targets = (subwords.encode(side, out_type=str) for side in (GERMAN, ENGLISH))
    found = theirs.translate_batch([*sources, []], beam_size=1)
    ours = run.translate([*GERMAN, ""], beam=1)
    assert [subwords.decode_pieces(one.hypotheses[0]) for one in found] == ours
    assert len(set(ours)) > 2

    # What we never write has no probability there.
    source, target = run.vocabulary.encode(PAIRS[7])
    p_TV = np.exp(next_log_p([run], source, target)) * run.vocabulary.is_writable
    expected = np.log(p_TV[range(len(target)), target] / p_TV.sum(axis=1))
    assert theirs.score_batch(sources, targets)[7].log_probs == pytest.approx(expected, abs=1e-4)
    theirs.translate_batch([sources[0] * 1024], beam_size=1, max_decoding_length=2)


@pytest.mark.slow
def test_the_manuals_five_lines_translate(translator, tmp_path, monkeypatch, capsys):
    pytest.importorskip("ctranslate2")
    monkeypatch.chdir(tmp_path)
    flags = "--format=ctranslate2", "--output=my-translator"
    printed(capsys, "export", f"--workdir={translator.workdir}", *flags)
    page = (ROOT / "docs" / "shipping.md").read_text("utf-8")
    code = page.split("```py\n")[1].partition("```")[0]
    exec(code.replace("Wash your hands.", GERMAN[5]), {})
    assert capsys.readouterr().out.splitlines() == translator.translate(GERMAN[5], beam=1)


@pytest.mark.parametrize("lowercase", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_exported_subwords_read_and_write_a_text_as_we_do(lowercase, tmp_path):
    texts = ["Zwölf  ÄPFEL\xa0?\t", "\u3000İyi I\u0307 ẞ Å ǅ", "Việt 한국어 が ﬁ ² 🙂\u2028a", " "]
    texts += [unicodedata.normalize("NFD", text) for text in texts]
    texts += ["Viê\u0323t Vie\u0302\u0323t Viẹ\u0302t 하\u11ab", "\u0958 <s> </s> ▁"]
    ours = Subwords.fit(texts[:3] * 3, 330, lowercase)
    export.write_subwords(tmp_path, ours)
    theirs = sentencepiece.SentencePieceProcessor(str(tmp_path / "subwords.model"))
    expected = ours.encode([plain_spaces(normalise(text)) for text in texts])
    assert theirs.encode(texts, add_eos=True) == expected
    pieces = "▁,▁,<0x5A>,▁,▁,<0xC2>,<0xA0>,?,<0xC2>,<0x85>,<0x5A>,▁"
    ids = [ours.index(piece) for piece in pieces.split(",")]
    assert theirs.decode(ids) == ours.decode(ids)


def test_an_export_that_cannot_be_made_names_the_cure_and_writes_nothing(
    translator, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "ctranslate2.specs", None)
    with pytest.raises(UserError, match="pip install ctranslate2"):
        translator.export(tmp_path / "out", format="ctranslate2")
    with pytest.raises(UserError, match="word2vec or ctranslate2"):
        translator.export(tmp_path / "out", format="peft")
    assert not snapshot(tmp_path)


def test_each_pair_has_the_formulas_scores(members):
    pairs = [*PAIRS[:3], ("", "one"), ("eins", ""), ("", ""), ("eins " * 70, "one " * 90), PAIRS[0]]
    (alone,) = members[0].score(PAIRS[:1])
    assert alone["log_prob"] == pytest.approx(log_p(members[:1], *PAIRS[0]), abs=1e-4)
    for line, (source, target) in zip(together(members).score(pairs), pairs, strict=True):
        total, tokens = (
            log_p(members, source, target),
            len(members[0].vocabulary.encode([target])[0]),
        )
        share = 1 - total / log_p(members, "", target)
        scores = {"log_prob": total, "mean_log_prob": total / tokens, "source_share": share}
        assert {name: line.pop(name) for name in scores} == pytest.approx(scores, 1e-4, 1e-4)
        assert line == {"tokens": tokens, "source": source, "target": target}


def test_a_pair_that_is_too_long_keeps_its_place(translator, capsys):
    long = ("eins", "one " * 5000)
    first, middle, last = translator.score([PAIRS[0], long, PAIRS[1]], first_line=7)
    assert [first, last] == translator.score(GERMAN[:2], ENGLISH[:2])
    assert middle["log_prob"] is middle["source_share"] is None
    assert "line 8: over 4,096 subwords" in capsys.readouterr().err
    assert translator.score([long])[0]["mean_log_prob"] is None


@pytest.mark.parametrize("arguments", [(["ab"],), ([("a", None)],), (["a", "b"], ["c"])])
def test_what_is_no_pair_is_refused(arguments, translator):
    with pytest.raises(UserError, match="not two texts"):
        translator.score(*arguments)


def test_score_reads_pairs_as_training_does_in_batches(translator, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("adv_core.cli.streaming._MAX_BATCH", 2)
    pairs = [*PAIRS[:2], ("", "one"), *PAIRS[2:4]]
    write_folder(tmp_path, {"train": pairs})
    german, english, table = (tmp_path / name for name in ("train.de", "train.en", "pairs.csv"))
    table.write_text("en,de\n" + "".join(f"{e},{g}\n" for g, e in pairs), "utf-8")
    expected, workdir = translator.score(pairs), f"--workdir={translator.workdir}"
    for flags in (
        [f"--input={table}"],
        [f"--input={english}"],
        [f"--input={german}", f"--reference={english}"],
        [f"--input={german}", f"--reference={table}"],
    ):
        lines = printed(capsys, "score", workdir, *flags)
        assert lines == [pytest.approx(line, abs=1e-5) for line in expected]
    with pytest.raises(SystemExit):
        main(["score", workdir, f"--input={german}", f"--output={english}"])
    assert "also an input" in capsys.readouterr().err
    english.write_text("one\ntwo\nthree\n")
    with pytest.raises(SystemExit):
        main(["score", workdir, f"--input={german}"])
    assert capsys.readouterr().out == ""


def test_an_ensemble_writes_the_likeliest_subword_under_its_mean_probabilities(members):
    subwords, sentences = members[0].vocabulary, GERMAN[::4]
    found = together(members).translate(sentences, beam=1, n_best=1)
    for line, source in zip(found, subwords.encode(sentences), strict=True):
        ids, total = [], 0.0
        while subwords.eos_id not in ids:
            log_p_V = next_log_p(members, source, [*ids, 0])[-1]
            ids.append(int(np.where(subwords.is_writable, log_p_V, -np.inf).argmax()))
            total += log_p_V[ids[-1]]
        assert line["translations"] == [subwords.decode(ids)]
        assert line["scores"] == pytest.approx([total / len(ids)], abs=1e-4)


@pytest.mark.slow
def test_an_ensembles_results_are_marked_and_replace_no_members(unlike, tmp_path, capsys):
    folders = [shutil.copytree(run.workdir, tmp_path / str(i)) for i, run in enumerate(unlike)]
    before = snapshot(tmp_path)
    (found,) = printed(capsys, "evaluate", *(f"--workdir={folder}" for folder in folders))
    assert "step" not in found
    assert [Path(one["workdir"]) for one in found["ensemble"]] == folders
    changed = {path.name for path, content in before.items() if snapshot(tmp_path)[path] != content}
    assert changed == {"written.sha256"}
    ensemble = load_ensemble(folders)
    assert Path(found["hypotheses"]).read_text().splitlines() == ensemble.translate(GERMAN)
    assert ensemble.translate(GERMAN) not in [run.translate(GERMAN) for run in unlike]
    assert not hasattr(ensemble, "export")


def test_runs_that_do_not_belong_together_are_refused_by_name(translator, tmp_path):
    def changed(name, edit):
        path = shutil.copytree(translator.workdir, tmp_path / name) / "config.json"
        path.write_text(edit(path.read_text()))
        return [translator.workdir, path.parent]

    with pytest.raises(UserError, match="french has another source or target language"):
        load_ensemble(changed("french", lambda text: text.replace('"en"', '"fr"')))
    folders = changed("respelled", str)
    words = [f"{german} {english}"[::-1] for german, english in SPLITS["train"]]
    Subwords.fit(words, len(translator.vocabulary)).save(folders[1])
    with pytest.raises(UserError, match="respelled has another vocabulary"):
        load_ensemble(folders)

    fingerprint = translator.dataset.fingerprint
    ensemble = load_ensemble(changed("elsewhere", lambda text: text.replace(fingerprint, "0")))
    with pytest.raises(UserError, match="elsewhere has other training or held-out text"):
        ensemble.evaluate()
    assert ensemble.score(PAIRS[:1]) == [pytest.approx(translator.score(PAIRS[:1])[0])]


@pytest.mark.slow
def test_a_sharded_member_changes_no_result(translator, use_devices, tmp_path):
    pytest.importorskip("ctranslate2")
    found = []
    for devices in (1, 2):
        use_devices(devices)
        first, twin = with_twin(translator)
        twin.params = Layout(shard_state=True).place(twin.params)
        twin.export(tmp_path / str(devices), format="ctranslate2")
        ensemble = together([first, twin])
        found.append((ensemble.translate(GERMAN[:3]), ensemble.score(PAIRS[:1])[0]))
    assert is_sharded(twin.params)
    assert found[1] == (found[0][0], pytest.approx(found[0][1], abs=1e-5))
    assert len({(tmp_path / name / "model.bin").read_bytes() for name in "12"}) == 1
