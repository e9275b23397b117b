"""The routes of slide jobs, as a program would use them."""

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
        return wait_for(lambda: (job := self.get(f"slides/{id}"))["state"] in ("done", "failed") and job, 90)

    def scan(self, path, **query):
        job = self.ended(self.send(path, **query))
        assert job["state"] == "done", job["error"]
        return job

    def classes(self, id):
        """By each tile's corner, in the order of their numbers."""
        answers = self.get(f"slides/{id}/answers")
        names = [*answers["classes"], None]
        return {(x, y): names[n] for x, y, n in zip(answers["x"], answers["y"], answers["label"], strict=True)}

    def train(self, **query):
        self.call("POST", "training", 202, params=query)
        done = wait_for(lambda: (each := self.get("training")["training"])["state"] in ("done", "failed") and each, 120)
        assert done["state"] == "done", done["error"]
        return done
