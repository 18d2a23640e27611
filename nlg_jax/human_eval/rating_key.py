"""The key of a rating sheet, which maps its items to systems and is withheld from raters."""

import dataclasses
import json
from typing import Annotated, NamedTuple

import msgspec

from nlg_jax.core.errors import InputError
from nlg_jax.io.json_files import CORRUPT_JSON_ERRORS, to_json
from nlg_jax.io.paths import PathArgument, parse_path
from nlg_jax.io.text_reader import open_text
from nlg_jax.reporting.storage import FORMAT_VERSION, check_format_version

MAX_KEY_CHARACTERS = 200_000_000  # 400 for each item of the largest sheet.
FINGERPRINT_LENGTH = 40


class System(NamedTuple):
    """One row of the sweep. It is stored as a JSON array.

    Attributes:
        model: The name of the model.
        decoder: The decoder's spec, or "human".
        baseline: The index of its baseline in `RatingKey.systems`.
    """

    model: str
    decoder: str
    baseline: int | None


class Item(NamedTuple):
    """One row of the sheet. It is stored as a JSON array.

    Attributes:
        prompt_id: The id of the prompt.
        systems: Indices in `RatingKey.systems`. In a sheet of pairs, those of texts A and B.
            Otherwise, all systems that generated the one text.
        log_probs: For each of `systems`, the mean token log-probability under its model.
        fingerprints: The result of `fingerprint_text` for each text in the row.
    """

    prompt_id: str | int
    systems: list[int]
    log_probs: list[float | None]
    fingerprints: list[str]


@dataclasses.dataclass(frozen=True)
class RatingKey:
    """The information that a blind sheet omits. The field names are the keys of its JSON file.

    Attributes:
        pairs: True for pairwise preferences, and False for ratings on a scale.
        questions: The names of the columns that raters fill in.
        scale: The lowest and the highest rating.
        baseline: The name of the sweep's baseline.
        systems: The compared rows of the sweep.
        items: The rows of the sheet, by item id.
    """

    pairs: bool
    questions: list[str]
    scale: Annotated[list[float], msgspec.Meta(min_length=2, max_length=2)]
    baseline: str
    systems: list[System]
    items: dict[str, Item]

    @property
    def text_columns(self) -> list[str]:
        return ["text_a", "text_b"] if self.pairs else ["text"]

    @staticmethod
    def read(path: PathArgument) -> RatingKey:
        """Reads and validates a key.

        Args:
            path: The JSON file that `write_sheet` wrote.

        Returns:
            The key.

        Raises:
            InputError: If the file is not a key, is corrupt, or has another format version.
        """
        path = parse_path(path)
        try:
            with open_text(path) as file:
                document = json.loads(file.read(MAX_KEY_CHARACTERS))
            check_format_version(document, path)
            return msgspec.convert(document, RatingKey)
        except (*CORRUPT_JSON_ERRORS, msgspec.ValidationError) as error:
            raise InputError(
                f"{path} is not the key of a sheet, or is corrupt: {error}. Repeating the command "
                "that wrote the sheet writes the same key again."
            ) from None

    def serialize(self) -> str:
        """Returns the content of the key's JSON file."""
        return to_json({"format_version": FORMAT_VERSION, **vars(self)}) + "\n"


def fingerprint_text(text: str) -> str:
    """Returns the first letters of `text`, case-folded, which survive a spreadsheet's changes."""
    return "".join(filter(str.isalpha, text.casefold()))[:FINGERPRINT_LENGTH]
