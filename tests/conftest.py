"""Every test runs offline, with a cache of its own, on the CPU unless told otherwise."""

import gc
import os
import socket
import tempfile
from pathlib import Path

import huggingface_hub.constants
import hypothesis
import jax
import pytest
import threadpoolctl

from adv_core import load_config, train
from adv_core.devices import backend
from tests.support import IS_JAX_PINNED, sentences

PLATFORM = os.environ.get("ADVTEXT_TEST_PLATFORM", "cpu")
os.environ["JAX_PLATFORMS"] = PLATFORM  # for the commands that tests start
jax.config.update("jax_platforms", PLATFORM)
jax.config.update("jax_num_cpu_devices", 8)
if PLATFORM != "cpu":
    jax.config.update("jax_default_matmul_precision", "float32")
    os.environ["XLA_FLAGS"] = "--xla_gpu_deterministic_ops=true"  # for tests that compare bits
elif IS_JAX_PINNED:  # another release may lack these flags, and an unknown one ends the process
    os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1"
    if jax.config.read("jax_disable_most_optimizations"):
        # XLA's older code generator compiles a step in a third of the time.
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

# OpenMP's threads spin while they wait. On busy cores, a t-SNE of 90 points then takes ten seconds.
os.environ["OMP_NUM_THREADS"] = "1"
threadpoolctl.threadpool_limits(1)  # for the libraries that are already loaded
# Tracing makes millions of objects that JAX keeps, and each full collection would visit them all.
gc.set_threshold(100_000)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=30
)
hypothesis.settings.load_profile("seeded")

REAL_DATA = os.environ.get("ADVTEXT_DATA")


@pytest.fixture(scope="session", autouse=True)
def sandbox(tmp_path_factory):
    cache, look_up = tmp_path_factory.mktemp("cache"), socket.getaddrinfo

    def loopback_only(host, *arguments, **keywords):
        assert host == "127.0.0.1", f"a test tried to reach {host}"
        return look_up(host, *arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("ADVTEXT_DATA", raising=False)
        patch.setenv("ADVTEXT_CACHE", str(cache))
        patch.setenv("TFDS_DATA_DIR", str(cache / "own-tfds"))
        # TFDS leaves an empty temporary folder for each dataset that it builds.
        patch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        patch.setattr(socket, "getaddrinfo", loopback_only)
        patch.setattr(backend, "devices", lambda: jax.devices()[:1])
        # xdist's workers have their folders side by side, and share what either has compiled.
        session = cache.parents[1] if "PYTEST_XDIST_WORKER" in os.environ else cache.parent
        jax.config.update("jax_compilation_cache_dir", str(session / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.03)  # not single ops
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.03")
        yield


@pytest.fixture
def use_devices(monkeypatch):
    """Call it with a number to train on that many of the eight CPU devices, rather than on one."""

    def use(count):
        if count > jax.device_count():
            pytest.skip(f"needs {count} devices")
        monkeypatch.setattr(backend, "devices", lambda: jax.devices()[:count])

    return use


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ADVTEXT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def real_data():
    names = ["ptb", "wikitext-2", "multi30k", "20news-bydate.tar.gz", "20newsgroups.vocab"]
    if not REAL_DATA or not all((Path(REAL_DATA) / name).exists() for name in names):
        pytest.skip(f"needs {', '.join(names)} in the folder that ADVTEXT_DATA names")
    return Path(REAL_DATA).absolute()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "text.txt"
    path.write_text("".join(f"{line}\n" for line in sentences(400)), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def tiny(corpus):
    """Makes a shipped config's `:tiny` form on the made-up corpus; `a__b=1` sets the key a.b.

    `lm` reads words here, so that a test can count its tokens.
    """

    def make(name="lm", **changes):
        config = load_config(f"{name}:tiny")
        config.data.path = str(corpus)
        if name == "lm":
            config.data.tokenizer = "words"
        config.update_from_flattened_dict({k.replace("__", "."): v for k, v in changes.items()})
        return config

    return make


@pytest.fixture(scope="session")
def trained(tiny, tmp_path_factory):
    """A finished run of `lm:tiny`, on words. Copy its folder before changing it."""
    return train(tiny(), tmp_path_factory.mktemp("trained"))
