"""Temperature scaling (Guo et al., ICML 2017)."""

import numpy as np

from histovote.arrays import Floats, Indices


def fit_temperature(logits: Floats, labels: Indices) -> float:
    """The temperature, from 0.05 to 100, at which these labels are likeliest.

    Half a mistake is spread over the tiles' runners-up, or a set with no mistakes would ask for certainty.
    """
    from scipy.optimize import minimize_scalar
    from scipy.special import logsumexp

    rows, values = np.arange(len(labels)), logits.astype(np.float64)
    others = values.copy()
    others[rows, labels] = -np.inf
    error_rate = 0.5 / (len(labels) + 1)
    observed = (1 - error_rate) * values[rows, labels] + error_rate * others.max(1)

    def loss(log_temperature: float) -> float:
        temperature = np.exp(log_temperature)
        return float(np.mean(logsumexp(values / temperature, axis=1) - observed / temperature))

    best = minimize_scalar(loss, bounds=np.log([0.05, 100]), method="bounded")
    return float(f"{np.exp(best.x):.5g}")
