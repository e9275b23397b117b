"""The peer of slide models: gated attention (Ilse, Tomczak and Welling, ICML 2018) in PyTorch, a bag at a step.

    python benchmarks/gated_attention.py BAGS.npz OUT.npz

BAGS holds `rows`, each bag's `sizes`, `labels` of 0 and 1, and `tested`, a mask for each model to fit. OUT gets each
bag's `scores`, and the `seconds` of fitting and testing. It needs only NumPy and PyTorch.
"""

import sys
import time

import numpy as np
import torch
from torch import nn

EPOCHS = 20


class GatedAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(width, 128), nn.ReLU(), nn.Dropout(0.25))
        self.value, self.gate = nn.Linear(128, 64), nn.Linear(128, 64)
        self.score, self.classify = nn.Linear(64, 1), nn.Linear(128, 1)

    def forward(self, bag: torch.Tensor) -> torch.Tensor:
        tiles = self.embed(bag)
        attention = self.score(self.value(tiles).tanh() * self.gate(tiles).sigmoid()).softmax(0)
        return self.classify((attention * tiles).sum(0))[0]


def main() -> None:
    data = np.load(sys.argv[1])
    bags, signs = torch.from_numpy(data["rows"]).split(data["sizes"].tolist()), (1 - 2 * data["labels"]).tolist()
    scores, started = np.zeros(len(bags)), time.perf_counter()
    torch.manual_seed(0)
    for tested in data["tested"]:
        network, random = GatedAttention(bags[0].shape[1]), np.random.default_rng(0)
        optimiser = torch.optim.Adam(network.parameters(), 1e-3, weight_decay=1e-4, fused=True)
        for bag in np.concatenate([random.permutation(np.flatnonzero(~tested)) for _ in range(EPOCHS)]):
            optimiser.zero_grad()
            nn.functional.softplus(network(bags[bag]) * signs[bag]).backward()
            optimiser.step()
        with torch.no_grad():
            scores[tested] = [network.eval()(bags[bag]).item() for bag in np.flatnonzero(tested)]
    np.savez(sys.argv[2], scores=scores, seconds=time.perf_counter() - started)


if __name__ == "__main__":
    main()
