"""The textbook endpoint: a plain `def`, which FastAPI runs on its thread pool, with sessions that use every core."""

import uvicorn
from ensemble import CORES, PORT, Ensemble, decode, describe
from fastapi import FastAPI, UploadFile

app = FastAPI()
ensemble = Ensemble(threads=CORES)


@app.post("/predict")
def predict(files: list[UploadFile]):
    return describe(ensemble.probabilities([decode(upload.file.read()) for upload in files]))


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=PORT, log_level="warning")
