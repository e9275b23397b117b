import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pydantic import ValidationError
from scipy.optimize import nnls
from skimage.color import lab2rgb, rgb2lab
from sklearn.decomposition import DictionaryLearning

from histovote.errors import InputError
from histovote.imaging.decode import read_image
from histovote.imaging.files import find_images
from histovote.imaging.stain import StainTarget, fit_target, normalise
from histovote.imaging.stain.density import SPARSITY, _in_order, lasso, macenko_stains, stained_sample, vahadane_stains
from tests.imaging.writers import gap

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def unit(*rows):
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


HERE = unit([0.65, 0.70, 0.29], [0.15, 0.95, 0.25])
THERE = unit([0.55, 0.75, 0.40], [0.25, 0.85, 0.45])


def stained(stains=HERE, strengths=(1.6, 1.0), seed=0, side=64, glass=255):
    """The same seed gives the same tissue, whatever its stains."""
    rng = np.random.default_rng(seed)
    amounts = rng.uniform(0.5, 1, (side, side, 2)) * (rng.random((side, side, 2)) < 0.6) * strengths
    return np.rint(glass * np.exp(-amounts @ stains)).astype(np.uint8)


@pytest.fixture(params=["reinhard", "macenko", "vahadane"], scope="module")
def target(request):
    return fit_target(request.param, stained()[None])


@pytest.mark.parametrize("method", ["macenko", "vahadane"])
def test_another_labs_stains_are_brought_to_the_target(method):
    target = fit_target(method, stained()[None])
    foreign = stained(THERE, (1.1, 1.4))
    assert gap(foreign, stained()) > 10
    assert gap(normalise(foreign[None], target)[0], stained()) < 3


def test_the_reference_stays_as_it_is(target):
    assert gap(normalise(stained()[None], target)[0], stained()) < 1.5


def test_a_tile_ignores_its_batch_mates_and_is_not_overwritten(target):
    tiles = np.stack([stained(THERE, (1 + seed / 4, 1), seed, side=63) for seed in range(5)])
    tiles.flags.writeable = False
    alone = np.concatenate([normalise(tile[None].copy(), target) for tile in tiles])
    np.testing.assert_array_equal(normalise(tiles, target), alone)
    assert normalise(tiles[:0], target).shape == (0, 63, 63, 3)


NOISE = np.random.default_rng(0).normal(0, 1.5, (64, 64, 3))
UNUSABLE = {
    "white": np.full((64, 64, 3), 255),
    "black": np.zeros((64, 64, 3)),
    "flat": np.full((64, 64, 3), (200, 120, 180)),
    "glass": 240 + NOISE,
    "speck": np.pad(stained(side=6), ((29, 29), (29, 29), (0, 0)), constant_values=245),
    "one-pixel": stained(side=1),
    "tiny": stained(side=4),
    "grey": stained()[..., [1, 1, 1]],
    "haematoxylin": stained(strengths=(1.6, 0)),
    "eosin": stained(strengths=(0, 1.5)),
    "eosin-on-tinted-glass": stained(strengths=(0, 1.5), glass=(225, 240, 235)),
    "noisy-haematoxylin": np.clip(stained(strengths=(1.6, 0)) + NOISE, 0, 255),
}


@pytest.mark.parametrize("name", UNUSABLE)
def test_blank_tiny_and_one_stain_tiles_pass_through(name, target):
    tiles = UNUSABLE[name].astype(np.uint8)[None]
    np.testing.assert_array_equal(normalise(tiles, target), tiles)
    with pytest.raises(InputError, match="stained tissue"):
        fit_target(target.method, tiles)


@given(arrays(np.uint8, st.tuples(st.integers(1, 5), st.just(3))), st.integers(0, 99))
def test_any_colours_give_no_numerical_warning(target, colours, seed):
    rng = np.random.default_rng(seed)
    tiles = colours[rng.choice(len(colours), (1, 24, 24), p=rng.dirichlet(np.full(len(colours), 0.5)))]
    assert normalise(tiles, target).shape == tiles.shape


def fat(glass=242):
    """Thin, pale membranes on glass."""
    tile = np.clip(glass + NOISE, 0, 255).astype(np.uint8)
    tile[::16] = stained(THERE, (0.5, 0.4), glass=glass)[::16]
    return tile


