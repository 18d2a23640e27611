"""The bytes that each token adds to a text, including tokens that are part of a character."""

import re

from nlg_jax.text.tokenizer import Tokenizer

REPLACEMENT_CHARACTER = "\ufffd"
_BYTE_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level BPE maps a printable byte to its own code point, and the others in order from U+0100.
_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_LEVEL_ALPHABET = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE_BYTES}))
}


def get_token_bytes(tokenizer: Tokenizer, vocab_size: int) -> list[bytes]:
    """Computes the bytes that each token appends to a non-empty text.

    Args:
        tokenizer: The model's tokenizer.
        vocab_size: The model's vocabulary size, which can differ from the tokenizer's.

    Returns:
        The UTF-8 bytes of each id below `vocab_size`. They are empty for an id that the tokenizer
        does not have.
    """
    context = tokenizer.encode("a")[:1]  # Decoded alone, a token may lose its leading space.
    context_length = len(tokenizer.decode(context))

    def get_bytes(token: int) -> bytes:
        text = tokenizer.decode([*context, token])[context_length:]
        if REPLACEMENT_CHARACTER in text and (token_string := tokenizer.id_to_token(token)):
            if match := _BYTE_FALLBACK_TOKEN.fullmatch(token_string):
                return bytes.fromhex(match[1])
            if _BYTE_LEVEL_ALPHABET.keys() >= set(token_string):
                return bytes(_BYTE_LEVEL_ALPHABET[character] for character in token_string)
        return text.encode()

    known_size = min(vocab_size, tokenizer.vocab_size)
    return [*map(get_bytes, range(known_size)), *[b""] * (vocab_size - known_size)]
