"""Everything that the released manual shows is still there, and is used in the same way.

A later release may add names, keys and optional parameters. It may not remove or change these, so
add to the expectations below and never edit them. Only what the manual shows is imported here.
"""

import contextlib
import importlib
import inspect
import json
import pickle
import pkgutil
import re
import shlex
import shutil
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from sklearn.base import clone

from adv_core import Run, UserError, load_config, load_run
from adv_core.cli import main
from adv_docgan import AdversarialDocumentModel
from tests.models import write_data
from tests.support import IS_JAX_PINNED

ROOT = Path(__file__).parent.parent
RELEASED = ROOT / "tests" / "released"
STORED = ROOT / "tests" / "stored_runs" / "1"

# Python names

EXPORTS = {
    "adv_core": "Objective Run Task TrainState UserError load_config load_run train",
    "adv_lm.losses": """
        adversarial_cross_entropy adversarial_cross_entropy_sum
        adversarial_mos_cross_entropy adversarial_mos_cross_entropy_sum
        perturbed_log_softmax relative_epsilon worst_case_perturbation""",
    "adv_lm.diversity": "dominates nearest_neighbor_distances",
    "adv_lm.lstm": "default_config set_published_dynamic with_variant",
    "adv_lm.nmt": "default_config use_iwslt14 use_wmt14 with_variant",
    "adv_docgan": "AdversarialDocumentModel",
    "adv_docgan.config": "default_config use_glovers_data use_weighted_model with_variant",
    "adv_docgan.losses": "discriminator_loss generator_loss reconstruction_energy",
    "adv_docgan.retrieval": "precision_at_fractions recall_at_fractions",
}

CONSTANTS = ["adv_core.config:NOT_NEGATIVE", "adv_core.config:SHARED_RULES"]

SIGNATURES = {
    "adv_core.cli.commands": {"Command": "name, summary, example, flags=()", "Flag": "name, help"},
    "adv_lm.language": {"register_body": "name"},
    "adv_lm.language.body": {
        "Body.__call__": "self, inputs_BTD, state, length, noise",
        "locked_dropout": "x, noise, name, rate",
    },
    "adv_core": {
        "load_config": "name_or_path",
        "load_run": "workdir, *, data_dir=None",
        "train": "config, workdir, *, data_dir=None",
        "Objective": "loss, optimizer",
    },
    "adv_core.cli": {"main": "arguments=None"},
    "adv_core.config": {"check_values": "config, rules", "shared_config": "task"},
    "adv_core.loop": {
        "Check": "*, score, metrics",
        "Phase": "*, name, unit, objectives, batch_at, next_check, validate, last_step",
    },
    "adv_core.state": {"Aux": "count, model_state, metrics", "Batch": "rows", "ModelState": ""},
    "adv_core.storage": {"digest": "paths"},
    "adv_lm.losses": {
        "worst_case_perturbation": "hidden, epsilon",
        "relative_epsilon": "hidden, embedding, targets, alpha, *, gate=True",
        "perturbed_log_softmax": "hidden, embedding, targets, epsilon, *, bias=None",
        "adversarial_cross_entropy": (
            "hidden, embedding, targets, epsilon, *, bias=None, label_smoothing=0.0"
        ),
        "adversarial_cross_entropy_sum": (
            "hidden, embedding, targets, epsilon, weights, *, bias=None, label_smoothing=0.0"
        ),
        "adversarial_mos_cross_entropy": (
            "hidden, prior_logits, embedding, targets, epsilon, *, bias=None"
        ),
        "adversarial_mos_cross_entropy_sum": (
            "hidden, prior_logits, embedding, targets, epsilon, weights, *, bias=None"
        ),
    },
    "adv_lm.diversity": {
        "dominates": "hidden, embedding, targets, epsilon",
        "nearest_neighbor_distances": "embedding",
    },
    "adv_lm.lstm": {
        "default_config": "",
        "set_published_dynamic": "config, *, rate, decay, floor",
        "with_variant": "config, variant, baseline=None",
    },
    "adv_lm.nmt": {
        "default_config": "",
        "use_iwslt14": "config",
        "use_wmt14": "config",
        "with_variant": "config, variant, full=None",
    },
    "adv_docgan": {
        "AdversarialDocumentModel": (
            "n_components=50, max_steps=None, random_state=0, workdir=None, config=None"
        ),
        "AdversarialDocumentModel.from_run": "workdir",
        "AdversarialDocumentModel.fit": "self, X, y=None",
        "AdversarialDocumentModel.fit_transform": "self, X, y=None",
        "AdversarialDocumentModel.transform": "self, X",
    },
    "adv_docgan.config": {
        "default_config": "",
        "use_glovers_data": "config",
        "use_weighted_model": "config",
        "with_variant": "config, variant",
    },
    "adv_docgan.losses": {
        "discriminator_loss": "real_energy, fake_energy, margin",
        "generator_loss": "fake_energy",
        "reconstruction_energy": "documents, reconstruction, *, reduction='sum'",
    },
    "adv_docgan.retrieval": {
        "precision_at_fractions": "queries, query_labels, database, database_labels, fractions",
        "recall_at_fractions": "queries, query_labels, database, database_labels, fractions",
    },
}