@pytest.mark.parametrize("glass", [228, 242, 255])
def test_fat_stays_pale_and_its_glass_as_it_was(target, glass):
    tile = fat(glass)
    normalised = normalise(tile[None], target)[0]
    assert 0 < gap(normalised, tile) < 4
    np.testing.assert_array_equal(normalised[1:16], tile[1:16])


def test_tissue_gets_the_same_colours_beside_glass(target):
    tissue = stained(THERE, (1.1, 1.4))
    beside = np.vstack([tissue, np.full((128, 64, 3), 245, np.uint8)])
    assert gap(normalise(beside[None], target)[0, :64], normalise(tissue[None], target)[0]) < 3


@pytest.mark.parametrize(("method", "mean"), [("reinhard", 137.195), ("macenko", 207.509), ("vahadane", 211.211)])
def test_a_target_of_an_earlier_card_gives_its_earlier_pixels(method, mean):
    numbers = {"mean": (50, 35, -15), "std": (15, 6, 7), "stains": HERE.tolist(), "strengths": (1.6, 1.0)}
    assert normalise(fat()[None], StainTarget(method=method, **numbers)).mean() == pytest.approx(mean, abs=0.01)


def test_blank_tiles_do_not_move_a_target(target):
    tiles = np.stack([UNUSABLE["white"], stained(), UNUSABLE["glass"]]).astype(np.uint8)
    assert fit_target(target.method, tiles) == target


def test_a_target_survives_the_card(target):
    assert StainTarget.model_validate_json(target.model_dump_json()) == target
    with pytest.raises(ValidationError, match="needs"):
        StainTarget(method=target.method)


@pytest.mark.filterwarnings("ignore:Conversion from CIE-LAB")
@pytest.mark.parametrize("strengths", [(1.6, 1.0), (4.0, 3.0)], ids=["usual", "nearly-black"])
def test_reinhard_agrees_with_scikit_image(strengths):
    reference, tile = stained(strengths=strengths), stained(THERE, (3.0, 3.5), seed=1, side=200)
    aim, lab = rgb2lab(reference), rgb2lab(tile)
    expected = lab2rgb((lab - lab.mean((0, 1))) / lab.std((0, 1)) * aim.std((0, 1)) + aim.mean((0, 1))) * 255
    target = fit_target("reinhard", reference[None], max_gain=None)
    np.testing.assert_allclose(normalise(tile[None], target)[0], expected, atol=1)


@pytest.mark.parametrize("stains", [HERE, THERE])
def test_macenko_finds_the_true_stains(stains):
    np.testing.assert_allclose(macenko_stains(stained_sample(stained(stains), 4096)), stains, atol=0.015)


def test_vahadane_agrees_with_scikit_learn():
    density = stained_sample(stained(), 300)
    learner = DictionaryLearning(
        2, alpha=SPARSITY, fit_algorithm="cd", positive_code=True, positive_dict=True, random_state=0
    )
    learner.set_params(transform_algorithm="lasso_cd").fit(density.T.astype(float))
    np.testing.assert_allclose(vahadane_stains(density), _in_order(learner.components_), atol=0.01)


def test_vahadanes_amounts_are_the_constrained_optimum():
    density = np.random.default_rng(0).uniform(0, 2, (3, 200)).astype(np.float32)
    expected = np.array([nnls(HERE.T, pixel)[0] for pixel in density.T]).T
    np.testing.assert_allclose(lasso(density, HERE, sparsity=0), expected, atol=1e-4)


def test_real_tissue_is_normalised_and_real_glass_is_not(real_data, target):
    for folder, changed in (("01_TUMOR", True), ("02_STROMA", True), ("08_EMPTY", False)):
        tiles = np.stack([read_image(path).pixels for path in find_images(real_data / "kather2016" / folder)[3::25]])
        assert ((normalise(tiles, target) != tiles).any(axis=(1, 2, 3)) == changed).all()


def test_real_fat_stays_pale(real_data, target):
    tiles = np.stack([read_image(path).pixels for path in find_images(real_data / "kather2016/07_ADIPOSE")[3::25]])
    assert gap(normalise(tiles, target), tiles) < 10
