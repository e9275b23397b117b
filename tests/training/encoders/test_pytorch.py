"""timm and Transformers models as sources, on small random networks. Skipped without the `encoders` extra."""

import json

import numpy as np
import pytest

pytest.importorskip("histovote_train.encoders.pytorch", reason="the `encoders` extra is not installed")

import huggingface_hub
import timm
import torch
import transformers
from click.testing import CliRunner
from huggingface_hub.errors import GatedRepoError

from histovote.cli.main import main
from histovote.errors import HistovoteError
from histovote.registry import Registry
from histovote.registry.encoder import lowest_cosine
from histovote.runtime.cpu import CpuGraph
from histovote_train.encoders.add import add_encoder
from histovote_train.encoders.conversion import PRESETS, EncoderOptions, preset_for_folder
from histovote_train.encoders.pytorch.sources import TimmNetwork
from tests.synthetic import make_tile, make_tiles, write_dataset

TILES = make_tiles(1, size=224, seed=7)[0]
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BIOPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
LUNIT = (0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464)
HALF = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)

SMALL = {"embed_dim": 48, "depth": 1, "num_heads": 2}
SMALL_CONFIG = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
SCALED = {"init_values": 1e-5}
SWIGLU = SCALED | {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}

# As each publisher's instructions have it: the network, its pixels, and where the patches start if their mean is used.
TIMM_PRESETS = {
    "uni": ("vit_large_patch16_224", SCALED, IMAGENET, None),
    "uni2": (
        "vit_giant_patch14_224",
        SWIGLU | {"mlp_ratio": 2.66667 * 2, "no_embed_class": True, "reg_tokens": 8},
        IMAGENET,
        None,
    ),
    "virchow2": ("vit_huge_patch14_224", SWIGLU | {"mlp_ratio": 5.3375, "reg_tokens": 4}, IMAGENET, 5),
    "h-optimus-0": ("vit_giant_patch14_reg4_dinov2", SCALED, BIOPTIMUS, None),
    "h0-mini": ("vit_base_patch14_reg4_dinov2", SWIGLU | {"mlp_ratio": 5.33334}, BIOPTIMUS, None),
    "lunit-dino": ("vit_small_patch16_224", {}, LUNIT, None),
    "lunit-dino-8": ("vit_small_patch8_224", {}, LUNIT, None),
}
TRANSFORMERS_PRESETS = {
    "phikon": ("vit", {"intermediate_size": 96}, IMAGENET, None),
    "phikon-v2": ("dinov2", {"patch_size": 16}, IMAGENET, None),
    "midnight": ("dinov2", {"image_size": 518, "use_swiglu_ffn": True}, HALF, 1),
}


def randomised(model):
    """With weights large enough that each layer shows in the embedding."""
    torch.manual_seed(0)
    for weights in model.parameters():
        weights.requires_grad_(False).normal_(0, 0.5 if weights.ndim < 2 else weights[0].numel() ** -0.5)
    return model.eval()


def pixels(mean, std):
    return torch.tensor((TILES / 255 - mean) / std, dtype=torch.float32).permute(0, 3, 1, 2)


def pooled(tokens, first_patch):
    return tokens[:, 0] if first_patch is None else torch.cat([tokens[:, 0], tokens[:, first_patch:].mean(1)], 1)


def save_timm(folder, architecture, arguments):
    """Its configuration lacks the arguments, and has a wrong mean, as some on the hub do."""
    model = randomised(timm.create_model(architecture, img_size=224, num_classes=0, **SMALL, **arguments))
    folder.mkdir()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    config = {"architecture": architecture, "model_args": SMALL, "pretrained_cfg": {"mean": [0] * 3, "std": [1] * 3}}
    (folder / "config.json").write_text(json.dumps(config))
    return model


def save_transformers(folder, kind, settings):
    model = randomised(transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings)))
    model.save_pretrained(folder)
    return model


def state_pixels(folder, mean, std):
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": mean, "image_std": std}))


