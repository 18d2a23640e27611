"""Reads WebNLG's XML. The `<mtriple>` elements form a source, and each `<lex>` is a reference."""

import functools
from collections.abc import Iterator
from pathlib import Path
from xml.sax import SAXParseException
from xml.sax.handler import ContentHandler
from xml.sax.xmlreader import AttributesImpl, Locator

from defusedxml import DefusedXmlException, expatreader

from nlg_jax.core.errors import InputError
from nlg_jax.data.tasks.entry import Entry, check_source_syntax
from nlg_jax.io.paths import parse_path, require_regular_file
from nlg_jax.io.text_reader import (
    DEFAULT_ENCODING,
    MAX_ROW_LENGTH,
    check_decoded_text,
    format_location,
    get_codec_name,
    make_read_error,
    open_text,
)

_BLOCK_SIZE = 1 << 16
_DEFAULT_LANGUAGE = "en"  # WebNLG's original English references have an empty `lang`, or none.


def list_xml_files(source: str) -> list[Path]:
    """Lists the files of a WebNLG dataset.

    Args:
        source: A file, or a directory to search recursively.

    Returns:
        The file itself, or the sorted .xml files in the directory, without hidden ones.

    Raises:
        InputError: If there is no such file.
    """
    directory = parse_path(source)
    if not directory.is_dir():
        return [require_regular_file(source)]
    paths = [
        require_regular_file(str(path))
        for path in sorted(directory.rglob("*.[xX][mM][lL]"))
        if not any(part.startswith(".") for part in path.relative_to(directory).parts)
    ]
    if not paths:
        raise InputError(f"{source} has no .xml files. Check the path.")
    return paths


def read_webnlg(source: str, encoding: str, language: str) -> Iterator[Entry]:
    """Streams a WebNLG dataset.

    Args:
        source: A file or a directory.
        encoding: The name of a Python codec. Any but UTF-8 overrides the XML declaration.
        language: A value of the `lang` attribute. It may be "" if the data has only one language.

    Yields:
        Every entry, with its references in `language`.

    Raises:
        InputError: If the XML is malformed, or `language` is needed or matches no reference.
    """
    language = language.strip().casefold()
    seen_languages: set[str] = set()
    for path in list_xml_files(source):
        for entry, reference_languages in _parse_file(path, encoding):
            seen_languages.update(reference_languages)
            if len(seen_languages) > 1 and not language:
                raise InputError(
                    f"{entry.location}: the data mixes languages "
                    f"({', '.join(sorted(seen_languages))}). Choose one with --language, or "
                    "data.language in training. A <lex> without lang counts as "
                    f"{_DEFAULT_LANGUAGE}."
                )
            references = tuple(
                text
                for text, text_language in zip(entry.references, reference_languages, strict=True)
                if not language or text_language == language
            )
            yield entry._replace(references=references)
    if language and seen_languages and language not in seen_languages:
        raise InputError(
            f"{source} has no reference in language {language!r}. Choose from: "
            f"{', '.join(sorted(seen_languages))}."
        )


def _read_blocks(path: Path, encoding: str) -> Iterator[bytes | str]:
    """Yields bytes, which the parser decodes as the XML declares, unless `encoding` is explicit."""
    if get_codec_name(encoding) == DEFAULT_ENCODING:
        with path.open("rb") as file:
            yield from iter(functools.partial(file.read, _BLOCK_SIZE), b"")
        return
    line_number = 1
    with open_text(path, encoding) as text_file:
        while block := text_file.read(_BLOCK_SIZE):
            check_decoded_text(block, path, line_number, encoding)
            line_number += block.count("\n")
            yield block


