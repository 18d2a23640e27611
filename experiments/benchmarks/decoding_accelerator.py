r"""Times `lm.generate` on one accelerator, with random bfloat16 weights. It downloads nothing.

    python experiments/benchmarks/decoding_accelerator.py --workload 1b_beam_16 1b_uneven_256 \
        --torch_python=.venv-parity/bin/python

Random weights never choose to stop, so each output is ended at the length that its workload
prescribes. With `--torch_python`, `generate` of transformers decodes the same lengths in batches of
sorted prompts. Each engine has its own process, and only one runs at a time.

A time includes prefill and scheduling, and excludes the first call, which compiles with the
persistent cache turned off. Memory is the peak of the engine's allocator, weights included.
"""

import argparse
import gc
import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import workers
from accelerator_workloads import ARCHITECTURES, WORKLOADS

END_TOKEN = 0
HEADERS = ["Workload", "Engine", "Tokens/s", "Compile, s", "Slot occupancy", "Peak memory, GB"]
PEER_DECODERS = {
    "greedy": {},
    "top_p(0.95)": {"do_sample": True, "top_p": 0.95, "top_k": 0},
    "beam(4)": {"num_beams": 4},
}


def sample_prompts(lengths: np.ndarray, vocab_size: int) -> list[list[int]]:
    random = np.random.default_rng(0)
    return [random.integers(1, vocab_size, length).tolist() for length in lengths]


def create_nlg_jax_engine(options: argparse.Namespace) -> Callable[..., Any]:
    import jax
    import jax.numpy as jnp

    import nlg_jax as nlg
    from nlg_jax.core.spec_parser import parse_spec

    class IdTokenizer(nlg.Tokenizer):
        vocab_size, fingerprint = 0, "ids"

        def encode(self, text: str) -> list[int]:
            return list(map(int, text.split()))

        def decode(self, tokens: Sequence[int]) -> str:
            return " ".join(map(str, tokens))

        def save(self, directory: Path) -> None:
            raise NotImplementedError("The benchmark saves no tokenizer.")

    class EndAt(nlg.Transform):
        """Forces the end token as new token number `length`."""

        length: int

        def apply(self, state: Any, scores: jax.Array, history: nlg.History) -> jax.Array:
            is_last = history.length - history.prompt_length + 1 == self.length
            return jnp.where(is_last & (jnp.arange(len(scores)) != END_TOKEN), -jnp.inf, scores)

    jax.config.update("jax_enable_compilation_cache", False)
    spec = ARCHITECTURES[options.architecture]
    model = nlg.create_model(spec, dtype="bfloat16", attention_backend=options.attention_backend)
    lm = nlg.TextModel(model, IdTokenizer(), 1, (END_TOKEN,), dtype="bfloat16")

    def run_workload(name: str) -> dict[str, Any]:
        workload, device = WORKLOADS[name], jax.local_devices()[0]
        prompt_lengths, lengths = workload.sample_lengths()
        decoder = parse_spec(workload.decoder, nlg.Decoder)
        min_new_tokens: Any = workload.new_tokens
        if workload.num_prompts is not None:
            decoder, min_new_tokens = EndAt(lengths) + decoder, lengths - 1
        prompts = sample_prompts(prompt_lengths, model.vocab_size)
        with tempfile.TemporaryDirectory() as directory:
            stats_file = Path(directory, "stats.json")
            results, seconds = workers.time_call(
                lambda: lm.generate(
                    prompts,
                    decoder,
                    max_new_tokens=workload.new_tokens,
                    min_new_tokens=min_new_tokens,
                    batch_size=workload.batch_size,
                    stats_file=stats_file,
                    progress=False,
                )
            )
            stats = json.loads(stats_file.read_text())
        if [len(result.tokens) for result in results] != lengths.tolist():
            raise RuntimeError(f"{name} did not generate the prescribed numbers of tokens.")
        return stats | {
            "seconds": seconds,
            "peak_bytes": (device.memory_stats() or {}).get("peak_bytes_in_use", 0),
            "engine": f"nlg_jax, {lm.attention_backend}",
            "versions": f"{device.device_kind}, jax {jax.__version__}",
        }

    return run_workload


