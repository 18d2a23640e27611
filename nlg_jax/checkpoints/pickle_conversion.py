"""The error for a checkpoint with only pickled weights, and the command that converts it."""

import json
import shlex
from pathlib import Path

from nlg_jax.core.errors import InputError

PICKLE_FILES = ("pytorch_model.bin", "pytorch_model.bin.index.json")


def make_pickle_error(source: str, revision: str | None, model_class: str) -> InputError:
    """Creates the error for a checkpoint that has one of `PICKLE_FILES` and no safetensors.

    Args:
        source: The checkpoint's hub name or directory.
        revision: The commit hash of a hub model, or None for a directory.
        model_class: The name of the transformers class that loads the checkpoint.

    Returns:
        An error whose last line is a shell command. It writes the weights as safetensors, with the
        configs and the tokenizer, to a new directory below the current one.
    """
    name_parts = [Path(source).resolve().name, revision and revision[:8], "safetensors"]
    output_directory = "-".join(filter(None, name_parts))
    arguments = _quote_string(source) + (
        f", revision={_quote_string(revision)}" if revision else ""
    )
    save_call = f"save_pretrained({_quote_string(output_directory)})"
    script = (
        f"from transformers import AutoTokenizer, {model_class}; "
        f"{model_class}.from_pretrained({arguments}, use_safetensors=False).{save_call}; "
        f"AutoTokenizer.from_pretrained({arguments}).{save_call}"
    )
    return InputError(
        f"{source} has no safetensors weights. Pickled weights are not read, because they can run "
        "code. If you trust the checkpoint, run this command in an environment with torch, "
        f"transformers and sentencepiece, and then load {output_directory}:\n"
        f"python -c {shlex.quote(script)}"
    )


def _quote_string(text: str) -> str:
    """Returns a Python literal in double quotes, which need no escaping in the shell command."""
    return json.dumps(text, ensure_ascii=False)