RUN_ATTRIBUTES = {
    "lm": "config results workdir step params model vocabulary output_embedding output_bias",
    "nmt": "config results workdir step params model vocabulary output_embedding",
    "adm": "config results workdir step params model vocabulary",
}

RUN_METHODS = {
    "lm": {
        "evaluate": "texts=None, *, split=None, dynamic=False, tune=False",
        "score": "texts",
        "generate": "prompt='', length=100, temperature=1.0, seed=None",
        "diversity": "texts=None",
        "export": "output",
        "targets": "texts",
        "hidden": "texts",
        "prior_logits": "texts",
    },
    "nmt": {
        "evaluate": "texts=None, *, reference=None, split=None, beam=None, against=None",
        "translate": "texts, beam=None, n_best=None",
        "diversity": "texts=None",
        "export": "output",
        "targets": "texts, reference=None",
        "hidden": "texts, reference=None",
    },
    "adm": {
        "evaluate": "texts=None, *, split=None, baselines=False",
        "embed": "texts, output=None",
        "search": "query, top=10",
        "topics": "top=10",
        "export": "output",
    },
}


def assert_callable_as(function, parameters):
    """Every call that fits `parameters`, the text of a signature, means the same to `function`."""
    released = inspect.signature(eval(f"lambda {parameters}: None")).parameters
    current = inspect.signature(function).parameters
    for position, (name, old) in enumerate(released.items()):
        assert name in current, f"{function} has lost its parameter {name}"
        new = current[name]
        assert new.kind in (old.kind, new.POSITIONAL_OR_KEYWORD), name
        if old.kind is old.POSITIONAL_OR_KEYWORD:
            assert list(current).index(name) == position, name
        if old.default is not old.empty:
            assert new.default == old.default, name
    inspect.signature(function).bind(**dict.fromkeys(released))  # no new parameter is required


@pytest.mark.parametrize("module_name", EXPORTS)
def test_a_module_exports_its_names(module_name):
    module = importlib.import_module(module_name)
    for name in EXPORTS[module_name].split():
        assert name in module.__all__
        assert hasattr(module, name)


@pytest.mark.parametrize("name", CONSTANTS)
def test_a_constant_can_be_imported(name):
    assert pkgutil.resolve_name(name)


@pytest.mark.parametrize("module_name", SIGNATURES)
def test_a_modules_functions_take_the_same_arguments(module_name):
    for name, parameters in SIGNATURES[module_name].items():
        assert_callable_as(pkgutil.resolve_name(f"{module_name}:{name}"), parameters)


@pytest.mark.parametrize("model", RUN_METHODS)
def test_a_run_has_its_attributes_and_methods(model, tmp_path):
    run = load_run(shutil.copytree(STORED / model, tmp_path / model))
    assert isinstance(run, Run)
    for name in RUN_ATTRIBUTES[model].split():
        assert getattr(run, name) is not None
    for name, parameters in RUN_METHODS[model].items():
        assert_callable_as(getattr(run, name), parameters)
    assert isinstance(run.vocabulary[0], str)


def test_a_mistake_is_a_value_error_in_python_and_status_2_in_a_shell():
    assert issubclass(UserError, ValueError)
    with pytest.raises(UserError):
        load_config("no_such_config")
    with pytest.raises(SystemExit, match=r"^2$"):
        main(["--config=no_such_config"])


# Configs

