"""Contrastive search (Su and Collier, 2023) and contrastive decoding (Li et al., 2023).

python experiments/contrastive.py --texts=wiki.test.raw --released=DIRECTORY \\
    --workdir=runs/contrastive
"""

import os
from pathlib import Path

import runner
from absl import flags
from evaluation_utils import create_prompts, format_estimate, format_metric, run_sweep

import nlg_jax as nlg
from nlg_jax.data.records import read_records
from nlg_jax.metrics.tally import PERCENT_RATE

RELEASED = flags.DEFINE_string(
    "released",
    None,
    "The directory with Su and Collier's greedy_result.json and contrastive_result.json.",
)

GPT2_LARGE = "openai-community/gpt2-large"
GPT2_MODELS = ["openai-community/gpt2", "openai-community/gpt2-medium", GPT2_LARGE]
SMOKE_MODEL = "distilbert/distilgpt2"
RELEASED_DECODERS = {"greedy": "greedy", "contrastive": "contrastive_search(k=5, alpha=0.6)"}
PROMPTS_PER_CACHE_FILE = 20


def compare_isotropy() -> str:
    """Returns a Markdown table of the isotropy of each GPT-2 size."""
    models = runner.select_by_scale(smoke=[SMOKE_MODEL], cpu=GPT2_MODELS, paper=GPT2_MODELS)
    count = runner.select_by_scale(smoke=4, cpu=100, paper=1500)
    passages = create_prompts(models[0], count, prompt_length=32, min_reference_length=1)
    texts = [passage["prompt"] + passage["references"][0] for passage in passages]
    rows = [
        [model, runner.call_cached("_isotropy", _format_isotropy, model, texts)] for model in models
    ]
    return runner.format_markdown_table(["model", "isotropy"], rows)


def compare_with_released_texts() -> str:
    """Returns a Markdown table of how closely the generated texts match the authors' outputs."""
    model, count, max_new_tokens = runner.select_by_scale(
        smoke=(SMOKE_MODEL, 2, 8), cpu=(GPT2_LARGE, 20, 200), paper=(GPT2_LARGE, 1000, 200)
    )
    rows = []
    for name, decoder in RELEASED_DECODERS.items():
        path = Path(RELEASED.value, f"{name}_result.json")
        records = list(read_records(path, required=["prefix_text", "generated_result"]))[:count]
        prompts = [record.get_text("prefix_text") for record in records]
        released = [record.fields["generated_result"]["0"] for record in records]
        generated = []
        for start in range(0, len(prompts), PROMPTS_PER_CACHE_FILE):
            batch = prompts[start : start + PROMPTS_PER_CACHE_FILE]
            generated += runner.call_cached(
                "_texts", _generate_texts, model, decoder, batch, max_new_tokens
            )
        overlaps = list(map(_compute_prefix_overlap, generated, released, strict=True))
        rows.append(
            [
                decoder,
                f"{overlaps.count(1)} of {len(overlaps)}",
                format_estimate(nlg.Tally.mean(overlaps, scale=100), PERCENT_RATE, digits=0),
                _format_diversity(generated),
                _format_diversity(released),
            ]
        )
    header = ["decoder", "equal texts", "shared start, %", "diversity, %", "released diversity, %"]
    return runner.format_markdown_table(header, rows)


def compare_decoders() -> str:
    """Runs the sweep of `configs/contrastive.py` and returns its Markdown table."""
    config = runner.load_config("contrastive")
    count, min_length = runner.select_by_scale(smoke=(4, 8), cpu=(100, 128), paper=(1300, 128))
    prompts = create_prompts(
        config.models[0], count, prompt_length=32, min_reference_length=min_length
    )
    return run_sweep("table", config, prompts).table().markdown()


def _format_isotropy(model: str, texts: list[str]) -> str:
    return format_metric(texts, "isotropy", digits=3, model=model)


def _format_diversity(texts: list[str]) -> str:
    return format_metric(texts, "diversity(convention='simctg')", digits=1)


def _generate_texts(model: str, decoder: str, prompts: list[str], max_new_tokens: int) -> list[str]:
    results = nlg.load(model).generate(prompts, decoder, max_new_tokens=max_new_tokens)
    return [result.text for result in results]


def _compute_prefix_overlap(generated: str, released: str) -> float:
    """Returns the length of the common prefix as a fraction of the longer text.

    Spaces are ignored, because the authors' tokenizer drops some of them.
    """
    texts = [generated.replace(" ", ""), released.replace(" ", "")]
    max_length = max(map(len, texts))
    return len(os.path.commonprefix(texts)) / max_length if max_length else 1  # noqa: RUF071


def main() -> None:
    runner.report_parts(
        isotropy=compare_isotropy, released=compare_with_released_texts, table=compare_decoders
    )


if __name__ == "__main__":
    runner.run(main, required_flags=[runner.TEXTS, RELEASED], optional_flags=[runner.PARTS])
