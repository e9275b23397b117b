"""The routes of slide jobs, as a program would use them."""

import io
import zipfile

from tests.serving import wait_for


class Api:
    def __init__(self, client):
        self.client = client

    def call(self, method, path, status=None, **request):
        response = self.client.request(method, f"/api/v1/{path}", **request)
        assert response.status_code == status if status else response.is_success, response.text
        return response.json() if response.headers.get("content-type") == "application/json" else response.content

    def get(self, path, /, **query):
        return self.call("GET", path, params=query)

    def refusal(self, method, path, status, **request):
        return self.call(method, path, status, **request)["error"]["code"]

    def send(self, path, **query):
        return self.call("POST", "slides", 202, files={"file": (path.name, path.read_bytes())}, params=query)["id"]

    def ended(self, id):
        return wait_for(lambda: (job := self.get(f"slides/{id}"))["state"] in ("done", "failed") and job, 40)

    def scan(self, path, **query):
        job = self.ended(self.send(path, **query))
        assert job["state"] == "done", job["error"]
        return job

    def by_path(self, path, **query):
        return self.ended(self.call("POST", "slides", 202, params={"path": path, **query})["id"])["id"]

    def again(self, id, **query):
        self.call("POST", f"slides/{id}/scan", 202, params=query)
        return self.ended(id)

    def paint(self, id, count=24, **renamed):
        """Label the first tiles as the model does, but with some classes renamed. Returns what all should then be."""
        wanted = {corner: renamed.get(name, name) for corner, name in self.classes(id, model="toy").items()}
        self.call("PATCH", f"slides/{id}/labels", json=dict(enumerate(list(wanted.values())[:count])))
        return wanted

    def export(self):
        return zipfile.ZipFile(io.BytesIO(self.get("labels.zip")))

    def classes(self, id, **query):
        """By each tile's corner, in the order of their numbers."""
        answers = self.get(f"slides/{id}/answers", **query)
        names = [*answers["classes"], None]
        return {(x, y): names[n] for x, y, n in zip(answers["x"], answers["y"], answers["label"], strict=True)}

    def train(self, **query):
        self.call("POST", "training", 202, params=query)
        return self.trained()

    def trained(self, state="done"):
        done = wait_for(lambda: (each := self.get("training")["training"])["state"] in ("done", "failed") and each, 60)
        assert done["state"] == state, done["error"]
        return done
