"""Export a timm or Transformers model as an encoder's float32 graph."""

import gc
import logging
import warnings
from pathlib import Path

import onnx_ir
import torch

from histovote.errors import HistovoteError, ModelError, UsageError
from histovote.registry.graphs import read_graph
from histovote.registry.import_settings import Preprocessing
from histovote.runtime.graph_builder import GraphBuilder, rename
from histovote.runtime.threads import cpu_budget
from histovote_train.encoders.conversion import (
    DEFAULT_SIZE,
    FLOAT32_GRAPH,
    FLOAT32_WEIGHTS,
    PRESETS,
    Conversion,
    EncoderOptions,
    check_tiles,
)
from histovote_train.encoders.pytorch import sources
from histovote_train.encoders.pytorch.sources import Features, ModelFiles, TorchNetwork, find_source

OPSET = 20


class _Encoder(torch.nn.Module):
    """A network with the input and the outputs of every encoder."""

    def __init__(self, network: TorchNetwork, steps: Preprocessing) -> None:
        super().__init__()
        self.network, self.bgr = network, steps.bgr
        mean, std = torch.tensor(steps.mean).view(3, 1, 1), torch.tensor(steps.std).view(3, 1, 1)
        self.scale, self.offset = torch.nn.Buffer(1 / (steps.divisor * std)), torch.nn.Buffer(-mean / std)

    def forward(self, tiles: torch.Tensor) -> dict[str, torch.Tensor]:
        pixels = tiles.permute(0, 3, 1, 2).float()
        features = self.network.features((pixels.flip(1) if self.bgr else pixels) * self.scale + self.offset)
        if not features.maps:
            return {"embedding": features.embedding}
        feature_map = _join_maps(features)
        return {"embedding": features.embedding, "pooled": feature_map.mean((1, 2)), "feature_map": feature_map}


def _join_maps(features: Features) -> torch.Tensor:
    """One map whose mean is the embedding, and then each depth's mean and deviation.

    A head that is linear in that mean can so be applied to each place, which gives its evidence map.
    """
    _, height, width, _ = features.maps[-1].shape
    parts = [features.embedding[:, None, None].expand(-1, height, width, -1)]
    for values in features.maps:
        centred = values - values.mean((1, 2), keepdim=True)
        squares = centred * centred
        for part in (values, squares / (squares.mean((1, 2), keepdim=True) + 1e-8).sqrt()):
            if part.shape[1:3] != (height, width):
                part = torch.nn.functional.adaptive_avg_pool2d(part.movedim(3, 1), (height, width)).movedim(1, 3)
            parts.append(part)
    return torch.cat(parts, 3)


def convert_pytorch(text: str, folder: Path, options: EncoderOptions) -> Conversion:
    tiles = check_tiles(options.input_size or DEFAULT_SIZE, options.tiles, with_tissue=True)
    source = find_source(text, options)
    torch.set_num_threads(cpu_budget())
    try:
        network, steps, kind = _load(source, tiles.shape[1], options)
        pixels = torch.tensor(steps.apply(tiles), dtype=torch.float32).permute(0, 3, 1, 2)
        with torch.no_grad():
            embeddings = torch.cat([network.embed(batch) for batch in pixels.split(4)]).numpy()
        if embeddings.ndim != 2:
            raise UsageError("bad_pooling", f"{source.name} gives tokens. Use --pool class, mean or class+mean.")
        _export(_Encoder(network, steps).eval(), torch.from_numpy(tiles[:2]), folder)
    except HistovoteError:
        raise
    except Exception as error:  # These libraries' errors share no narrower base.
        cause = " ".join(str(error.__cause__ or error).split())[:400]
        raise ModelError("conversion_failed", f"Can't convert {source.name}: {cause}") from error
    # PyTorch's caches keep the network, and the checks need its memory.
    for weights in network.parameters():
        weights.data = torch.empty(0)
    gc.collect()
    description = f"{kind}, with the preset for {source.preset.repository}" if source.preset else kind
    return Conversion(source.name, description, source.licence(), tiles, embeddings)


def _load(source: ModelFiles, size: int, options: EncoderOptions) -> tuple[TorchNetwork, Preprocessing, str]:
    """The network, what is done to its pixels, and the name of its architecture."""
    config, preset = source.read_json("config.json"), source.preset
    pooling = options.pooling or (preset.pooling if preset else None)
    if kind := config.get("architecture") or (preset and preset.architecture):
        network, stated = sources.load_timm(source, size, pooling)
    elif kind := config.get("model_type"):
        network, stated = sources.load_transformers(source, pooling, trust_remote_code=options.trust_remote_code)
    else:
        known = ", ".join(name for name, each in PRESETS.items() if each.architecture)
        raise ModelError(
            "bad_source",
            f"{source.folder} has no config.json of a timm or Transformers model. Download that file too. "
            f"For a timm model of these, --preset is enough: {known}.",
        )
    if (steps := options.preprocessing or (preset.preprocessing if preset else stated)) is None:
        raise UsageError(
            "bad_preprocessing",
            f"{source.name} does not say how its training scaled pixels, and a wrong scale would give worse "
            "embeddings without a sign. Give --preset, --preprocess, or --mean and --std.",
        )
    return network.eval(), steps, kind


def _export(encoder: _Encoder, example: torch.Tensor, folder: Path) -> None:
    for library in ("torch.onnx", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        outputs = list(encoder(example[:1]))
        program = torch.onnx.export(
            encoder,
            (example,),
            input_names=["tiles"],
            output_names=[f"output.{name}" for name in outputs],
            dynamic_shapes=({0: "N"},),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    onnx_ir.save(program.model, folder / FLOAT32_GRAPH, external_data=FLOAT32_WEIGHTS)
    # The exporter names inner values after their operators, and one operator is called `embedding`.
    model = read_graph(folder / FLOAT32_GRAPH)
    rename(model, {name: f"inner.{name}" for name in outputs} | {f"output.{name}": name for name in outputs})
    GraphBuilder.read(model).write(folder / FLOAT32_GRAPH)
