"""The arithmetic: likelihoods, what each fold may see, large bags, and the graphs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from histovote.evaluation.metrics import Bootstrap
from histovote.model.slide_model import Bag, Graphs
from histovote.progress import Progress
from histovote.slide_models.ensemble import fit_ensembles, slide_graph, tile_graph
from histovote.slide_models.members import Classes, Survival
from histovote.slide_models.metrics import ranking
from histovote.slide_models.pooling import pool
from tests.slide_models.made import WIDTH, make_bag


def fit(arrays, outcome, training):
    bags, quiet, known = [*map(Bag.of, arrays)], Progress(quiet=True), np.arange(len(arrays)) < training
    pooled = pool(bags, known, WIDTH, quiet)
    return pooled, fit_ensembles(bags, pooled, outcome, known[None], np.arange(len(bags)) % 5, quiet)[0]


def follow_up(seed, count=12):
    random = np.random.default_rng(seed)
    return Survival(random.integers(1, 6, count).astype(float), np.arange(count) % 3 > 0), random.normal(size=count)


@given(st.integers(0, 1000))
def test_the_gradient_of_survival_is_that_of_coxs_likelihood_with_ties(seed):
    (outcome, scores), mask = follow_up(seed), np.arange(12) % 4 > 0

    def loss(scores):
        at_risk = (outcome.times >= outcome.times[:, None]) & mask
        return sum(np.log(np.exp(scores) @ at_risk[n]) - scores[n] for n in np.flatnonzero(outcome.events & mask))

    expected = [(loss(scores + step) - loss(scores - step)) / 2e-5 for step in 1e-5 * np.eye(12)]
    assert outcome.gradient(scores[None, None], mask[None])[0, 0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_the_c_index_is_harrells(seed):
    outcome, risks = follow_up(seed)
    times, events, risks = outcome.times, outcome.events, risks.round()
    pairs = [(a, b) for a in np.flatnonzero(events) for b in range(12) if (times[b], not events[b]) > (times[a], False)]
    expected = np.mean([(risks[a] > risks[b]) + (risks[a] == risks[b]) / 2 for a, b in pairs])
    assert ranking(outcome, risks[:, None], Bootstrap(np.arange(12)))[0] == pytest.approx(expected)


def test_the_labels_of_held_out_cases_change_nothing():
    bags, labels = [make_bag(n, 2 * (n % 2)) for n in range(30)], np.arange(30) % 2
    flipped = np.where(np.arange(30) < 20, labels, 1 - labels)
    first, second = (fit(bags, Classes(("a", "b"), each), 20)[1].logits for each in (labels, flipped))
    np.testing.assert_allclose(first, second, atol=1e-4)


def test_a_focus_of_two_tiles_is_found_in_bags_too_large_to_keep():
    labels = np.arange(60) % 2
    bags = [make_bag(n, 2 * label, 2500) for n, label in enumerate(labels)]
    for bag in bags[1::2]:
        bag[:2, :4] += 1
    pooled, ensemble = fit(bags, Classes(("a", "b"), labels), 40)
    assert len(pooled.tiles[0]) < 500
    assert roc_auc_score(labels[40:], np.diff(ensemble.logits[40:, 0])[:, 0]) > 0.95


@pytest.mark.parametrize("outcome", [Classes(("a", "b", "c"), np.arange(24) % 3), follow_up(0, 24)[0]])
def test_the_graphs_give_the_logits_that_were_measured(outcome):
    bags = [make_bag(n, n % 3, 1 + 3 * n) for n in range(24)][::-1]
    pooled, ensemble = fit(bags, outcome, 20)
    graphs = Graphs(tile_graph(pooled.space, ensemble).load(), slide_graph(ensemble).load())
    served = [graphs.outputs(graphs.pool(Bag.of(bag)))["logits"].T for bag in bags[20:]]
    np.testing.assert_allclose(served, ensemble.logits[20:], atol=2e-3)
