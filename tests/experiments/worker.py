"""Runs experiment scripts one after another in a worker process.

The scripts then share their imports and compiled functions, and their absl flags stay out of the
pytest process.
"""

import contextlib
import gc
import importlib
import io
import os
import runpy
import sys
from pathlib import Path

from absl import flags

SCRIPT_DIRECTORY = Path(__file__).parents[2] / "experiments"


def initialize_worker(working_directory):
    """Configures the process. It must run before JAX is imported."""
    os.environ["JAX_NUM_CPU_DEVICES"] = "1"
    os.environ["HF_HUB_OFFLINE"] = "1"
    gc.set_threshold(100_000)  # As in conftest.py: frequent collection slows down tracing.
    os.chdir(working_directory)
    sys.path.insert(0, str(SCRIPT_DIRECTORY))
    # Rendering a sweep's HTML report is slow, and has its own tests.
    importlib.import_module("nlg_jax.reporting.report").write_report = lambda workdir: None


def run_script(name, args):
    """Runs `experiments/{name}.py` as `__main__`, and returns its exit code and standard output."""
    path = str(SCRIPT_DIRECTORY / f"{name}.py")
    sys.argv = [path, *args]
    stdout = io.StringIO()
    exit_code = None
    try:
        with contextlib.redirect_stdout(stdout):
            runpy.run_path(path, run_name="__main__")
    except SystemExit as system_exit:
        exit_code = system_exit.code
    finally:
        # Delete the script's own flags, and reset the shared ones for the next script.
        script_flags = flags.FLAGS.get_flags_for_module(path)
        flags.FLAGS.remove_flag_values([flag.name for flag in script_flags])
        flags.FLAGS.unparse_flags()
    return exit_code, stdout.getvalue()


def format_metric(*args):
    """Calls `evaluation_utils.format_metric`, which only this process can import."""
    return importlib.import_module("evaluation_utils").format_metric(*args)
