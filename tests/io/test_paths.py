"""Path handling and atomic writes, tested through the functions that take paths."""

import stat
from pathlib import Path

import pytest

import nlg_jax as nlg
from nlg_jax.cli.config_files import read_config
from nlg_jax.data.prompts import read_prompts
from nlg_jax.io.atomic_write import open_atomic, open_durable
from nlg_jax.io.paths import check_no_overwrite, parse_path


@pytest.fixture
def home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("path_type", [str, Path])
def test_url_is_rejected_and_creates_no_files(lm, home_directory, path_type):
    url = path_type("demo://bucket/a.jsonl")
    for call in (
        lambda: read_prompts(url),
        lambda: nlg.read_examples(url, "e2e"),
        lambda: nlg.generate_to_file(lm, ["a"], "greedy", url),
        lambda: nlg.compare(nlg.SweepConfig(models=[lm], workdir=url)),
        lambda: nlg.Results.read(url),
        lambda: read_config(str(url), nlg.SweepConfig),
    ):
        with pytest.raises(nlg.InputError, match=r"is a URL.* Mount the bucket"):
            call()
    assert not list(home_directory.iterdir())


def test_tilde_is_expanded(home_directory):
    with open_atomic("~/new/config.py") as file:
        file.write("import nlg_jax\nget_config = lambda s: nlg_jax.SweepConfig(baseline=s)\n")
    assert [path.name for path in home_directory.iterdir()] == ["new"]
    assert read_config("~/new/config.py:human", nlg.SweepConfig).baseline == "human"
    with pytest.raises(nlg.InputError, match="no such home directory"):
        parse_path("~no-such-user/a.txt")


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_replaced_file_keeps_its_mode(tmp_path, mode):
    path = tmp_path / "a.txt"
    path.touch()
    path.chmod(mode)
    with open_atomic(path) as file:
        file.write("new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", mode)


@pytest.mark.parametrize("make_link", [Path.symlink_to, Path.hardlink_to])
def test_link_to_an_input_is_not_overwritten(tmp_path, make_link):
    (tmp_path / "input").touch()
    make_link(tmp_path / "output", tmp_path / "input")
    with pytest.raises(nlg.InputError, match="would overwrite"):
        check_no_overwrite([tmp_path / "output"], [tmp_path / "input"])


def test_sweep_does_not_overwrite_its_prompts(lm, home_directory):
    (home_directory / "sweep.json").write_text('{"format_version": 1}')
    (home_directory / "table.csv").write_text("prompt\na\n")
    with pytest.raises(nlg.InputError, match="would overwrite the prompts"):
        nlg.compare(nlg.SweepConfig(models=[lm], input="~/table.csv", workdir="."))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="Only Linux simulates a full disk.")
@pytest.mark.parametrize(("open_file", "content"), [(open_atomic, "a"), (open_durable, b"a")])
def test_full_disk_error_names_the_file(open_file, content):
    with (
        pytest.raises(OSError, match="No space left on device: '/dev/full'"),
        open_file(Path("/dev/full")) as file,
    ):
        file.write(content)
