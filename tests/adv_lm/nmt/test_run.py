import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from adv_core import UserError, load_run, train
from adv_core.cli import main
from adv_lm.losses import adversarial_cross_entropy
from adv_lm.nmt.report import TranslationReporter
from adv_lm.scoring import Scorer
from tests.adv_lm.nmt.conftest import SPLITS, write_folder
from tests.support import assert_same_bits, logged

GERMAN, ENGLISH = map(list, zip(*SPLITS["test"], strict=True))


def command(capsys, *arguments):
    main([str(argument) for argument in arguments])
    return capsys.readouterr()


def sacrebleu(*arguments):
    return json.loads(subprocess.check_output([sys.executable, "-m", "sacrebleu", *arguments]))


def test_translate_gives_one_line_for_each_line_in_order(translator, tmp_path, capsys):
    long = " ".join(GERMAN)
    lines = [GERMAN[3], "", "  ", "☃ 雪\u2028だるま\r.", long, GERMAN[30], GERMAN[3]]
    (tmp_path / "in.txt").write_bytes("\n".join(lines).encode())
    flags = [f"--workdir={translator.workdir}", f"--input={tmp_path / 'in.txt'}"]
    out, err = command(capsys, "translate", *flags)
    found = out.split("\n")[:-1]
    assert len(found) == len(lines)
    assert found[1] == found[2] == ""
    assert found[0] == found[6] != found[5]
    assert [found[0], found[5]] == [translator.translate(line)[0] for line in (lines[0], lines[5])]
    assert "line 5: over 64 subwords, so translated in pieces" in err


def test_translate_splits_and_copies_but_evaluate_scores_segments_as_they_are(translator):
    sentences = [f"{text}." for text in GERMAN[:2]]
    lines = [" ".join(sentences), "1984"]
    assert translator.translate(lines) == [" ".join(translator.translate(sentences)), "1984"]
    saved = translator.evaluate(lines, reference=["one", "two"])["hypotheses"]
    scored = Path(saved).read_text("utf-8").splitlines()
    assert scored == translator.translate_segments(lines)
    assert not set(scored) & set(translator.translate(lines))


def test_batches_decoded_side_by_side_come_back_in_order(translator, monkeypatch):
    together = translator.translate(GERMAN)
    monkeypatch.setattr("adv_lm.nmt.translator._CPU_BATCH", 1)  # a batch for each sentence
    assert translator.translate(GERMAN) == together
    assert len(set(together)) > 5


def test_n_best_lists_are_in_order_and_begin_with_the_translation(translator):
    first, empty = translator.translate([GERMAN[5], ""], n_best=3)
    assert first["translations"][:1] == translator.translate(GERMAN[5])
    assert len(first["scores"]) == 3
    assert first["scores"] == sorted(first["scores"], reverse=True)
    assert empty == {"translations": [""], "scores": [0.0]}


@pytest.mark.parametrize("flags", [{"beam": 0}, {"beam": 101}, {"beam": 2, "n_best": 3}])
def test_an_impossible_search_is_refused(flags, translator):
    with pytest.raises(UserError, match="beam"):
        translator.translate("eins", **flags)


def test_a_translation_that_meets_its_limit_is_reported(translator, capsys):
    run = load_run(translator.workdir)
    run.params = run.params | {"embedding": run.params["embedding"].at[1].set(0)}  # EOS never wins
    run.translate(GERMAN[5])
    assert "line 1: the translation was stopped at its length limit" in capsys.readouterr().err


def test_our_scores_are_the_sacrebleu_commands_on_the_saved_files(translator):
    ours = translator.evaluate()
    theirs = sacrebleu(
        ours["references"], "-i", ours["hypotheses"], "-m", "bleu", "chrf", "-w", "9"
    )
    for name, other in zip(["bleu", "chrf"], theirs, strict=True):
        assert 0 < ours[name] < 100
        assert ours[name] == pytest.approx(other["score"], abs=1e-8)
        assert ours[f"{name}_signature"] == other["signature"]
    assert ours["bleu"] == translator.results["test_bleu"]


def test_the_bootstrap_is_the_sacrebleu_commands(tmp_path):
    systems = {
        "other": [text.replace("two", "ten") for text in ENGLISH],
        "ours": [text.replace("three", "ten ten") for text in ENGLISH],
        "references": ENGLISH,
    }
    for name, lines in systems.items():
        (tmp_path / name).write_text("\n".join(lines) + "\n")
    other, ours, references = (tmp_path / name for name in systems)
    theirs = sacrebleu(references, "-i", other, ours, "--paired-bs", "-f", "json")
    found = Scorer("en").compare(systems["ours"], systems["other"], ENGLISH)
    assert found["bleu_p_value"] == theirs[1]["BLEU"]["p_value"]
    assert found["bleu_difference"] == theirs[1]["BLEU"]["score"] - theirs[0]["BLEU"]["score"]


def test_tokenised_bleu_can_split_compounds():
    ours, reference = ["Der Anti-Doping Test, heute."], ["Der Anti-Doping Test, gestern."]
    plain, split = (
        Scorer("de", moses=moses).score(ours, reference)["tokenised_bleu"]
        for moses in ("tokenised", "split_compounds")
    )
    assert plain == pytest.approx(100 * (5 / 6 * 3 / 5 * 2 / 4 * 1 / 3) ** 0.25)
    assert split == pytest.approx(100 * (7 / 8 * 5 / 7 * 4 / 6 * 3 / 5) ** 0.25)


