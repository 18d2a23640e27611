"""The experiment runner: shared flags, configs, training, result caching and Markdown output.

An experiment script passes its main function to `run`, with the flags that it uses. An arm is one
of the variants that an experiment trains and compares.
"""

import hashlib
import json
import runpy
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import app, flags, logging

import nlg_jax as nlg
from nlg_jax.io.atomic_write import open_atomic

SCALE = flags.DEFINE_enum("scale", "cpu", ["smoke", "cpu", "paper"], "The size of the experiment.")
WORKDIR = flags.DEFINE_string("workdir", None, "The directory for training runs and results.")
TRAIN = flags.DEFINE_string("train", None, "The training data.")
DEVELOPMENT = flags.DEFINE_string("development", None, "The held-out data for model selection.")
TEST = flags.DEFINE_string("test", None, "The held-out data for evaluation.")
TEXTS = flags.DEFINE_string(
    "texts",
    None,
    "Held-out texts to take prompts from: one per line, JSONL with a `text` field, or a .json "
    "file released by Su and Collier.",
)
STEPS = flags.DEFINE_integer("steps", None, "Overrides the number of training steps of --scale.")
ARMS = flags.DEFINE_list("arms", None, "Run only these arms, for example one per process.")
PARTS = flags.DEFINE_list("parts", None, "Run only these parts of the experiment.")

_SHARED_FLAGS = (SCALE, WORKDIR, TRAIN, DEVELOPMENT, TEST, TEXTS, STEPS, ARMS, PARTS)
_CONFIG_DIRECTORY = Path(__file__).parents[1] / "configs"
_CACHE_DIRECTORY_NAME = "kept"

Table = dict[str, dict[str, float | str]]  # Cells by row label, then by column label.


def run(
    main: Callable[[], None],
    *,
    required_flags: Sequence[flags.FlagHolder] = (),
    optional_flags: Sequence[flags.FlagHolder] = (),
) -> None:
    """Parses the command line, creates the workdir and runs an experiment.

    An `InputError` or `OSError` ends the process with its message and no traceback.

    Args:
        main: The experiment.
        required_flags: The flags that must be set, in addition to --workdir.
        optional_flags: The flags that may be set, in addition to --scale. Setting any other flag
            of this module is an error.
    """
    required = [WORKDIR, *required_flags]
    supported = [SCALE, *required, *optional_flags]
    for flag in supported:  # Lists the flag under --help.
        flags.FLAGS.register_key_flag_for_module(sys.argv[0], flags.FLAGS[flag.name])

    def run_main(argv: list[str]) -> None:
        del argv
        logging.set_verbosity(logging.WARNING)
        try:
            _check_flags(required, supported)
            get_output_path().mkdir(parents=True, exist_ok=True)
            main()
        except (nlg.InputError, OSError) as error:
            sys.exit(str(error))

    app.run(run_main)


def _check_flags(
    required: Sequence[flags.FlagHolder], supported: Sequence[flags.FlagHolder]
) -> None:
    for flag in required:
        if not flag.value:
            raise nlg.InputError(f"--{flag.name} is required. {flags.FLAGS[flag.name].help}")
    supported_names = [flag.name for flag in supported]
    for flag in _SHARED_FLAGS:
        if flag.present and flag.name not in supported_names:
            raise nlg.InputError(
                f"This experiment does not use --{flag.name}. Its flags are: "
                f"{', '.join(f'--{name}' for name in supported_names)}."
            )


def select_by_scale[T](*, smoke: T, cpu: T, paper: T) -> T:
    """Returns the argument that --scale names."""
    return {"smoke": smoke, "cpu": cpu, "paper": paper}[SCALE.value]


def select_arms(arms: Sequence[str]) -> Sequence[str]:
    """Returns the value of --arms after checking it against `arms`, or else all `arms`."""
    return _select_names(ARMS.value, arms, "arm")


def _select_names(selected: list[str] | None, choices: Sequence[str], kind: str) -> Sequence[str]:
    for name in selected or ():
        if name not in choices:
            raise nlg.InputError(f"There is no {kind} {name!r}. Choose from: {', '.join(choices)}.")
    return selected or choices


