"""Exports a sweep's texts as a blinded, shuffled sheet for raters, and a key that unblinds it.

  nlg-jax sheet --workdir=runs/sweep --output=sheet.csv --key=key.json --question=fluency
  nlg-jax sheet --workdir=runs/sweep --output=pairs.csv --key=pairs.json --pairs

Give each rater a copy of the sheet, but not the key. `nlg-jax ratings` reads the completed
copies."""

from absl import flags

import nlg_jax as nlg
from nlg_jax.core.errors import InputError
from nlg_jax.io.escaping import escape_control_characters

FLAGS = flags.FLAGS


def define_flags() -> None:
    """Defines the flags of `nlg-jax sheet`."""
    flags.DEFINE_string("workdir", None, "The directory of a sweep.")
    flags.DEFINE_string("output", None, "The CSV file for the raters.")
    flags.DEFINE_string("key", None, "The JSON file that maps each text to its system.")
    flags.DEFINE_bool("pairs", False, "Compare pairs of systems. Raters answer a, b or tie.")
    flags.DEFINE_integer("prompts", 50, "The maximum number of prompts, sampled at random.")
    flags.DEFINE_multi_string(
        "decoder", [], "The label of a row of the sweep's table. Repeatable. Default: all rows."
    )
    flags.DEFINE_multi_string(
        "question", [], "An answer column. Repeatable. Default: rating, or winner with --pairs."
    )
    flags.DEFINE_integer("lowest", 1, "The lowest rating.")
    flags.DEFINE_integer("highest", 5, "The highest rating.")
    flags.DEFINE_integer(
        "seed", 0, "The random seed for shuffling.", lower_bound=0, upper_bound=2**32 - 1
    )


def run_command() -> None:
    """Runs `nlg-jax sheet`."""
    # Imported here, so that --help starts quickly.
    from nlg_jax.human_eval.annotation_export import write_sheet

    if not (FLAGS.workdir and FLAGS.output and FLAGS.key):
        raise InputError("Give --workdir=DIRECTORY, --output=SHEET.csv and --key=KEY.json.")
    if FLAGS.pairs and (FLAGS["lowest"].present or FLAGS["highest"].present):
        raise InputError("With --pairs, raters answer a, b or tie. Remove --lowest and --highest.")
    key = write_sheet(
        nlg.Results.read(FLAGS.workdir),
        FLAGS.output,
        FLAGS.key,
        pairs=FLAGS.pairs,
        max_prompts=FLAGS.prompts,
        decoders=FLAGS.decoder,
        questions=FLAGS.question,
        scale=(FLAGS.lowest, FLAGS.highest),
        seed=FLAGS.seed,
    )
    prompt_count = len({item.prompt_id for item in key.items.values()})
    summary = f"{FLAGS.output} has {len(key.items)} rows for {prompt_count} prompts."
    valid_answers = "a, b or tie" if key.pairs else f"{FLAGS.lowest} to {FLAGS.highest}"
    print(
        escape_control_characters(summary),
        f"Raters write {valid_answers} under {', '.join(key.questions)}, and save as CSV UTF-8.",
    )
