"""Helpers for corpora whose text consists of the token ids in decimal."""

from nlg_jax.core.source import SourceFormat
from nlg_jax.data.config import DataConfig
from nlg_jax.data.corpus import Corpus
from nlg_jax.text.seq2seq_processor import Preprocessing, Seq2SeqProcessor
from nlg_jax.text.tokenizer import SpecialTokenTemplate

START_TOKEN, END_TOKEN = 1, 2


class NumberTokenizer:
    """Encodes "5 6" as [5, 6], and counts its calls."""

    unknown_token = None

    def __init__(self, fingerprint="numbers"):
        self.fingerprint = fingerprint
        self.call_count = 0

    def encode(self, text):
        self.call_count += 1
        return [int(word) for word in text.split()]

    encode_with_oov = encode_source = encode


def prepare_corpus(
    source, directory, *, tokenizer=None, start_token=START_TOKEN, end_token=END_TOKEN, **options
):
    return Corpus.prepare(
        str(source),
        DataConfig(**options),
        tokenizer or NumberTokenizer(),
        directory,
        start_token=start_token,
        end_token=end_token,
    )


def make_processor(preprocessing=None, tokenizer=None):
    return Seq2SeqProcessor(
        preprocessing=preprocessing or Preprocessing(),
        tokenizer=tokenizer or NumberTokenizer(),
        end_token=END_TOKEN,
        source_format=SourceFormat(),
        first_copy_id=1000,
        source_template=SpecialTokenTemplate(suffix=(END_TOKEN,)),
    )
