"""A write-ahead journal that lets `generate` and sweeps resume after an interruption.

Finished generations are appended to a journal, which is JSON Lines in order of completion. A batch
is atomic: each of its lines except the last ends with a space, so that a partly written batch is
recognized and dropped even if the write stopped between two lines.
"""

import collections
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

from absl import logging

from nlg_jax.core.results import Generation
from nlg_jax.io.atomic_write import add_path_to_write_errors, sync_to_disk
from nlg_jax.io.generation_writer import parse_generation, serialize_generation, write_generations
from nlg_jax.io.json_files import report_corrupt_row
from nlg_jax.io.locks import open_locked

JOURNAL_SUFFIX = ".partial"
_UNCOMMITTED_LINE_END = b" \n"

# Takes the ids of the prompts to skip, and yields lists of finished generations.
GenerateBatchesFn = Callable[[set[str | int]], Iterable[list[Generation]]]
# Takes all generations in any order, and returns the rows to write.
FinalizeFn = Callable[[list[Generation]], list[Generation]]


def write_resumable(
    output_path: Path | None,
    journal_path: Path,
    generate_batches: GenerateBatchesFn,
    finalize: FinalizeFn,
    *,
    num_samples: int = 1,
) -> list[Generation]:
    """Generates the rows that the journal lacks, writes the output and deletes the journal.

    Args:
        output_path: The final file, or None for standard output.
        journal_path: Its name must identify everything that the rows depend on. It stays locked
            during the call, and is kept after an exception unless it is empty.
        generate_batches: Called once. The n-best hypotheses of a prompt must be in one batch.
        finalize: Called once, when every prompt has finished.
        num_samples: A prompt with fewer generations in the journal is generated again.

    Returns:
        The rows that were written.

    Raises:
        InputError: If a complete line of an existing journal is corrupt.
    """
    with (
        add_path_to_write_errors(journal_path),
        open_locked(journal_path, mode_from=output_path) as file,
    ):
        journal = _Journal(journal_path, file)
        if finished_ids := journal.get_finished_ids(num_samples):
            logging.warning("Resuming after %d prompts from %s.", len(finished_ids), journal_path)
        try:
            for batch in generate_batches(finished_ids):
                journal.append_batch(batch)
            results = finalize(journal.generations)
            write_generations(output_path, results)
        except BaseException:
            if journal.generations:
                message = "Saved %d rows in %s. Run the same command again to resume."
                logging.warning(message, len(journal.generations), journal_path)
            else:
                journal_path.unlink(missing_ok=True)
            raise
        journal_path.unlink(missing_ok=True)
    return results


class _Journal:
    """The generations that are on disk, keyed by prompt id and sample index."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        self._generations: dict[tuple[str | int, int], Generation] = {}
        self._load()

    @property
    def generations(self) -> list[Generation]:
        """All committed generations, in order of completion."""
        return list(self._generations.values())

    def get_finished_ids(self, num_samples: int) -> set[str | int]:
        """Returns the ids of the prompts that have at least `num_samples` generations."""
        counts = collections.Counter(prompt_id for prompt_id, _ in self._generations)
        return {prompt_id for prompt_id, count in counts.items() if count >= num_samples}

    def append_batch(self, batch: Sequence[Generation]) -> None:
        """Writes `batch` and syncs it to disk. A generation replaces one with the same key."""
        if not batch:
            return
        lines = (serialize_generation(generation).encode().rstrip() for generation in batch)
        self._file.write(_UNCOMMITTED_LINE_END.join(lines) + b"\n")
        sync_to_disk(self._file)
        self._commit(batch)

    def _commit(self, batch: Sequence[Generation]) -> None:
        self._generations |= {(result.id, result.sample): result for result in batch}

    def _load(self) -> None:
        """Reads the complete batches, and truncates the file after the last of them."""
        batch: list[Generation] = []
        committed_size = 0
        self._file.seek(0)
        for line_number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n"):
                break
            with report_corrupt_row(self._path, line_number):
                value = json.loads(line)
                # A journal written by release 0.1.0 has a whole batch on each line, as a list.
                batch += map(parse_generation, value if isinstance(value, list) else [value])
            if not line.endswith(_UNCOMMITTED_LINE_END):
                self._commit(batch)
                batch = []
                committed_size = self._file.tell()
        self._file.truncate(committed_size)
