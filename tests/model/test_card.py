import json

import pytest

from histovote.errors import ModelError
from histovote.evaluation.report import stored_page
from histovote.model.card import card_bytes, parse_card, read_card
from histovote.registry import Registry

# Every field of format 1. It must open for ever, so never edit it: add a new one for a new format.
FORMAT_1 = {
    "format": 1,
    "name": "crc",
    "version": 3,
    "created": "2027-01-02T09:00:00Z",
    "classes": ["tumor", "stroma"],
    "tile_size": 150,
    "mpp": 0.495,
    "image_mpp": 0.25,
    "stain": None,
    "members": [
        {
            "name": "a",
            "graphs": {
                "float32": {"file": "a.onnx", "expected": [[0.25, 0.75]], "gate": None},
                "int8": {
                    "file": "fast/a.onnx",
                    "expected": [[0.25, 0.75]],
                    "gate": {"agreement": 0.995, "accuracy_change": -0.001, "tiles": 500},
                },
            },
            "description": "the only member",
        }
    ],
    "fusion": "mean",
    "trust": {
        "tiles": 500,
        "coverage": 0.99,
        "rules": {
            rule: {"temperature": 1.5, "threshold": 0.1, "cascade_threshold": 0.05}
            for rule in ("product", "mean", "majority")
        },
        "rejection": {
            "min_marks": 0.01,
            "min_colour": 1.0,
            "min_stain": 0.15,
            "max_brown": 0.04,
            "min_detail": 0.02,
            "max_grain": 0.85,
            "probes": {"file": "trust.npz", "limit": 0.5, "first_limit": 0.3},
        },
        "cascade": {"temperature": 0.8, "sure": 0.9, "share": 0.88},
    },
    "files": dict.fromkeys(["a.onnx", "fast/a.onnx", "trust.npz"], "0" * 64),
    "metrics": {"anything": [1, {"at": "all"}]},
    "recipe": {"epochs": 3},
    "data": {"credit": "Universität"},
}


def parse(**changes):
    return parse_card(json.dumps(FORMAT_1 | changes).encode())


def test_format_1_opens_whole_and_is_written_in_the_latest_format():
    def as_given(found, given):
        if isinstance(given, list):
            return [as_given(*pair) for pair in zip(found, given, strict=True)]
        return {key: as_given(found[key], given[key]) for key in given} if isinstance(given, dict) else found

    card = parse()
    assert as_given(card.model_dump(mode="json"), FORMAT_1) == FORMAT_1
    assert not card.trust.geometric_mean and not card.trust.rejection.passes_faded
    assert parse_card(card_bytes(parse())) == parse().model_copy(update={"format": 3})


@pytest.mark.parametrize(("format", "abstain", "abstains"), [(1, True, True), (1, False, False), (2, True, False)])
def test_only_format_1_says_in_its_recipe_which_members_abstain(format, abstain, abstains):
    recipe = {"members": {FORMAT_1["members"][0]["name"]: {"abstain": abstain}}}
    assert parse(format=format, recipe=recipe).members[0].abstains == abstains


def test_an_older_card_knows_its_glass_by_name_and_a_newer_one_as_it_states():
    classes = ["tumor", "Background", "leer"]
    assert parse(classes=classes).glass_classes == ["Background"]
    assert parse(classes=classes, format=3, glass_classes=["leer"]).glass_classes == ["leer"]


def test_version_2_keeps_its_digest_and_is_read_and_reported_with_its_warnings():
    version = Registry().resolve("kather-crc@2")
    assert version.digest() == "sha256:f3e18d5a63ddd3ee2948752cddd8db0a4caeb88482d2c2993b1c76bb68fe30c6"
    card = version.card()
    (nct,) = (warning for warning in card.warnings if "NCT-CRC" in warning)
    assert "86.7% right" in nct and "Colour alone scores 88.3%" in nct
    assert parse_card(card_bytes(card)).warnings == card.warnings
    page = stored_page(version.folder / "report", card).decode()
    assert all(words in page for words in ("no class for muscle", "blur into each other", "83.0%", "scores 88.3%"))


def test_a_later_format_asks_for_an_upgrade_whatever_else_it_holds():
    with pytest.raises(ModelError, match=r"format 4.*Upgrade") as caught:
        parse_card(b'{"format": 4, "ensemble": []}')
    assert caught.value.code == "card_too_new"


@pytest.mark.parametrize(
    "path", ["../a", "a/../../b", "/etc/a", "C:/a", "C:a", "..\\a", "a//b", "./a", "", "a/", ".. /a", "a\0", "a:stream"]
)
@pytest.mark.parametrize("place", ["a.onnx", "trust.npz"])
def test_no_path_can_leave_the_folder(path, place):
    for text in (f'"file": "{place}"', f'"{place}":'):
        changed = json.dumps(FORMAT_1).replace(text, text.replace(f'"{place}"', json.dumps(path)))
        with pytest.raises(ModelError, match="inside the version's folder"):
            parse_card(changed.encode())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"classes": ["a", "a"]}, "each class needs a name of its own"),
        ({"classes": ["a"]}, "classes"),
        ({"members": FORMAT_1["members"] * 2}, "each member needs a name of its own"),
        ({"members": [{"name": "a", "graphs": {"int8": {"file": "a"}}}]}, "no float32 graph"),
        ({"fusion": "median"}, "fusion"),
        ({"mpp": 0}, "mpp"),
        ({"colour": "blue"}, "colour"),
        ({"trust": FORMAT_1["trust"] | {"rules": {}}}, "product is not calibrated"),
        ({"format": None}, "no format number"),
    ],
)
def test_a_faulty_card_is_refused_with_the_cause(changes, cause):
    with pytest.raises(ModelError, match=cause):
        parse(**changes)


@pytest.mark.parametrize("data", [b"", b'{"format": 1, "na', b"[]", b"\xff\xfe\xfd", b"[" * 100_000], ids=range(5))
def test_what_is_no_card_is_refused(data):
    with pytest.raises(ModelError) as caught:
        parse_card(data)
    assert caught.value.code == "bad_card"


def test_a_missing_card_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"card\.json"):
        read_card(tmp_path)
