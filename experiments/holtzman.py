"""Holtzman et al. (2020): maximization repeats, and nucleus sampling is closest to human text.

python experiments/holtzman.py --texts=greedy_result.json --workdir=runs/holtzman
"""

import numpy as np
import runner
from evaluation_utils import PromptRow, create_prompts, run_sweep, save_figure
from matplotlib.figure import Figure

import nlg_jax as nlg

UNICORN_PROMPT = (  # From Radford et al. (2019).
    "In a shocking finding, scientist discovered a herd of unicorns living in a remote, "
    "previously unexplored valley, in the Andes Mountains. Even more surprising to the "
    "researchers was the fact that the unicorns spoke perfect English."
)


def compare_decoders() -> str:
    """Returns the paper's Table 1 in Markdown, without its beam search rows."""
    config = runner.load_config("holtzman")
    prompts = _create_prompts(config, runner.select_by_scale(smoke=4, cpu=100, paper=5000))
    return run_sweep("table", config, prompts).table().markdown()


def continue_unicorn_prompt() -> str:
    """Returns the beam search and pure sampling continuations of `UNICORN_PROMPT` in Markdown."""
    config = runner.load_config("holtzman")
    beam_spec = _format_beam_spec(runner.select_by_scale(smoke=2, cpu=32, paper=32))
    # Without `min_length`, the best hypothesis of GPT-2 small is the end token alone.
    decoders = [f"min_length({config.max_new_tokens}) + {beam_spec}", "sample"]
    texts = runner.call_cached(
        "_continue_unicorns",
        _generate_unicorn_texts,
        config.models[0],
        decoders,
        config.max_new_tokens,
    )
    return "".join(f"`{decoder}`\n\n```\n{text}\n```\n\n" for decoder, text in texts.items())


def compare_beam_searches() -> str:
    """Returns the two beam search rows of Table 1, which cost 16 times as much as the others."""
    config = runner.load_config("holtzman")
    beam_width = runner.select_by_scale(smoke=2, cpu=16, paper=16)
    config.decoders = [_format_beam_spec(beam_width), f"stochastic_beam({beam_width}, n_best=1)"]
    prompts = _create_prompts(config, runner.select_by_scale(smoke=4, cpu=12, paper=5000))
    results = run_sweep("beams", config, prompts)
    save_figure(_plot_token_probabilities(results), "probability")
    return results.table().markdown()


def _create_prompts(config: nlg.SweepConfig, count: int) -> list[PromptRow]:
    return create_prompts(config.models[0], count, prompt_length=40, min_reference_length=1)


def _format_beam_spec(beam_width: int) -> str:
    """The authors rank hypotheses by the sum of log-probabilities, without a length penalty."""
    return f"beam({beam_width}, length_penalty=0)"


def _generate_unicorn_texts(model: str, decoders: list[str], max_new_tokens: int) -> dict[str, str]:
    lm = nlg.load(model)
    return {
        decoder: lm.generate(UNICORN_PROMPT, decoder, max_new_tokens=max_new_tokens)[0].text
        for decoder in decoders
    }


def _plot_token_probabilities(results: nlg.Results) -> Figure:
    """Plots token probability by position, as in the paper's Figure 2.

    Args:
        results: A sweep whose rows are human text, beam search and stochastic beam search.

    Returns:
        A figure with one example on the left and the mean over texts on the right. The example is
        the first prompt for which the shorter of the human and beam search texts is longest.
    """
    figure = Figure(figsize=(9, 3), layout="constrained")
    example_axes, mean_axes = figure.subplots(1, 2, sharey=True)
    colors = ("C1", "C0", "C2")
    probabilities = [
        [np.exp(trace.log_probs) for trace in results.read_token_traces(row)]
        for row in results.rows
    ]
    human_texts, beam_texts, _ = probabilities
    example_index = np.argmax(
        [min(len(human), len(beam)) for human, beam in zip(human_texts, beam_texts, strict=True)]
    )
    example_axes.plot(human_texts[example_index], color=colors[0], linewidth=1)
    example_axes.plot(beam_texts[example_index], color=colors[1], linewidth=1)
    for row, texts, color in zip(results.rows, probabilities, colors, strict=True):
        means = [
            np.mean([text[position] for text in texts if position < len(text)])
            for position in range(max(map(len, texts)))
        ]
        mean_axes.plot(means, color=color, linewidth=1, label=row.decoder)
    example_axes.set(title="One prompt", xlabel="position", ylabel="probability of the token")
    mean_axes.set(title="Mean over the texts that reach it", xlabel="position")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def main() -> None:
    runner.report_parts(
        table=compare_decoders, unicorns=continue_unicorn_prompt, beams=compare_beam_searches
    )


if __name__ == "__main__":
    runner.run(main, required_flags=[runner.TEXTS], optional_flags=[runner.PARTS])
