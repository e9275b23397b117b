"""LitServe with dynamic batching and a worker and an HTTP process for each core."""

import litserve
import numpy as np
from ensemble import BATCH, CORES, PORT, Ensemble, decode, describe


class Classifier(litserve.LitAPI):
    def setup(self, device):
        self.ensemble = Ensemble(threads=1)

    def decode_request(self, request):
        return [decode(upload.file.read()) for upload in request.getlist("files")]

    def batch(self, inputs):
        return inputs

    def predict(self, requests):
        probabilities = self.ensemble.probabilities([image for images in requests for image in images])
        return np.split(probabilities, np.cumsum([len(images) for images in requests])[:-1])

    def encode_response(self, output):
        return describe(output)


if __name__ == "__main__":
    api = Classifier(max_batch_size=BATCH, batch_timeout=0.001)
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=CORES, timeout=False)
    server.run(host="127.0.0.1", port=PORT, num_api_servers=CORES, log_level="warning", generate_client_file=False)
