"""Compares n-gram, feed-forward, Transformer and Transformer-XL language models, and templates.

python experiments/language_models.py --train=wiki.train.raw --development=wiki.valid.raw \\
    --test=wiki.test.raw --e2e=trainset.csv,devset.csv,testset_w_refs.csv --workdir=runs/lm

The checkpoints, and the slots that templates delexicalize, are selected on the development data.
The results of each arm are cached: after several processes have run with --arms, a run without
that flag prints all of them.
"""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import runner
from absl import flags
from evaluation_utils import compute_scores, generate_for_examples

import nlg_jax as nlg
from nlg_jax.data.prompts import Example
from nlg_jax.io.atomic_write import open_atomic

E2E = flags.DEFINE_list("e2e", None, "E2E's training, development and test files, for templates.")

CONFIG_GLOBALS = runner.load_config_globals("language_models")
NUM_VALIDATIONS = 8
NUM_VALIDATION_BATCHES = 16
SEGMENTS_PER_PASSAGE = 16
EXTENDED_MEMORY_SEGMENTS = 4
MAX_CONTINUED_PASSAGES = 128
DECODERS = ("greedy", "top_p(0.95)")
DEGENERATION_METRICS = ["seq_rep(4)", "unique_tokens"]
DELEXICALIZED_SLOT_CHOICES = ("name,near", "name,near,food,eatType,area", "*")
TEMPLATE_METRICS = ["bleu(lowercase=True)", "slot_error_rate"]

Passages = list[list[int]]  # The token ids of each passage.
Tables = dict[str, runner.Table]  # By title.


def copy_without_blank_lines(source_path: str, arm: str, split: str) -> str:
    """Copies a split into the workdir. Distributions of WikiText differ in their blank lines."""
    path = runner.get_output_path("text", f"{arm}-{split}.txt")
    with Path(source_path).open(encoding="utf-8-sig") as lines, open_atomic(path) as file:
        file.writelines(filter(str.strip, lines))
    return str(path)


def split_into_passages(tokens: list[int], length: int) -> Passages:
    """Returns passages of one context token and `length` targets. Each token is a target once."""
    if len(tokens) <= length:
        raise nlg.InputError(
            f"--test needs more than {length} tokens at --scale={runner.SCALE.value}, and has "
            f"{len(tokens)}."
        )
    starts = range(0, len(tokens) - length, length)
    return [tokens[start : start + length + 1] for start in starts]


def compute_perplexity_by_position(
    lm: nlg.TextModel, passages: Passages, segment_length: int
) -> dict[str, float]:
    """Computes the perplexity of several ranges of positions.

    Args:
        lm: The model.
        passages: The output of `split_into_passages`.
        segment_length: The segment length of Transformer-XL.

    Returns:
        Perplexities keyed by 1-based position range: all positions, the first segment, the rest of
        the training sequence length, and the positions beyond it.
    """
    scores = lm.score(
        [passage[1:] for passage in passages],
        prompts=[passage[:1] for passage in passages],
        progress=False,
    )
    nll = -np.array([score.log_prob for score in scores], float)
    passage_length = nll.shape[1]
    training_length = segment_length * CONFIG_GLOBALS["SEGMENTS_PER_ROW"]
    spans = [
        (0, passage_length),
        (0, segment_length),
        (segment_length, training_length),
        (training_length, passage_length),
    ]
    return {f"{start + 1}-{end}": float(np.exp(nll[:, start:end].mean())) for start, end in spans}


def compute_degeneration_tables(
    arm: str, lm: nlg.TextModel, passages: Passages, segment_length: int
) -> Tables:
    """Scores the repetition in windows of generated and human continuations.

    The first window ends at the Transformer's context length. A model without a context limit is
    also scored on a window of equal size that ends at twice the training sequence length.

    Args:
        arm: The row label of the model.
        lm: The model.
        passages: The human texts, whose first half segment is the prompt.
        segment_length: The segment length of Transformer-XL.

    Returns:
        One table per window, with the rows "human" and `arm`.
    """
    prompt_length = segment_length // 2
    window_length = 2 * segment_length - prompt_length
    window_starts = [prompt_length]
    if not lm.model.context_length:
        window_starts.append(8 * segment_length - window_length)
    num_new_tokens = window_starts[-1] + window_length - prompt_length

    prompts = [passage[:prompt_length] for passage in passages]
    generated_texts = {}
    for decoder in DECODERS[-1:] if runner.SCALE.value == "smoke" else DECODERS:
        results = lm.generate(
            prompts,
            decoder,
            max_new_tokens=num_new_tokens,
            min_new_tokens=num_new_tokens,
            batch_size=len(prompts),
            progress=False,
        )
        generated_texts[decoder] = [
            prompt + result.tokens for prompt, result in zip(prompts, results, strict=True)
        ]

    def score_window(texts: Passages, start: int) -> dict[str, float]:
        windows = [text[start : start + window_length] for text in texts]
        rows = [{"text": lm.tokenizer.decode(tokens), "tokens": tokens} for tokens in windows]
        return compute_scores(rows, DEGENERATION_METRICS)

    tables = {}
    for start in window_starts:
        human_scores = score_window(passages, start)
        table: runner.Table = {"human": {}, arm: {}}
        for decoder, texts in generated_texts.items():
            for name, value in score_window(texts, start).items():
                table["human"][f"{name}, {decoder}"] = human_scores[name]
                table[arm][f"{name}, {decoder}"] = value
        tables[f"Tokens {start + 1}-{start + window_length}"] = table
    return tables