def _parse_file(path: Path, encoding: str) -> Iterator[tuple[Entry, list[str]]]:
    """Yields each entry with all its references, and the language of each reference."""
    parser = expatreader.create_parser()  # It rejects entity declarations and external references.
    handler = _EntryHandler(path, parser)
    parser.setContentHandler(handler)
    pending_size = 0  # Bytes fed since the last block that completed an entry.
    try:
        for block in _read_blocks(path, encoding):
            parser.feed(block)
            finished_entries = handler.pop_finished_entries()
            yield from finished_entries
            pending_size = 0 if finished_entries else pending_size + len(block)
            if pending_size > MAX_ROW_LENGTH:
                raise InputError(
                    f"{handler.location}: an <entry> may have at most {MAX_ROW_LENGTH:,} bytes. "
                    "Split it, or look for a tag that is never closed."
                )
        parser.close()
    except InputError:  # A subclass of ValueError, which is converted below.
        raise
    except OSError as error:
        raise make_read_error(path, error) from None
    except SAXParseException as error:
        raise InputError(
            f"{format_location(path, error.getLineNumber() or 1)}: invalid XML "
            f"({error.getMessage()}). Fix it, save it as UTF-8, and write & in text as &amp;."
        ) from None
    except DefusedXmlException:
        raise InputError(
            f"{handler.location}: XML entities and external files are never expanded. "
            "Remove the DOCTYPE, and inline the text."
        ) from None
    except (LookupError, ValueError) as error:  # The declared encoding is unsupported.
        raise InputError(f"{handler.location}: {error}. Save the file as UTF-8.") from None
    yield from handler.pop_finished_entries()
    if not handler.entry_location:
        raise InputError(f"{path} has no <entry>, so it is not WebNLG data. Check the path.")


class _EntryHandler(ContentHandler):
    """A SAX handler that collects `<entry>` elements.

    Attributes:
        entry_location: The file and line of the most recent `<entry>`, or "" before the first.
    """

    def __init__(self, path: Path, line_locator: Locator) -> None:
        super().__init__()
        self._path = path
        self._line_locator = line_locator
        self._finished_entries: list[tuple[Entry, list[str]]] = []
        self._texts_by_tag: dict[str, list[str]] = {}  # For the open entry. Empty outside one.
        self._reference_languages: list[str] = []  # For the open entry.
        self._text_chunks: list[str] | None = None  # None outside <mtriple> and <lex>.
        self.entry_location = ""

    @property
    def location(self) -> str:
        """The parser's current file and line."""
        return format_location(self._path, self._line_locator.getLineNumber() or 1)

    def pop_finished_entries(self) -> list[tuple[Entry, list[str]]]:
        """Returns the entries completed since the last call, with their references' languages."""
        entries = self._finished_entries
        self._finished_entries = []
        return entries

    def startElement(self, name: str, attrs: AttributesImpl) -> None:
        if self._text_chunks is not None or (name == "entry" and self._texts_by_tag):
            raise InputError(
                f"{self.location}: <{name}> is not allowed here. An <entry> contains triples and "
                "references, and <mtriple> and <lex> contain only text."
            )
        if name == "entry":
            self.entry_location = self.location
            self._texts_by_tag = {"mtriple": [], "lex": []}
            self._reference_languages = []
        elif name in ("mtriple", "lex"):
            if not self._texts_by_tag:
                raise InputError(
                    f"{self.location}: <{name}> is outside any <entry>. Move it into one."
                )
            self._text_chunks = []
            if name == "lex":
                language = attrs.get("lang") or attrs.get("xml:lang", "")
                self._reference_languages.append(language.strip().casefold() or _DEFAULT_LANGUAGE)

    def characters(self, content: str) -> None:
        if self._text_chunks is not None:
            self._text_chunks.append(content)

    def endElement(self, name: str) -> None:
        if self._text_chunks is not None:
            text = "".join(self._text_chunks)
            self._text_chunks = None
            if name == "mtriple":
                text = " ".join(text.split())
                check_source_syntax(text, "triples", self.location)
            self._texts_by_tag[name].append(text)
        elif name == "entry":
            triples = self._texts_by_tag.pop("mtriple")
            references = self._texts_by_tag.pop("lex")
            if not triples or not all(triples):
                raise InputError(
                    f"{self.entry_location}: this entry's <mtriple> is missing or empty."
                )
            entry = Entry("\n".join(triples), tuple(references), self.entry_location)
            self._finished_entries.append((entry, self._reference_languages))
