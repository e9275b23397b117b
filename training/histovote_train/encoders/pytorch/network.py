"""The interface that timm's and Transformers' networks are both given."""

from dataclasses import dataclass

import torch

from histovote.errors import UsageError
from histovote_train.encoders.conversion import Pooling, count_prefix_tokens

DEPTHS = 4


@dataclass(frozen=True)
class Features:
    embedding: torch.Tensor
    maps: list[torch.Tensor]
    """Feature maps `[N,h,w,K]` from up to `DEPTHS` depths, the last layer's last. Some networks show none."""


class TorchNetwork(torch.nn.Module):
    """A source's network. Both methods take normalised pixels `[N,3,S,S]`."""

    def embed(self, pixels: torch.Tensor) -> torch.Tensor:
        """The embedding, by the library's ordinary call. The converted graph is checked against this."""
        raise NotImplementedError

    def features(self, pixels: torch.Tensor) -> Features:
        raise NotImplementedError


def pool_tokens(tokens: torch.Tensor, pooling: Pooling) -> torch.Tensor:
    if tokens.ndim != 3:
        raise UsageError("bad_pooling", "--pool is for vision transformers, and this network gives no tokens.")
    prefix = count_prefix_tokens(tokens.shape[1])
    if prefix == 0 and pooling != "mean":
        raise UsageError("bad_pooling", "This network has no class token. Use --pool mean.")
    parts = {"class": tokens[:, 0], "mean": tokens[:, prefix:].mean(1)}
    return torch.cat([parts[name] for name in pooling.split("+")], 1)


def as_map(values: torch.Tensor) -> torch.Tensor:
    """`[N,h,w,K]`, from tokens or from `[N,K,h,w]`."""
    if values.ndim == 4:
        return values.permute(0, 2, 3, 1)
    patches = values[:, count_prefix_tokens(values.shape[1]) :]
    return patches.unflatten(1, (round(patches.shape[1] ** 0.5), -1))


def spread_depths(count: int) -> list[int]:
    """Up to `DEPTHS` of `count` layers, evenly spaced, with the last."""
    return sorted({-(-count * part // DEPTHS) - 1 for part in range(1, DEPTHS + 1)})
