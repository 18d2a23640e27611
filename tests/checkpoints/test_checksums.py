"""Detection of corrupt checkpoints, and retention of the latest and best ones."""

import contextlib
import dataclasses
import shutil

import numpy as np
import pytest

import nlg_jax as nlg
from nlg_jax.checkpoints import train_state
from tests.training import runs
from tests.vocabularies import update_json


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    corpus = runs.write_corpus(tmp_path_factory.mktemp("data") / "a.txt")
    options = {"steps": 3, "checkpoint_every": 1, "keep_checkpoints": 3}
    return runs.make_config(corpus, architecture="lstm(features=8, layers=1)", **options)


@pytest.fixture(scope="module")
def intact_workdir(config, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    nlg.train(config, workdir)
    return workdir


@pytest.fixture
def workdir(intact_workdir, tmp_path):
    return shutil.copytree(intact_workdir, tmp_path / "run")


def flip_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


def corrupt_largest_file(directory, corrupt=flip_bit):
    files = (path for path in directory.rglob("*") if path.is_file())
    path = max(files, key=lambda file: file.stat().st_size)
    path.write_bytes(corrupt(path.read_bytes()))


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (flip_bit, "does not match its checksum"),
        (lambda content: content[:100], "has 100 bytes instead of"),
    ],
)
def test_corrupt_weights_error_names_step_and_fallback(workdir, corrupt, cause):
    corrupt_largest_file(workdir / "checkpoints" / "3" / "model", corrupt)
    with pytest.raises(nlg.InputError, match=rf"step 3 is damaged: model/.*{cause}.*run@2,"):
        nlg.load(workdir)


def test_suggested_fallback_step_is_intact_and_loads(workdir, intact_workdir):
    for item in ("3/model", "3/progress", "2/model"):
        corrupt_largest_file(workdir / "checkpoints" / item)
    with pytest.raises(nlg.InputError, match=r"step 3 is damaged.*run@1,"):
        nlg.load(workdir)
    np.testing.assert_array_equal(
        runs.load_flat_params(f"{workdir}@1"), runs.load_flat_params(f"{intact_workdir}@1")
    )


@pytest.mark.parametrize("content", [b'{"model/', b"[]", b'{"a": {"size": 1}}', b'{"\xff": 1}'])
def test_invalid_manifest_raises(workdir, content):
    (workdir / "checkpoints" / "3" / "checksums.json").write_bytes(content)
    with pytest.raises(nlg.InputError, match=r"step 3 is damaged: checksums\.json"):
        nlg.load(workdir)


def test_corrupt_optimizer_state_blocks_resume_until_deleted(workdir, config):
    corrupt_largest_file(workdir / "checkpoints" / "3" / "optimiser")
    extended_config = dataclasses.replace(config, steps=4)
    with pytest.raises(nlg.InputError, match=r"step 3 is damaged: optimiser/.*earlier step 2"):
        nlg.train(extended_config, workdir)
    shutil.rmtree(workdir / "checkpoints" / "3")
    assert nlg.train(extended_config, workdir).step == 4


def test_invalid_run_record_error_names_the_key(workdir):
    update_json(workdir / "run.json", config={"max_length": 16, "patience": "3"})
    with pytest.raises(nlg.InputError, match=r"run\.json is not valid.*config\.patience"):
        nlg.load(workdir)


def test_writer_keeps_latest_and_best_steps_across_restarts(tmp_path):
    def save_steps(best_steps):
        with contextlib.closing(train_state.CheckpointWriter(tmp_path, max_to_keep=2)) as writer:
            for step, best_step in best_steps.items():
                progress = train_state.Progress(step, best_step=best_step)
                writer.save(progress, model={"weight": np.zeros(2)})
        return train_state.list_steps(tmp_path)

    assert save_steps({7: None, 8: 8, 9: 8, 10: 8, 11: 8}) == [8, 10, 11]
    assert save_steps({12: 8}) == [8, 11, 12]
    assert save_steps({13: 13}) == [12, 13]