TASKS = {"lm": "lstm", "nmt": "translation", "adm": "documents"}

CONFIGS = {
    "lm": "lm ptb_small ptb_awd ptb_mos wt2_awd wt2_mos",
    "nmt": "nmt multi30k_tiny multi30k_tiny:full iwslt14_small iwslt14_base wmt14_base wmt14_big",
    "adm": """
        adm news20_best news20_adm news20_adm_ae news20_dae news20_docnade news20_docnade_tree""",
}

VARIANTS = {
    "lm": ["tiny", "baseline", "tiny,baseline"],
    "nmt": ["tiny", "baseline", "tiny,baseline"],
    "adm": ["tiny", "paper", "tiny,paper"],
}

SHARED_CONFIG_KEYS = """
    task seed max_steps max_eval_batches checkpoint_every log_every init_from
    batch_size micro_batch_size precision shard_state data.path data.name data.encoding"""

CONFIG_KEYS = {
    "lm": """
        epochs window.length window.variable
        data.min_count data.max_vocabulary data.text_column data.max_train_tokens
        data.partial_shuffle
        model.embedding_size model.layer_sizes model.experts
        dropout.word dropout.recurrent dropout.input dropout.hidden dropout.output dropout.latent
        penalty.activation penalty.temporal
        adversary.alpha adversary.epsilon adversary.gate adversary.input_noise
        optimizer.name optimizer.learning_rate optimizer.clip_norm optimizer.weight_decay
        optimizer.schedule optimizer.warmup_steps
        averaging.start averaging.epoch averaging.interval averaging.patience
        finetune.rounds finetune.learning_rate finetune.last_latent_dropout
        evaluation.valid_columns evaluation.test_columns
        dynamic.enabled dynamic.tune dynamic.tune_tokens dynamic.rate dynamic.decay
        dynamic.floor""",
    "nmt": """
        steps validate_every averaged_checks patience dropout label_smoothing rematerialise
        attention
        data.source data.target data.subwords data.max_length data.lowercase
        model.layers model.width model.feed_forward model.heads model.pre_norm
        adversary.alpha adversary.epsilon adversary.gate adversary.input_noise
        optimizer.learning_rate optimizer.warmup_steps optimizer.schedule optimizer.weight_decay
        decoding.beam decoding.length_offset decoding.length_power decoding.length_ratio
        evaluation.tokenizer evaluation.moses""",
    "adm": """
        steps validate_every patience figures
        data.text_column data.label_column data.vocabulary data.max_vocabulary data.weighting
        data.idf_power data.keep_headers data.max_documents
        model.kind model.size model.leak model.corruption model.shared_mask model.centre
        adversary.negatives adversary.margin adversary.pull_away
        optimizer.name optimizer.learning_rate optimizer.beta1 optimizer.weight_decay
        optimizer.schedule""",
}

USERS_CONFIGS = {"lm": "ptb_mos", "nmt": "multi30k_tiny", "adm": "news20_best"}


def dotted_keys(mapping, prefix=""):
    keys = set()
    for key, value in mapping.items():
        keys.add(prefix + key)
        if hasattr(value, "items"):
            keys |= dotted_keys(value, f"{prefix}{key}.")
    return keys


def assert_has_keys(mapping, keys):
    missing = set(keys.split()) - dotted_keys(mapping)
    assert not missing


def assert_config_loads(model, name):
    separator = "," if ":" in Path(name).name else ":"
    for full_name in [name, *(name + separator + variant for variant in VARIANTS[model])]:
        config = load_config(full_name)
        assert config.task == TASKS[model]
        assert_has_keys(config, SHARED_CONFIG_KEYS + CONFIG_KEYS[model])


def copy_users_config(model, folder):
    source = RELEASED / "configs" / f"{USERS_CONFIGS[model]}.py.txt"
    return str(shutil.copy(source, folder / "mine.py"))


@pytest.mark.parametrize("model", CONFIGS)
def test_the_shipped_configs_have_their_variants_and_keys(model):
    for name in CONFIGS[model].split():
        assert_config_loads(model, name)
        assert (ROOT / "configs" / f"{name.partition(':')[0]}.py").exists()


@pytest.mark.parametrize("model", USERS_CONFIGS)
def test_a_users_copy_of_a_config_loads(model, tmp_path):
    assert_config_loads(model, copy_users_config(model, tmp_path))


