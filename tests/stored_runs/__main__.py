import json
import shutil
import tempfile
from pathlib import Path

from adv_core import train
from adv_core.migrations import FORMAT_VERSION
from tests.models import config_of, write_data
from tests.stored_runs import FIRST_VERSIONS, FOLDER, STORED_STEPS, outputs
from tests.support import logged


def store(model, scratch, folder):
    data = write_data(model, scratch)
    run = train(config_of(model, data, max_steps=STORED_STEPS), scratch / "run")
    left_out = shutil.ignore_patterns(".lock", "tensorboard", "*.beam*", "*.references.txt")
    record = shutil.copytree(run.workdir, folder / model, ignore=left_out) / "config.json"
    record.write_text(record.read_text().replace(f"{scratch.resolve()}/", ""))
    expected = {"outputs": outputs(run)}
    train(config_of(model, data, max_steps=STORED_STEPS + 3), run.workdir)
    expected["losses"] = [line["loss"] for line in logged(run.workdir)]
    (folder / f"{model}.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    folder = FOLDER / str(FORMAT_VERSION)
    for model in FIRST_VERSIONS:
        if not (folder / model).exists():
            with tempfile.TemporaryDirectory() as scratch:
                store(model, Path(scratch), folder)