def assert_embeds_as(tmp_path, folder, expected):
    encoder = add_encoder(Registry(tmp_path / "registry"), str(folder), "added")
    found = CpuGraph(encoder.graph("float32")).run(TILES)
    np.testing.assert_allclose(found["embedding"], expected, atol=1e-4 * float(expected.abs().max()))
    np.testing.assert_allclose(found["feature_map"].mean((1, 2)), found["pooled"], atol=1e-3, rtol=1e-3)
    for precision in encoder.record.graphs:
        assert lowest_cosine(CpuGraph(encoder.graph(precision)).run(TILES)["embedding"], found["embedding"]) > 0.999
    for file in encoder.folder.iterdir():
        assert str(tmp_path).encode() not in file.read_bytes() and b"site-packages" not in file.read_bytes()
    return encoder.record


@pytest.mark.parametrize("name", PRESETS)
def test_each_preset_gives_its_publishers_embedding(tmp_path, name):
    folder = tmp_path / PRESETS[name].repository.split("/")[1]
    kind, arguments, scaling, first_patch = (TIMM_PRESETS | TRANSFORMERS_PRESETS)[name]
    if name in TIMM_PRESETS:
        tokens = save_timm(folder, kind, arguments).forward_features(pixels(*scaling))
    else:
        tokens = save_transformers(folder, kind, SMALL_CONFIG | arguments)(pixels(*scaling)).last_hidden_state
    record = assert_embeds_as(tmp_path, folder, pooled(tokens, first_patch))
    assert set(record.graphs) == {"float32", "float16", "int8"} and record.licence == PRESETS[name].licence


@pytest.mark.parametrize(
    ("name", "millions"), [("uni", 303), ("uni2", 681), ("virchow2", 631), ("h-optimus-0", 1135), ("h0-mini", 86)]
)
def test_presets_have_their_published_sizes(name, millions):
    arguments = dict(PRESETS[name].arguments)
    if "mlp_layer" in arguments:
        arguments["mlp_layer"] = getattr(timm.layers, arguments["mlp_layer"])
    with torch.device("meta"):
        model = timm.create_model(PRESETS[name].architecture, img_size=224, num_classes=0, **arguments)
    assert round(sum(weights.numel() for weights in model.parameters()) / 1e6) == millions


def test_a_timm_cnn_loses_its_classifier(tmp_path):
    model = randomised(timm.create_model("test_resnet"))
    timm.models._hub.save_for_hf(model, tmp_path / "cnn", safe_serialization=True)
    (tmp_path / "cnn" / "README.md").write_text("---\r\ntags: []\r\nlicense: apache-2.0\r\n---\r\nlicense: none")
    scaling = model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
    expected = model.forward_head(model.forward_features(pixels(*scaling)), pre_logits=True)
    record = assert_embeds_as(tmp_path, tmp_path / "cnn", expected)
    assert (list(record.graphs), record.licence, record.source) == (["float32"], "apache-2.0", "cnn")


@pytest.mark.parametrize(
    "architecture",
    ["test_efficientnet", "test_convnext", "test_vit3", "mobilenetv3_small_050", "swin_tiny_patch4_window7_224"],
)
def test_other_timm_families_give_their_own_embedding_and_square_maps(architecture):
    small = {"embed_dim": 24, "depths": (1, 1, 1, 1)} if "swin" in architecture else {}
    model = timm.create_model(architecture, num_classes=0, **small).eval().requires_grad_(False)
    batch = torch.rand(2, *model.pretrained_cfg["input_size"])
    features = TimmNetwork(model, None).features(batch)
    torch.testing.assert_close(features.embedding, model(batch))
    assert features.maps and all(values.shape[1] == values.shape[2] for values in features.maps)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("resnet", {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}),
        ("swin", {"embed_dim": 12, "depths": [1, 1], "num_heads": [1, 2]}),
        ("siglip_vision_model", SMALL_CONFIG | {"intermediate_size": 96}),
    ],
)
def test_other_transformers_families_give_their_pooler_output(tmp_path, kind, settings):
    model = save_transformers(tmp_path / "net", kind, settings)
    state_pixels(tmp_path / "net", *HALF)
    assert_embeds_as(tmp_path, tmp_path / "net", model(pixels(*HALF)).pooler_output.flatten(1))