# Commands, and what they print and write

FLAGS = {
    "train": "config workdir distributed",
    "evaluate": "workdir split input dynamic tune reference beam against baselines distributed",
    "score": "workdir input",
    "generate": "workdir prompt length temperature seed",
    "translate": "workdir input beam n_best",
    "embed": "workdir input output",
    "search": "workdir query top",
    "topics": "workdir top",
    "diversity": "workdir input",
    "export": "workdir output",
    "compare": "config workdir seeds vary",
    "report": "workdir",
}

RESULT_KEYS = {
    "lm": """
        step selected_step parameters partial valid_perplexity test_perplexity
        valid_tokens test_tokens valid_unknown_share test_unknown_share""",
    "nmt": """
        step selected_step parameters partial valid_bleu test_bleu valid_chrf test_chrf
        bleu_signature chrf_signature valid_loss valid_perplexity
        pairs.train pairs.valid pairs.test""",
    "adm": """
        step selected_step parameters partial valid_precision.0.0002 test_precision.0.0002
        valid_half_match documents.train documents.valid documents.test""",
}

LOGGED_KEYS = {
    "lm": "step loss cross_entropy tokens_per_second",
    "nmt": "step loss tokens_per_second",
    "adm": "step loss real_energy fake_energy generator_loss documents_per_second",
}

RUN_FILES = {
    "lm": "config.json vocabulary.txt metrics.jsonl results.json tensorboard",
    "nmt": "config.json vocabulary.txt metrics.jsonl results.json tensorboard subwords.model",
    "adm": """
        config.json vocabulary.txt metrics.jsonl results.json tensorboard term_weights.npy
        topics.txt""",
}

PERPLEXITY_KEYS = "split step perplexity loss tokens unknown_share partial"
BLEU_KEYS = """
    split step beam bleu bleu_signature chrf chrf_signature sentences partial hypotheses
    references"""
DIVERSITY_KEYS = """
    mean_norm mean_cosine mean_context_norm contexts dominating_words.0.1
    raw.nearest_distance.p10 raw.nearest_distance.median raw.nearest_distance.p90
    normalised.nearest_distance.p10 normalised.nearest_distance.median
    normalised.nearest_distance.p90
    raw.effective_rank normalised.effective_rank spectrum.raw spectrum.normalised"""

PRINTED_KEYS = {
    "evaluate --workdir=lm --split=valid": PERPLEXITY_KEYS,
    "score --workdir=lm --input=line.txt --config.data.encoding=latin-1": "log_prob tokens unknown",
    "diversity --workdir=lm --input=line.txt": DIVERSITY_KEYS,
    "export --workdir=lm --output=words.txt": "output words size",
    "evaluate --workdir=nmt --input=line.txt --reference=line.txt --against=nmt": f"""
        {BLEU_KEYS} against.workdir against.bleu against.bleu_difference against.bleu_p_value
        against.chrf against.chrf_difference against.chrf_p_value""",
    "translate --workdir=nmt --input=line.txt --beam=2 --n_best=2": "translations scores",
    "diversity --workdir=nmt --input=line.txt": DIVERSITY_KEYS,
    "export --workdir=nmt --output=words.txt": "output words size",
    "evaluate --workdir=adm --baselines": """
        split step queries partial half_match tfidf_precision.0.0002 lsa_precision.0.0002
        precision.0.0001 precision.0.0002 precision.0.0005 precision.0.002 precision.0.01
        precision.0.05 precision.0.2""",
    "evaluate --workdir=adm --input=posts.jsonl --config.data.label_column=label": """
        split step queries precision half_match""",
    "embed --workdir=adm --input=line.txt --output=x.npy": "output documents without_known_words",
    "search --workdir=adm --query=hive --top=2": "cosine source label text",
    "topics --workdir=adm --top=2": "unit words",
    "export --workdir=adm --output=words.txt": "output words size",
}


@pytest.fixture
def advtext(capsys):
    """Runs a command line, and returns the lines that it printed."""

    def run(command):
        capsys.readouterr()
        main(shlex.split(command, comments=True))
        return capsys.readouterr().out.splitlines()

    return run


