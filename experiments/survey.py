"""Compares remedies for degeneration: three training objectives, each under ten decoders.

python experiments/survey.py --train=train.txt --texts=wiki.test.raw --workdir=runs/wiki
"""

import dataclasses

import runner
from evaluation_utils import create_prompts, read_texts, run_sweep, save_figure
from fine_tuning_utils import CONTROL, fine_tune, load_fine_tuning_config
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

import nlg_jax as nlg

ARM_MARKERS = {CONTROL: "o", "unlikelihood": "s", "simctg": "^"}


def run_survey() -> str:
    """Trains the arms, runs the sweep, saves its figure and returns its Markdown table."""
    config = runner.load_config("survey")
    read_texts()  # Reports an invalid --texts before training starts.
    config.models = [fine_tune_arm(arm) for arm in ARM_MARKERS]
    config.baseline = CONTROL
    if runner.SCALE.value != "smoke":
        config.decoders = [*config.decoders, nlg.contrastive_decoding(train_amateur())]
    count, prompt_length = runner.select_by_scale(smoke=(4, 32), cpu=(100, 16), paper=(1300, 32))
    prompts = create_prompts(
        config.models[0],
        count,
        prompt_length=prompt_length,
        min_reference_length=config.max_new_tokens,
    )
    results = run_sweep("survey", config, prompts)
    save_figure(plot_perplexity_against_diversity(results), "survey")
    return results.table().markdown()


def fine_tune_arm(arm: str) -> nlg.TextModel:
    """Trains with the arm's objective, and with SimCTG's config for all other settings."""
    config = load_fine_tuning_config("simctg")
    if arm != CONTROL:
        config.objective = runner.load_config(arm).objective
    return dataclasses.replace(fine_tune(config, arm), name=arm)


def train_amateur() -> str:
    """Fits a trigram model and returns its path. No pretrained GPT-2 is smaller than distilgpt2."""
    config = nlg.TrainConfig(
        architecture="kneser_ney(order=3)",
        tokenizer=runner.load_config("simctg").model,
        data=nlg.DataConfig(train=runner.TRAIN.value),
    )
    output_directory = runner.get_output_path("trigrams")
    nlg.train(config, output_directory)
    return str(output_directory)


def plot_perplexity_against_diversity(results: nlg.Results) -> Figure:
    """Plots each row with its confidence intervals: a color per decoder, a marker per arm."""
    figure = Figure(figsize=(9, 4.4), layout="constrained")
    axes = figure.subplots()
    decoders = dict.fromkeys(row.decoder for row in results.rows if row.decoder != "human")
    colors = {decoder: f"C{index}" for index, decoder in enumerate(decoders)} | {"human": "black"}
    for row in results.rows:
        diversity = row.cells["diversity"]
        perplexity = row.cells["generation_perplexity"]
        color = colors[row.decoder]
        marker = "*" if row.decoder == "human" else ARM_MARKERS[row.model]
        line_style = {"color": color, "linewidth": 0.6}
        axes.plot([diversity.low, diversity.high], [perplexity.value] * 2, **line_style)
        axes.plot([diversity.value] * 2, [perplexity.low, perplexity.high], **line_style)
        axes.plot(diversity.value, perplexity.value, marker, color=color)
    axes.set(xlabel="diversity, %", ylabel="perplexity of the text", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    decoder_handles = [
        Line2D([], [], color=color, linewidth=4, label=decoder.split("(")[0])
        for decoder, color in colors.items()
    ]
    arm_handles = [
        Line2D([], [], color="gray", linestyle="", marker=marker, label=arm)
        for arm, marker in ARM_MARKERS.items()
    ]
    figure.legend(handles=decoder_handles + arm_handles, loc="outside right upper", frameon=False)
    return figure


def main() -> None:
    runner.report_parts(survey=run_survey)


if __name__ == "__main__":
    runner.run(
        main,
        required_flags=[runner.TRAIN, runner.TEXTS],
        optional_flags=[runner.STEPS, runner.PARTS],
    )
