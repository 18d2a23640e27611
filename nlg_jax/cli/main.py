"""The entry point: dispatches to a subcommand, and reports user errors without a traceback."""

import importlib
import io
import os
import signal
import sys
from collections.abc import Iterable

from absl import app, flags, logging

from nlg_jax import __version__
from nlg_jax.core.errors import InputError, make_unknown_name_error
from nlg_jax.io.escaping import escape_control_characters

FLAGS = flags.FLAGS

# Each command is a module of this package with `define_flags()` and `run_command()`. The module's
# docstring is its help text.
COMMANDS = {
    "compare": "Sweep models, decoders and seeds, and print metrics with confidence intervals.",
    "report": "Write a sweep's HTML report, tables and figures.",
    "sheet": "Export a sweep's texts as a blinded sheet for human raters.",
    "ratings": "Read completed rating sheets, and report ratings, win rates and HUSE.",
    "generate": "Generate text from prompts with one decoder.",
    "evaluate": "Compute metrics on a file of generated text.",
    "train": "Fine-tune a model, or train one from scratch.",
    "export": "Save a trained model in the format of transformers.",
}
HELP_ARGUMENTS = {"-h", "--help", "-help", "help"}


def main() -> None:
    """Runs the command in `sys.argv`. A user error exits with status 1 and a short message."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Redirected output must be UTF-8 in every locale, so that other commands can read it.
        encoding = sys.stdout.encoding if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        try:
            _dispatch_command(sys.argv[1:])
        finally:
            _flush_stdout()
    except (InputError, OSError, FloatingPointError, flags.Error) as error:
        sys.exit(escape_control_characters(f"nlg-jax: {error}"))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _flush_stdout() -> None:
    """Flushes before exit, so that a write error, such as a full disk, is raised inside `main`."""
    try:
        sys.stdout.flush()
    except OSError as error:
        # The interpreter would otherwise retry the write at exit, and print a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        error.filename = "<stdout>"
        raise


def _dispatch_command(arguments: list[str]) -> None:
    if not arguments or arguments[0] in HELP_ARGUMENTS:
        _print_usage()
        return
    if arguments == ["--version"]:
        print(f"nlg-jax {__version__}")
        return
    name, *flag_arguments = arguments
    if name not in COMMANDS:
        raise make_unknown_name_error("command", name, COMMANDS)
    command = importlib.import_module(f"nlg_jax.cli.{name}")
    library_flag_names = set(FLAGS)
    command.define_flags()
    if "-h" in flag_arguments or "--help" in flag_arguments:
        command_flags = [FLAGS[key] for key in FLAGS if key not in library_flag_names]
        _print_command_help(name, command.__doc__, command_flags)
        return
    app.run(
        lambda _: command.run_command(),
        argv=[f"nlg-jax {name}", *flag_arguments],
        flags_parser=_parse_flags,
    )


def _print_usage() -> None:
    commands = "\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items())
    print(f"Usage: nlg-jax COMMAND [--flag=value ...]\n\n{commands}\n")
    print("nlg-jax COMMAND --help lists a command's flags.")


def _print_command_help(
    name: str, description: str | None, command_flags: Iterable[flags.Flag]
) -> None:
    print(f"Usage: nlg-jax {name} [--flag=value ...]\n\n{description}\n")
    for flag in command_flags:
        # absl appends a second line to the help text of a repeatable flag.
        help_text = flag.help.splitlines()[0].rstrip(";")
        if isinstance(flag.default, str | int | list) and flag.default not in ([], ""):
            help_text += f" (default: {flag.default_as_str})"
        print(f"  --{flag.name}\n      {help_text}")


def _parse_flags(argv: list[str]) -> list[str]:
    try:
        program, *positional_arguments = FLAGS(argv)
    except flags.Error as error:
        raise InputError(f"{str(error).rstrip('.')}. See {argv[0]} --help.") from None
    for flag in (FLAGS[name] for name in FLAGS):
        if flag.present > 1 and not isinstance(flag, flags.MultiFlag):
            raise InputError(
                f"--{flag.name} takes one value, but is given {flag.present} times. Give it once."
            )
    if not FLAGS["verbosity"].present:
        logging.set_verbosity(logging.WARNING)  # At absl's default, INFO, libraries are verbose.
    if positional_arguments:
        raise InputError(
            f"Unexpected argument {positional_arguments[0]!r}. Write flags as --name=value."
        )
    return [program]
