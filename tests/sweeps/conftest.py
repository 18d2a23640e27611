import dataclasses

import pytest

from nlg_jax.generation.job import GenerationJob
from nlg_jax.reporting import statistics


@dataclasses.dataclass
class WorkLog:
    """The work that a sweep did, as opposed to reading it from its cache."""

    generation_count: int = 0
    metric_names: list[str] = dataclasses.field(default_factory=list)

    def pop(self):
        """Returns both fields and resets them."""
        work = self.generation_count, self.metric_names
        self.generation_count = 0
        self.metric_names = []
        return work


@pytest.fixture
def work_log(monkeypatch):
    log = WorkLog()
    iterate_batches = GenerationJob.iterate_batches
    estimate_metric = statistics.estimate_metric

    def count_generations(job, **options):
        for batch in iterate_batches(job, **options):
            log.generation_count += len(batch)
            yield batch

    def record_metric(metric, *arguments):
        log.metric_names.append(metric.name)
        return estimate_metric(metric, *arguments)

    monkeypatch.setattr(GenerationJob, "iterate_batches", count_generations)
    monkeypatch.setattr(statistics, "estimate_metric", record_metric)
    return log


@pytest.fixture
def skip_report(monkeypatch):
    """Rendering the figures takes seconds, and tests/reporting covers it."""
    monkeypatch.setattr("nlg_jax.reporting.report.write_report", lambda workdir: None)