def test_clip_gives_its_projected_image_embedding(tmp_path):
    tower = SMALL_CONFIG | {"intermediate_size": 96}
    model = save_transformers(tmp_path / "plip", "clip", {"vision_config": tower, "text_config": tower})
    state_pixels(tmp_path / "plip", *LUNIT)
    assert_embeds_as(tmp_path, tmp_path / "plip", model.get_image_features(pixels(*LUNIT)).pooler_output)


def test_a_model_trained_on_an_added_transformer_has_evidence_maps(tmp_path):
    save_transformers(tmp_path / "net", "dinov2_with_registers", SMALL_CONFIG | {"num_hidden_layers": 2})
    state_pixels(tmp_path / "net", *IMAGENET)
    data = write_dataset(tmp_path / "tiles", 12)
    for words in (
        ["encoders", "add", tmp_path / "net", "--name", "net", "--input-size", 64, "--tiles", data],
        ["train", data, "--name", "lab", "--encoder", "net"],
        ["encoders", "remove", "net"],
    ):
        result = CliRunner().invoke(main, [*map(str, words), "--registry", tmp_path / "registry"])
        assert result.exit_code == 0, result.output
    model = Registry(tmp_path / "registry").load("lab")
    assert "class_maps" in model.engine.run(make_tile()[None], None, ["class_maps"])[0]


def refusal(tmp_path, source, **options):
    registry = Registry(tmp_path / "registry")
    with pytest.raises(HistovoteError) as caught:
        add_encoder(registry, str(source), "added", EncoderOptions(**options))
    assert "added" not in registry.encoders.names()
    return caught.value


def test_weights_that_the_network_would_ignore_are_refused(tmp_path):
    save_timm(tmp_path / "weights", "vit_large_patch16_224", SCALED)
    error = refusal(tmp_path, tmp_path / "weights")
    assert error.code == "weights_differ" and "ls1.gamma" in error.message and "--preset" in error.message


def test_missing_weights_and_an_unknown_mean_are_refused(tmp_path):
    save_transformers(folder := tmp_path / "net", "dinov2", SMALL_CONFIG)
    assert refusal(tmp_path, folder).code == "bad_preprocessing"
    config = json.loads((folder / "config.json").read_text())
    deeper = {key: value for key, value in config.items() if not key.startswith(("out_", "stage_"))}
    (folder / "config.json").write_text(json.dumps(deeper | {"num_hidden_layers": 2}))
    assert refusal(tmp_path, folder, preset="phikon-v2").code == "weights_differ"


def test_a_models_own_code_is_not_run_unasked(tmp_path):
    save_transformers(folder := tmp_path / "net", "dinov2", SMALL_CONFIG)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoModel": "own.Net"}}
    (folder / "config.json").write_text(json.dumps(config))
    assert "--trust-remote-code" in refusal(tmp_path, folder).message
    assert not (tmp_path / "ran").exists()


def test_a_graph_that_differs_from_its_source_is_not_kept(tmp_path, monkeypatch):
    save_timm(tmp_path / "net", "vit_small_patch16_224", {})
    monkeypatch.setattr(TimmNetwork, "embed", lambda network, batch: network.model(batch.flip(1)))
    assert refusal(tmp_path, tmp_path / "net").code == "conversion_differs"


@pytest.mark.parametrize("source", ["uni2", "hf-hub:mahmoodlab/uni2-h", "https://huggingface.co/MahmoodLab/UNI2-h"])
def test_a_gated_model_says_how_to_get_access(tmp_path, monkeypatch, source):
    def refuse(*_):
        raise GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    error = refusal(tmp_path, source)
    assert error.code == "gated_model"
    assert "huggingface.co/MahmoodLab/UNI2-h" in error.message and "hf auth login" in error.message


def test_a_folder_in_the_hubs_cache_gets_its_preset(tmp_path):
    assert preset_for_folder(tmp_path / "models--paige-ai--Virchow2" / "snapshots" / "0a1b") is PRESETS["virchow2"]
    assert preset_for_folder(tmp_path / "models--someone--Virchow2" / "snapshots" / "0a1b") is None