def create_peer_engine(options: argparse.Namespace) -> Callable[..., Any]:
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**json.loads(options.peer_config))
    with torch.device(options.torch_device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").eval()
    model.generation_config = transformers.GenerationConfig(pad_token_id=END_TOKEN)

    def generate_batch(prompts: list[list[int]], new_tokens: int, decoder: str) -> None:
        width = max(map(len, prompts))
        rows = [[END_TOKEN] * (width - len(prompt)) + prompt for prompt in prompts]
        tokens = torch.tensor(rows, device=model.device)
        output = model.generate(
            tokens,
            attention_mask=tokens != END_TOKEN,
            max_new_tokens=new_tokens,
            cache_implementation="static" if options.compile_peer else None,
            **PEER_DECODERS[decoder],
        ).cpu()
        if output.shape[1] != width + new_tokens:
            raise RuntimeError(f"transformers stopped before {new_tokens} tokens.")

    def run_workload(name: str) -> dict[str, Any]:
        workload = WORKLOADS[name]
        prompt_lengths, lengths = workload.sample_lengths()
        prompts, order = (
            sample_prompts(prompt_lengths, config.vocab_size),
            np.argsort(-prompt_lengths),
        )

        def generate_all() -> None:
            for rows in np.split(
                order, range(workload.batch_size, len(order), workload.batch_size)
            ):
                generate_batch(
                    [prompts[row] for row in rows], int(lengths[rows].max()), workload.decoder
                )

        gc.collect()
        return {
            "seconds": workers.time_call(generate_all)[1],
            "peak_bytes": torch.cuda.max_memory_allocated() if model.device.type == "cuda" else 0,
            "engine": "transformers, " + ("compiled" if options.compile_peer else "eager"),
            "versions": f"transformers {transformers.__version__}, torch {torch.__version__}",
        }

    return run_workload


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)  # A peer's environment may lack absl.
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--attention_backend", default="auto")
    parser.add_argument("--rounds", type=int, default=3, help="After one that compiles.")
    parser.add_argument("--tiny", action="store_true", help="A dry run with a tiny model.")
    parser.add_argument("--torch_python", help="A Python with torch and transformers.")
    parser.add_argument("--torch_device", default="cuda")
    parser.add_argument("--compile_peer", action="store_true", help="With a static cache.")
    for name in ("--architecture", "--peer_config"):  # These make the process a worker.
        parser.add_argument(name, help=argparse.SUPPRESS)
    return parser.parse_args()


def time_workloads(python: str, flags: list[str], names: list[str], rounds: int) -> None:
    """Prints a table row for each of `names`, which one worker runs."""
    worker = workers.Worker(python, __file__, *sys.argv[1:], *flags)
    for name in names:
        first, *runs = (worker(name=name) for _ in range(1 + rounds))
        seconds = [run["seconds"] for run in runs]
        median, token_count = statistics.median(seconds), WORKLOADS[name].sample_lengths()[1].sum()
        speeds = token_count / np.array([median, max(seconds), min(seconds)])
        cells = [
            name,
            f"{first['engine']} ({first['versions']})",
            "{:,.0f} ({:,.0f}–{:,.0f})".format(*speeds),
            f"{max(0, first['seconds'] - median):.0f}",
            f"{first['slot_occupancy']:.0%}" if "slot_occupancy" in first else "",
            f"{runs[-1]['peak_bytes'] / 1e9:.1f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    worker.close()


def main() -> None:
    options = parse_options()
    if options.architecture:
        workers.serve_requests(
            lambda: (create_peer_engine if options.peer_config else create_nlg_jax_engine)(options)
        )
        return
    from nlg_jax.core.spec_parser import parse_spec
    from nlg_jax.models.config import ModelConfig

    print(f"| {' | '.join(HEADERS)} |\n{'| --- ' * len(HEADERS)}|")
    for architecture in dict.fromkeys(WORKLOADS[name].architecture for name in options.workload):
        names = [name for name in options.workload if WORKLOADS[name].architecture == architecture]
        architecture = "tiny" if options.tiny else architecture
        flags = [f"--architecture={architecture}"]
        time_workloads(sys.executable, flags, names, options.rounds)
        if options.torch_python:
            config = parse_spec(ARCHITECTURES[architecture], ModelConfig).to_dict()
            names = [name for name in names if WORKLOADS[name].decoder in PEER_DECODERS]
            flags.append(f"--peer_config={json.dumps(config)}")
            time_workloads(options.torch_python, flags, names, options.rounds)


if __name__ == "__main__":
    main()
