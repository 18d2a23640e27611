"""Reads completed rating sheets, and prints ratings or win rates, rater agreement and HUSE.

nlg-jax ratings --key=key.json --sheet=first.csv --sheet=second.csv --output=ratings.tex"""

from absl import flags

from nlg_jax.cli.terminal import print_result_table
from nlg_jax.core.errors import InputError
from nlg_jax.io.paths import parse_path
from nlg_jax.io.text_reader import DEFAULT_ENCODING

FLAGS = flags.FLAGS


def define_flags() -> None:
    """Defines the flags of `nlg-jax ratings`."""
    flags.DEFINE_string("key", None, "The key file that `nlg-jax sheet` wrote.")
    flags.DEFINE_multi_string("sheet", None, "One rater's completed sheet. Repeatable.")
    flags.DEFINE_string("output", None, "Also save the table to this new .md, .csv or .tex file.")
    flags.DEFINE_string("encoding", DEFAULT_ENCODING, "The encoding of the sheets, such as cp1252.")


def run_command() -> None:
    """Runs `nlg-jax ratings`."""
    # Imported here, so that --help starts quickly.
    from nlg_jax.human_eval import annotation_import, rating_key, ratings

    if not (FLAGS.key and FLAGS.sheet):
        raise InputError("Give --key=KEY.json, and --sheet=FILE for each rater.")
    output_path = parse_path(FLAGS.output) if FLAGS.output else None
    if output_path is not None and output_path.is_file():
        raise InputError(
            f"--output={FLAGS.output} exists, and may be a rater's sheet. Choose another name."
        )
    key = rating_key.RatingKey.read(FLAGS.key)
    answers = annotation_import.read_answers(key, FLAGS.sheet, FLAGS.encoding)
    table = ratings.summarize_ratings(key, answers)
    if output_path is not None:
        table.save(output_path)
    print_result_table(table)
