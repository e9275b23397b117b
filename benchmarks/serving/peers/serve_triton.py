"""Triton from the nvidia-pytriton wheel, with dynamic batching and a model instance for each core."""

import numpy as np
from ensemble import CLASSES, CORES, PORT, Ensemble, decode
from pytriton.decorators import batch
from pytriton.model_config import DynamicBatcher, ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig


def instance():
    ensemble = Ensemble(threads=1)

    @batch
    def infer(files):
        return {"probabilities": ensemble.probabilities([decode(data) for data in files[:, 0]])}

    return infer


if __name__ == "__main__":
    config = TritonConfig(http_address="127.0.0.1", http_port=PORT, allow_grpc=False, allow_metrics=False)
    with Triton(config=config, workspace="triton") as triton:
        triton.bind(
            model_name="ensemble",
            infer_func=[instance() for _ in range(CORES)],
            inputs=[Tensor(name="files", dtype=np.object_, shape=(1,))],
            outputs=[Tensor(name="probabilities", dtype=np.float32, shape=(len(CLASSES),))],
            config=ModelConfig(max_batch_size=32, batcher=DynamicBatcher()),
        )
        triton.serve()
