"""format_2/ is a registry with an added encoder, and a head on it that `train` published. It must always open."""

from pathlib import Path

from histovote.registry import Registry
from tests.synthetic import CLASSES, make_tile

FOLDER = Path(__file__).with_name("format_2")


def test_it_still_answers():
    registry = Registry(FOLDER)
    registry.resolve("lab").verify()
    with registry.load("lab", "cpu") as model:
        results = model.predict([make_tile(name, 32, seed=900) for name in CLASSES], mpp=0.5)
        assert model.explain(make_tile("tumor", 32), mpp=0.5).fused.any()
    assert [(result.label, result.verdict) for result in results] == [(name, "confident") for name in CLASSES]


def test_its_card_and_its_encoder_are_whole():
    registry = Registry(FOLDER)
    card, encoder = registry.resolve("lab").card(), registry.encoders.get("tiny")
    assert (card.format, card.organ, card.class_descriptions) == (2, "colon", {"tumor": "Carcinoma"})
    assert card.stain.max_gain and card.trust.scale
    assert card.members[0].encoder.digest == encoder.digest
