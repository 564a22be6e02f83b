"""Trains `ptb_awd` until it ends or is stopped. The same command resumes."""

import argparse
from pathlib import Path

from adv_core import load_config, train
from benchmarks import inputs

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a rehearsal on a toy model")
    parser.add_argument("--folder", type=Path, required=True, help="for the run")
    options = parser.parse_args()
    config = load_config("ptb_awd:tiny" if options.tiny else "ptb_awd")
    config.data.path = inputs.corpus("ptb", options.folder)  # which needs no TFDS
    train(config, options.folder / "ptb_awd")