def measure_language_model(arm: str, config: nlg.TrainConfig) -> dict[str, Any]:
    """Trains an arm and evaluates its best checkpoint on --test.

    Args:
        arm: The name of the arm.
        config: Its config. The data and validation settings are filled in.

    Returns:
        "vocabulary": the fingerprint of the tokenizer, and "tables": the arm's rows by title.
    """
    segment_length = CONFIG_GLOBALS["SCALES"][runner.SCALE.value].segment_length
    test_path = Path(copy_without_blank_lines(runner.TEST.value, arm, "test"))
    config.data.train = copy_without_blank_lines(runner.TRAIN.value, arm, "train")
    if arm != "kneser_ney":  # A count-based model has a single checkpoint.
        development_path = runner.DEVELOPMENT.value
        config.data.validation = copy_without_blank_lines(development_path, arm, "development")
        config.validate_every = max(2, config.steps // NUM_VALIDATIONS)
        config.validation_batches = NUM_VALIDATION_BATCHES
    output_directory = runner.get_output_path(arm)
    best_step = nlg.train(config, output_directory).best_step
    checkpoint = f"{output_directory}@{best_step or 'latest'}"
    lm = nlg.load(checkpoint)

    tokens = lm.encode(test_path.read_text(encoding="utf-8"))
    passages = split_into_passages(tokens, SEGMENTS_PER_PASSAGE * segment_length)
    if runner.SCALE.value == "smoke":
        passages = passages[:2]
    perplexity_table = {arm: compute_perplexity_by_position(lm, passages, segment_length)}
    if best_step:
        perplexity_table[arm]["best step"] = best_step
    if arm == "xl":
        memory_length = EXTENDED_MEMORY_SEGMENTS * segment_length
        extended_lm = nlg.load(f"{checkpoint}@memory={memory_length}")
        perplexity_table[f"{arm}, memory {memory_length}"] = compute_perplexity_by_position(
            extended_lm, passages, segment_length
        )

    stride = max(1, len(passages) // MAX_CONTINUED_PASSAGES)
    continued_passages = passages[::stride][:MAX_CONTINUED_PASSAGES]
    tables = {
        "Test perplexity, by position": perplexity_table,
        **compute_degeneration_tables(arm, lm, continued_passages, segment_length),
    }
    return {"vocabulary": lm.tokenizer.fingerprint, "tables": tables}


def measure_templates(slot_choices: Sequence[str]) -> Tables:
    """Fits one template model per choice of delexicalized slots, on the files of --e2e.

    Args:
        slot_choices: Values of `DataConfig.delexicalise`.

    Returns:
        The development scores of every choice, and the test scores of the one with the best BLEU.
    """
    train_path, development_path, test_path = E2E.value
    development_examples = nlg.read_examples(development_path, "e2e")
    test_examples = nlg.read_examples(test_path, "e2e")
    models = {}
    for index, slots in enumerate(slot_choices):
        data = nlg.DataConfig(train=train_path, task="e2e", delexicalise=slots)
        config = nlg.TrainConfig(architecture="template", data=data)
        models[slots] = runner.train_model(config, f"template-{index}")

    def evaluate(slots: str, examples: Sequence[Example]) -> dict[str, float]:
        results = generate_for_examples(models[slots], examples, "greedy", max_new_tokens=256)
        return compute_scores(results, TEMPLATE_METRICS)

    development_table = {slots: evaluate(slots, development_examples) for slots in models}
    best_slots = max(development_table, key=lambda slots: development_table[slots]["bleu"])
    test_table = {best_slots: evaluate(best_slots, test_examples)}
    return {
        "Templates on E2E's development set, by hidden slots": development_table,
        "Templates on E2E's test set, for the best BLEU above": test_table,
    }


def main() -> None:
    available_arms = list(CONFIG_GLOBALS["ARMS"])
    if E2E.value or runner.ARMS.value:  # By default, templates run only if they have data.
        available_arms.append("template")
    arms = runner.select_arms(available_arms)
    if "template" in arms and len(E2E.value or ()) != 3:
        raise nlg.InputError("The arm template needs --e2e=TRAIN,DEVELOPMENT,TEST.")

    tables: Tables = collections.defaultdict(dict)
    input_files = [runner.TRAIN.value, runner.DEVELOPMENT.value, runner.TEST.value]
    vocabularies = set()
    for arm in arms:
        if arm == "template":
            continue
        config = runner.load_config("language_models", arm)
        if runner.STEPS.value and arm != "kneser_ney":
            config.steps = runner.STEPS.value
            config.warmup_steps = runner.STEPS.value // 16
        results = runner.call_cached(
            "measure_language_model", measure_language_model, arm, config, input_files=input_files
        )
        vocabularies.add(results["vocabulary"])
        for title, rows in results["tables"].items():
            tables[title] |= rows
    if len(vocabularies) > 1:
        raise nlg.InputError("The arms have different vocabularies. Rerun with a new --workdir.")

    if "template" in arms:
        slot_choices = DELEXICALIZED_SLOT_CHOICES
        if runner.SCALE.value == "smoke":
            slot_choices = slot_choices[-1:]
        tables |= runner.call_cached(
            "measure_templates", measure_templates, slot_choices, input_files=E2E.value
        )
    runner.report_tables(tables)


if __name__ == "__main__":
    runner.run(
        main,
        required_flags=[runner.TRAIN, runner.DEVELOPMENT, runner.TEST],
        optional_flags=[E2E, runner.STEPS, runner.ARMS],
    )
