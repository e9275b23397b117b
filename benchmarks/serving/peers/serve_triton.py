"""Triton from the nvidia-pytriton wheel, with dynamic batching and a model instance for each core."""

import numpy as np
from ensemble import CLASSES, CORES, PORT, SIDE, Ensemble, decode
from pytriton.decorators import batch
from pytriton.model_config import DynamicBatcher, ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig


def instance(ensemble):
    @batch
    def infer(files=None, tiles=None):
        images = tiles[:, None] if files is None else [decode(data) for data in files[:, 0]]
        return {"probabilities": ensemble.probabilities(images)}

    return infer


if __name__ == "__main__":
    ensembles = [Ensemble(threads=1) for _ in range(CORES)]
    config = TritonConfig(http_address="127.0.0.1", http_port=PORT, allow_grpc=False, allow_metrics=False)
    with Triton(config=config, workspace="triton") as triton:
        for name, dtype, shape in [("tiles", np.uint8, (SIDE, SIDE, 3)), ("files", np.object_, (1,))]:
            triton.bind(
                model_name=name,
                infer_func=[instance(ensemble) for ensemble in ensembles],
                inputs=[Tensor(name=name, dtype=dtype, shape=shape)],
                outputs=[Tensor(name="probabilities", dtype=np.float32, shape=(len(CLASSES),))],
                config=ModelConfig(max_batch_size=32, batcher=DynamicBatcher()),
            )
        triton.serve()
