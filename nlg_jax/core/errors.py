"""Exceptions for invalid user input."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Invalid user input.

    The message states the cause and the fix. The command line prints it without a traceback.
    """


class TextTooLongError(InputError):
    """A text exceeds the model's context length.

    Attributes:
        index: The text's index in the batch, which a caller can map to a file and line.
        problem: The part of the message that gives the two lengths.
    """

    def __init__(self, index: int, token_count: int, context_length: int) -> None:
        self.index = index
        self.problem = f"has {token_count} tokens, and the model reads {context_length}"
        super().__init__(f"Text {index} {self.problem}. Shorten it.")


def make_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> InputError:
    """Creates the error for a name that is not among `valid_names`.

    Args:
        kind: What the name identifies, such as "decoder".
        name: The name that the user passed.
        valid_names: The accepted names.

    Returns:
        An error whose message suggests the closest match and lists all valid names.
    """
    names = sorted(valid_names)
    close_matches = difflib.get_close_matches(name, names, n=1)
    hint = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
    choices = f"Choose from: {', '.join(names)}." if names else "There are none to choose from."
    return InputError(f"Unknown {kind} {name!r}.{hint} {choices}")
