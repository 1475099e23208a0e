"""The models of the whole-model benchmark, each with feeds of two sizes.

Three are downloaded as ONNX files. The others are exported from `transformers` with static shapes,
and cached. Run as `python -m benchmarks.model_zoo [name ...]` to fill the cache.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from benchmarks.common import MODELS, Feeds, make_minilm_feeds
from tests.support import download_model

CACHE_DIRECTORY = platformdirs.user_cache_path("ortlab-benchmarks")

Shape = tuple[int, ...]
# The shape of the first input: the main size, then a second one.
INPUT_SHAPES: dict[str, tuple[Shape, Shape]] = {
    "MiniLM": ((8, 256), (1, 37)),
    "Piper": ((1, 128), (1, 45)),
    "Kokoro": ((1, 40), (1, 15)),
    "Whisper": ((1, 80, 3000), (2, 80, 3000)),
    "DINOv2": ((1, 3, 224, 224), (2, 3, 154, 154)),
    "ResNet": ((1, 3, 224, 224), (2, 3, 160, 192)),
    "ConvNeXt": ((1, 3, 224, 224), (2, 3, 160, 192)),
    "Swin": ((1, 3, 224, 224), (2, 3, 224, 224)),
    "Llama": ((1, 512), (2, 75)),
    "GPT-2": ((1, 256), (2, 50)),
    "MobileNet": ((1, 3, 224, 224), (2, 3, 160, 192)),
    "Wav2Vec2": ((1, 48000), (1, 20000)),
}
MAIN_MODELS = list(INPUT_SHAPES)[:9]
_TEXT_MODELS = ("MiniLM", "Piper", "Kokoro", "Llama", "GPT-2")


def _create_module(name: str) -> Any:
    import transformers as tf

    llama = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 6}
    llama |= {"num_attention_heads": 9, "num_key_value_heads": 3, "use_cache": False}
    convnext = {"hidden_sizes": [80, 160, 320, 640], "depths": [2, 2, 8, 2]}
    factories: dict[str, Callable[[], Any]] = {
        "Whisper": lambda: tf.WhisperModel.from_pretrained("openai/whisper-tiny").encoder,
        "DINOv2": lambda: tf.AutoModel.from_pretrained("facebook/dinov2-small"),
        "ResNet": lambda: tf.ResNetModel(tf.ResNetConfig()),
        "ConvNeXt": lambda: tf.ConvNextV2Model(tf.ConvNextV2Config(**convnext)),
        "Swin": lambda: tf.SwinModel(tf.SwinConfig(attn_implementation="eager")),  # SDPA fails.
        "Llama": lambda: tf.LlamaModel(tf.LlamaConfig(**llama)),
        "GPT-2": lambda: tf.AutoModel.from_pretrained("distilbert/distilgpt2", use_cache=False),
        "MobileNet": lambda: tf.MobileNetV2Model(tf.MobileNetV2Config()),
        "Wav2Vec2": lambda: tf.Wav2Vec2Model.from_pretrained("facebook/wav2vec2-base-960h"),
    }
    return factories[name]().eval()


def _export_model(name: str, x: np.ndarray, path: Path) -> None:
    import torch

    class LastHiddenState(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = _create_module(name)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.model(x).last_hidden_state

    torch.manual_seed(0)
    module = LastHiddenState().eval()
    with torch.no_grad():
        for parameter in module.parameters():
            if not parameter.any():  # The exporter would delete a bias of zeros.
                parameter.normal_(0, 0.02)
    program = torch.onnx.export(module, (torch.from_numpy(x),), verbose=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    program.save(partial_path := path.with_suffix(".partial.onnx"), external_data=False)
    partial_path.rename(path)


def load_model(name: str, size_index: int = 0) -> tuple[str, Feeds]:
    """Return the path of the model, and its feeds of the size `size_index`."""
    random, shape = np.random.default_rng(0), INPUT_SHAPES[name][size_index]
    if name == "Kokoro":
        style, ids = random.normal(0, 0.1, (1, 256)).astype("f4"), random.integers(1, 100, shape)
        feeds = {"input_ids": ids, "style": style, "speed": np.ones(1, "f4")}
        return download_model(*MODELS[name]), feeds
    is_text = name in _TEXT_MODELS
    x = random.integers(1, 100, shape) if is_text else random.standard_normal(shape, "f4")
    if name == "Piper":  # No noise, so that the output length is the same in every run.
        scales = np.array([0, 1, 0], "f4")
        feeds = {"input": x, "input_lengths": np.array(shape[1:]), "scales": scales}
        return download_model(*MODELS[name]), feeds
    if name == "MiniLM":
        return download_model(*MODELS[name]), make_minilm_feeds(x)
    path = CACHE_DIRECTORY / f"{name}-{'x'.join(map(str, shape))}.onnx"
    if not path.exists():
        _export_model(name, x, path)
    return str(path), {"x": x}


if __name__ == "__main__":
    for model_name in sys.argv[1:] or MAIN_MODELS:
        print(load_model(model_name)[0], flush=True)