def test_a_moved_run_scores_the_users_files_against_another(translator, numbers, tmp_path, capsys):
    moved = shutil.copytree(translator.workdir, tmp_path / "moved")
    flags = [f"--input={numbers / 'test.de'}", f"--reference={numbers / 'test.en'}"]
    out, _ = command(
        capsys, "evaluate", f"--workdir={moved}", f"--against={translator.workdir}", *flags
    )
    found = json.loads(out)
    assert found["bleu"] == found["against"]["bleu"] == translator.results["test_bleu"]
    assert found["against"]["bleu_p_value"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"texts": GERMAN}, "go together"),
        ({"reference": ENGLISH}, "go together"),
        ({"texts": GERMAN, "reference": ENGLISH[1:]}, "has 39 lines, but the reference has 38"),
        ({"texts": [], "reference": []}, "no sentences"),
    ],
)
def test_an_evaluation_without_pairs_is_refused(flags, message, translator):
    with pytest.raises(UserError, match=message):
        translator.evaluate(**flags)


def test_hidden_and_targets_give_the_pure_loss_the_validation_loss(translator):
    pair = list(zip(*SPLITS["valid"], strict=True))
    hidden, targets = translator.hidden(*pair), translator.targets(*pair)
    losses = jax.jit(adversarial_cross_entropy)(hidden, translator.output_embedding, targets, 0.0)
    assert np.mean(losses) == pytest.approx(translator.results["valid_loss"], rel=1e-5)


def test_only_training_pairs_are_ever_left_out(tiny, translator, tmp_path, capsys):
    odd = [("", "nothing"), ("eins " * 70, "one " * 70)]
    folder = write_folder(
        tmp_path / "data", {split: odd + pairs for split, pairs in SPLITS.items()}
    )
    changes = {"max_steps": 0, "max_eval_batches": None, "init_from": str(translator.workdir)}
    run = train(tiny(data__path=str(folder), **changes), tmp_path / "run")
    assert "left out: 2; 1 with an empty side, and 1 with over" in capsys.readouterr().err
    assert run.results["pairs"] == {"train": len(SPLITS["train"]), "valid": 41, "test": 41}
    assert len((run.workdir / "evaluation" / "test.beam5.txt").read_text().split("\n")) == 42
    pair = list(zip(*odd, *SPLITS["valid"], strict=True))
    losses = jax.jit(adversarial_cross_entropy)(
        run.hidden(*pair), run.output_embedding, run.targets(*pair), 0.0
    )
    assert np.mean(losses) == pytest.approx(run.results["valid_loss"], rel=1e-5)


@pytest.mark.slow
def test_a_run_stopped_while_averaging_ends_with_the_same_bits(tiny, translator, tmp_path):
    train(tiny(max_steps=53), tmp_path)
    resumed = train(tiny(), tmp_path)
    assert resumed.results == translator.results
    assert logged(tmp_path) == logged(translator.workdir)
    assert_same_bits(resumed.params, translator.params)


@pytest.mark.slow
def test_devices_and_micro_batches_change_no_loss(tiny, translator, tmp_path, use_devices):
    use_devices(8)
    train(tiny(max_steps=10, micro_batch_size=64), tmp_path)
    losses = [[line["loss"] for line in logged(w)[:10]] for w in (tmp_path, translator.workdir)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.slow
def test_r_drop_is_the_same_on_any_devices_and_after_a_resume(tiny, tmp_path, use_devices):
    whole, moved = tmp_path / "whole", tmp_path / "moved"
    use_devices(1)
    train(tiny(max_steps=6, r_drop=3.0), whole)
    train(tiny(max_steps=3, r_drop=3.0), moved)
    use_devices(8)
    train(tiny(max_steps=6, r_drop=3.0, micro_batch_size=64), moved)
    losses = [[line["loss"] for line in logged(workdir)] for workdir in (whole, moved)]
    assert len(losses[0]) == 6
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_the_report_shows_translations_and_diversity_uses_validation_contexts(translator):
    *_, shown = TranslationReporter().sections({"run": translator})
    source, reference = SPLITS["valid"][0]
    assert shown.parts[0].rows[0] == (source, reference, *translator.translate(source))
    targets = translator.targets(*zip(*SPLITS["valid"], strict=True))
    assert translator.diversity()["contexts"] == len(targets)


def test_a_table_of_pairs_is_an_input_and_gives_a_reference_its_target_column(
    translator, tmp_path, capsys
):
    table, german = tmp_path / "pairs.csv", tmp_path / "german.txt"
    table.write_text("en,de\n" + "".join(f"{e},{g}\n" for g, e in SPLITS["test"]), "utf-8")
    german.write_text("\n".join(GERMAN), "utf-8")
    expected, workdir = translator.evaluate(GERMAN, reference=ENGLISH), translator.workdir
    for flags in ([f"--input={table}"], [f"--input={german}", f"--reference={table}"]):
        out, _ = command(capsys, "evaluate", f"--workdir={workdir}", *flags)
        assert json.loads(out) == expected
    command(capsys, "translate", f"--workdir={workdir}", f"--input={table}", f"--output={german}")
    assert german.read_text("utf-8").splitlines() == translator.translate(GERMAN)


def test_a_run_and_its_children_know_what_it_was_trained_on_without_the_corpus(tiny, tmp_path):
    splits = SPLITS | {"train": SPLITS["train"] + [("7", "seven"), ("Eins. Zwei.", "One.")] * 50}
    corpus = write_folder(tmp_path / "data", splits)
    parent = train(tiny(data__path=str(corpus), max_steps=0), tmp_path / "parent")
    shutil.rmtree(corpus)
    child = train(tiny(init_from=str(parent.workdir), max_steps=0), tmp_path / "child")
    lines = ["1984", "Drei. Vier."]
    for run in (load_run(parent.workdir), child):
        assert run.translate([*lines, "🙂"]) == [*run.translate_segments(lines), "🙂"]
