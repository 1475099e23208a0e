"""Greedy decoding with a KV cache: SmolLM2-135M-Instruct, fused and unfused."""

import warnings
from functools import partial
from pathlib import Path

import numpy as np
import transformers

import ortlab
from benchmarks.common import Feeds, format_speedup, print_table
from benchmarks.fusion import create_baseline_session, fuse_quietly
from benchmarks.model_zoo import CACHE_DIRECTORY
from benchmarks.models import measure_runs

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Explain in a few sentences why the sky is blue."
TOKEN_COUNT = 32


def export_decoder(path: Path, config: transformers.PretrainedConfig) -> None:
    import torch

    class Decoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            factory = transformers.AutoModelForCausalLM
            self.model = factory.from_pretrained(REPOSITORY, dtype=torch.float32)

        def forward(self, ids: torch.Tensor, past: list[torch.Tensor]) -> list[torch.Tensor]:
            cache = transformers.DynamicCache()
            for layer in range(config.num_hidden_layers):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            logits = self.model(ids, past_key_values=cache, logits_to_keep=1).logits
            return [logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))]

    past = [torch.from_numpy(x) for x in create_cache(config, 5)]
    shapes = {1: torch.export.Dim.DYNAMIC}, [{2: torch.export.Dim("past")}] * len(past)
    with warnings.catch_warnings(action="ignore"):
        arguments = Decoder().eval(), (torch.ones(1, 3, dtype=torch.int64), past)
        program = torch.onnx.export(*arguments, dynamic_shapes=shapes, verbose=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    program.save(path, external_data=False)


def create_cache(config: transformers.PretrainedConfig, length: int) -> list[np.ndarray]:
    shape = 1, config.num_key_value_heads, length, config.head_dim
    return [np.zeros(shape, np.float32) for _ in range(2 * config.num_hidden_layers)]


def generate_tokens(session, prompt: list[int], cache: list[np.ndarray]) -> tuple[list[int], Feeds]:
    """Return the new tokens, and the feeds of the last step."""
    names, ids, tokens = [value.name for value in session.get_inputs()], prompt, []
    for _ in range(TOKEN_COUNT):
        feeds = dict(zip(names, [np.array([ids]), *cache], strict=True))
        logits, *cache = session.run(None, feeds)
        tokens += (ids := [int(logits.argmax())])
    return tokens, feeds


if __name__ == "__main__":
    model_config = transformers.AutoConfig.from_pretrained(REPOSITORY)
    if not (model_path := CACHE_DIRECTORY / "SmolLM2.onnx").exists():
        export_decoder(model_path, model_config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    messages = [{"role": "user", "content": PROMPT}]
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    start = tokenizer.encode(chat), create_cache(model_config, 0)
    baseline = create_baseline_session(model_path)
    expected, step_feeds = generate_tokens(baseline, *start)
    fused = ortlab.Session(fuse_quietly(model_path, step_feeds))
    if generate_tokens(fused, *start)[0] != expected:
        raise AssertionError("the fused model generates another text")
    sessions = {"fused": fused, "original": baseline}
    seconds = measure_runs({key: partial(x.run, None, step_feeds) for key, x in sessions.items()})
    row = ["One decoding step", *format_speedup(*seconds.values())]
    print_table(["Case", "Fused", "Original", "Speedup"], [row])
    print(repr(tokenizer.decode(expected)))