@pytest.fixture(scope="module")
def stored_runs(tmp_path_factory):
    """A folder with a copy of each stored run, beside the data that it trained on."""
    folder = tmp_path_factory.mktemp("stored_runs")
    for model in TASKS:
        shutil.copytree(STORED / model, folder / model)
        write_data(model, folder)
    (folder / "line.txt").write_text("the keeper counts the hive\n")
    return folder


@pytest.fixture
def among_stored_runs(stored_runs):
    with contextlib.chdir(stored_runs):
        yield


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_lists_its_flags(command, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main([command, "--help"])
    listed = re.findall(r"^\s+--(\w+)", capsys.readouterr().out, re.MULTILINE)
    assert set(listed) >= {*FLAGS[command].split(), "data_dir"}


@pytest.mark.parametrize("model", RESULT_KEYS)
def test_training_prints_and_writes_its_results(model, advtext, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    workdir = shutil.copytree(STORED / model, tmp_path / "run")
    write_data(model, tmp_path)
    (printed,) = advtext("--workdir=run --config.max_steps=3")
    results = json.loads((workdir / "results.json").read_bytes())
    assert results == json.loads(printed)
    assert results["step"] == 3
    assert_has_keys(results, RESULT_KEYS[model])
    last_logged = (workdir / "metrics.jsonl").read_bytes().splitlines()[-1]
    assert_has_keys(json.loads(last_logged), LOGGED_KEYS[model])
    assert {path.name for path in workdir.iterdir()} >= set(RUN_FILES[model].split())
    checkpoint = {path.name for path in (workdir / "checkpoints" / "3").iterdir()}
    assert checkpoint >= {"params", "rest", "progress.json", "checksums.json"}


@pytest.mark.parametrize("command", PRINTED_KEYS)
@pytest.mark.usefixtures("among_stored_runs")
def test_a_command_prints_its_keys(command, advtext):
    lines = advtext(command)
    assert lines
    for line in lines:
        assert_has_keys(json.loads(line), PRINTED_KEYS[command])


@pytest.mark.usefixtures("among_stored_runs")
def test_the_other_commands_print_text_or_write_their_files(advtext):
    assert advtext("generate --workdir=lm --prompt=the --length=3 --temperature=0.5 --seed=1")
    assert len(advtext("translate --workdir=nmt --input=line.txt")) == 1
    advtext("embed --workdir=adm --input=line.txt --output=vectors.npy")
    assert np.load("vectors.npy").shape == (1, 8)
    assert Path("vectors.ids.txt").exists()


def test_a_comparison_writes_its_keys(advtext, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert advtext(
        f"compare --config=adm:tiny --config.data.path={write_data('adm', tmp_path).name} "
        "--config.max_steps=0 --config.figures=False --seeds=2 --vary=model.centre=False,True"
    )
    workdir = Path("runs", "adm-tiny-compare")
    comparison = json.loads((workdir / "comparison.json").read_bytes())
    assert_has_keys(comparison, "seeds partial arms")
    arm = comparison["arms"]["model.centre=True"]
    assert arm["runs"] == ["model.centre=True/seed-0", "model.centre=True/seed-1"]
    paired = arm["figures"]["valid_precision.0.0002"]
    assert_has_keys(paired, "values mean difference interval includes_zero")
    config = json.loads((workdir / arm["runs"][0] / "config.json").read_bytes())
    assert_has_keys(config, "format_version versions data_fingerprint data_summary")
    assert_has_keys(config, SHARED_CONFIG_KEYS + CONFIG_KEYS["adm"])


@pytest.mark.slow
@pytest.mark.usefixtures("among_stored_runs")
def test_dynamic_evaluation_prints_its_keys(advtext):
    (printed,) = advtext("evaluate --workdir=lm --dynamic --tune")
    assert_has_keys(
        json.loads(printed), f"{PERPLEXITY_KEYS} dynamic.rate dynamic.decay dynamic.floor"
    )


# Pickled estimators


@pytest.mark.parametrize("name", ["autoencoder", "docnade", "from_run"])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_pickled_estimator_gives_the_same_vectors_and_clones(name):
    """Version 0.1.0 wrote these pickles. The `config` of all but the first is a `ConfigDict`."""
    expected = json.loads((STORED / "estimator.json").read_bytes())
    model = pickle.loads((STORED / f"estimator_{name}.pkl").read_bytes())
    assert isinstance(model, AdversarialDocumentModel)
    vectors = model.transform(expected["texts"])
    np.testing.assert_allclose(vectors, expected["vectors"][name], rtol=1e-4, atol=1e-5)
    assert "hive" in list(model.vocabulary_)
    assert len(model.get_feature_names_out()) == model.n_components
    assert clone(model).get_params() == model.get_params()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["autoencoder", "docnade", "from_run"])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_clone_of_a_pickled_estimator_trains(name, corpus):
    model = clone(pickle.loads((STORED / f"estimator_{name}.pkl").read_bytes()))
    texts = corpus.read_text(encoding="utf-8").splitlines()
    assert model.fit_transform(texts).shape == (len(texts), model.n_components)
    if model.config is not None and not isinstance(model.config, str):  # it keeps its word rule
        assert "a" not in list(model.vocabulary_)


# The released manual's programs

QUICK_PROGRAMS = ["readme", "notebook_1_adversarial_softmax"]
TRAINING_PROGRAMS = [
    "python",
    "translation",
    "documents",
    "notebook_2_your_own_model",
    "notebook_3_documents",
]


@pytest.mark.parametrize(
    "name",
    [*QUICK_PROGRAMS, *(pytest.param(name, marks=pytest.mark.slow) for name in TRAINING_PROGRAMS)],
)
@pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")
def test_a_released_program_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    names = {}
    for cell in (RELEASED / "programs" / f"{name}.py.txt").read_text("utf-8").split("# %%\n"):
        if "import nnx" in cell and not IS_JAX_PINNED:  # NNX uses JAX's private names
            pytest.importorskip("flax.nnx", exc_type=ImportError)
        exec(cell, names)


@pytest.mark.slow
def test_the_released_readmes_commands_run_at_tiny(advtext, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(corpus, "my.txt")
    shutil.copytree(ROOT / "configs", "configs")
    for line in (RELEASED / "readme_commands.txt").read_text("utf-8").splitlines():
        command = re.sub(r"(--config=\S+)", r"\1:tiny", line.removeprefix("python launch/main.py"))
        if "wt2_mos" in command:  # its own corpus needs a download
            command = f"--config.data.path=my.txt {command}"
        assert advtext(command)
    results = json.loads(Path("runs/wt2_mos-tiny/results.json").read_bytes())
    assert_has_keys(results, "valid_dynamic_perplexity test_dynamic_perplexity dynamic_settings")
    *_, arm = json.loads(Path("runs/ab/comparison.json").read_bytes())["arms"].values()
    assert_has_keys(
        arm["figures"],
        """valid_perplexity valid_perplexity_by_frequency.top_100 diversity.mean_cosine
        diversity.raw.effective_rank""",
    )
    assert Path("runs/ab/report.html").exists()


@pytest.mark.slow
@pytest.mark.parametrize("model", USERS_CONFIGS)
def test_a_users_copy_of_a_config_trains(model, advtext, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_users_config(model, tmp_path)
    data = write_data(model, tmp_path).name
    advtext(f"--config=mine.py:tiny --config.data.path={data} --config.max_steps=2")
    assert_has_keys(load_run("runs/mine-tiny").results, RESULT_KEYS[model])


@pytest.fixture
def installed_bigrams(tmp_path, monkeypatch):
    """Puts the released manual's task in the working directory, as an installed package."""
    shutil.copy(RELEASED / "bigrams.py.txt", tmp_path / "bigrams.py")
    package = tmp_path / "bigrams-1.dist-info"
    package.mkdir()
    (package / "entry_points.txt").write_text("[advtext.tasks]\nbigrams = bigrams:Bigrams\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    sys.modules.pop("bigrams", None)  # today's manual has a module of the same name
    yield
    sys.modules.pop("bigrams", None)


@pytest.mark.slow
@pytest.mark.usefixtures("installed_bigrams")
def test_the_released_manuals_task_trains_and_has_a_report(advtext, corpus):
    shutil.copy(corpus, "my.txt")
    advtext("--config=bigrams.py --config.data.path=my.txt --workdir=runs/bigrams")
    advtext("report --workdir=runs/bigrams")
    assert load_run("runs/bigrams").results["valid_loss"] < 2.5  # untrained, it is ln 256 = 5.5
    assert "valid_loss" in Path("runs/bigrams/report.html").read_text("utf-8")