def get_output_path(*names: str) -> Path:
    """Returns the path with the components `names` inside --workdir."""
    return Path(WORKDIR.value, *names)


def append_arm_names(name: str) -> str:
    """Appends the value of --arms to a file name, so that parallel processes do not collide."""
    return "-".join([name, *(ARMS.value or ())])


def load_config_globals(name: str) -> dict[str, Any]:
    """Executes `configs/{name}.py` and returns its global variables."""
    return runpy.run_path(str(_CONFIG_DIRECTORY / f"{name}.py"))


def load_config(name: str, arm: str = "") -> Any:
    """Returns the `TrainConfig` or `SweepConfig` of `configs/{name}.py` for --scale and `arm`."""
    variant = f"{SCALE.value},{arm}" if arm else SCALE.value
    return load_config_globals(name)["get_config"](variant)


def train_model(config: nlg.TrainConfig, directory_name: str) -> nlg.TextModel:
    """Trains or resumes a model in a subdirectory of --workdir, and returns it."""
    output_directory = get_output_path(directory_name)
    nlg.train(config, output_directory)
    return nlg.load(output_directory)


def train_arm(
    config_name: str, arm: str, *, train_data: str | None = None, directory_name: str | None = None
) -> nlg.TextModel:
    """Trains or resumes one arm of a config file.

    Args:
        config_name: The name of the file in `configs/`.
        arm: The arm. If its `model` is "base", it starts from the trained arm "base".
        train_data: The training data. Defaults to --train.
        directory_name: The subdirectory of --workdir for the run. Defaults to `arm`.

    Returns:
        The trained model.
    """
    config = load_config(config_name, arm)
    config.data.train = train_data or TRAIN.value
    if config.model == "base":
        config.model = str(get_output_path("base"))
    return train_model(config, directory_name or arm)


def call_cached(
    cache_name: str, function: Callable[..., Any], *args: Any, input_files: Iterable[str] = ()
) -> Any:
    """Calls a function, or reads its result from a JSON cache in --workdir.

    Args:
        cache_name: The prefix of the cache file's name, which must be unique to `function`.
        function: A function whose result can be serialized as JSON.
        *args: Its arguments. Their `repr` is part of the cache key.
        input_files: Files whose contents are also part of the cache key.

    Returns:
        `function(*args)` after a JSON round trip.
    """
    digest = hashlib.sha256(repr(args).encode())
    for input_file in input_files:
        digest.update(hashlib.sha256(Path(input_file).read_bytes()).digest())
    path = get_output_path(_CACHE_DIRECTORY_NAME, f"{cache_name}-{digest.hexdigest()[:20]}.json")
    if not path.exists():
        content = json.dumps(function(*args))
        with open_atomic(path) as file:
            file.write(content)
    return json.loads(path.read_bytes())


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Formats a Markdown table. Floats have two decimals."""
    lines = []
    for row in (header, ["---"] * len(header), *rows):
        cells = [f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row]
        lines.append(f"| {' | '.join(cells)} |\n")
    return "".join(lines)


def report_tables(tables: Mapping[str, Table]) -> None:
    """Saves `tables`, keyed by title, as `results.json` in --workdir and prints them."""
    results = {"scale": SCALE.value, "test": TEST.value, "tables": tables}
    get_output_path(f"{append_arm_names('results')}.json").write_text(json.dumps(results, indent=2))
    for title, table in tables.items():
        columns = list(dict.fromkeys(column for row in table.values() for column in row))
        rows = [
            [label, *(row.get(column, "") for column in columns)] for label, row in table.items()
        ]
        print(format_markdown_table([title, *columns], rows))


def report_parts(**parts: Callable[[], str]) -> None:
    """Runs the parts that --parts selects. Prints their Markdown and saves it as `{name}.md`."""
    for name in _select_names(PARTS.value, list(parts), "part"):
        markdown = parts[name]()
        get_output_path(f"{name}.md").write_text(markdown, encoding="utf-8")
        print(f"## {name}\n\n{markdown}", flush=True)
