"""The system's own Firefox, driven through WebDriver BiDi. Playwright needs commands that the ESR builds lack."""

import asyncio
import json
import re
import subprocess
from contextlib import contextmanager

import aiohttp

from tests.serving import wait_for

# With no proxy and no names to look up, it can't fetch anything for itself.
PREFERENCES = {
    "network.proxy.type": 0,
    "ui.prefersReducedMotion": 1,
    "network.dns.disabled": True,
    "datareporting.policy.dataSubmissionEnabled": False,
}


class Firefox:
    """One tab. `errors` has what its scripts threw or logged as errors."""

    def __init__(self, run, socket, downloads):
        self._run, self._socket = run, socket
        self.errors = []
        self.send("session.new", capabilities={})
        self.send("session.subscribe", events=["log.entryAdded"])
        self.send(
            "browser.setDownloadBehavior", downloadBehavior={"type": "allowed", "destinationFolder": str(downloads)}
        )
        self._tab = self.send("browsingContext.create", type="tab")["context"]

    def send(self, method, **params):
        self._run(self._socket.send_json({"id": 1, "method": method, "params": params}))
        while (message := self._run(self._socket.receive_json(timeout=120)))["type"] == "event":
            if message["params"]["level"] == "error":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    def open(self, url):
        self.send("browsingContext.navigate", context=self._tab, url=url, wait="complete")

    def _evaluate(self, script):
        answer = self.send("script.evaluate", expression=script, target={"context": self._tab}, awaitPromise=True)
        assert answer["type"] == "success", answer
        return answer["result"]

    def value(self, script):
        return json.loads(self._evaluate(f"JSON.stringify(({script}) ?? null)")["value"])

    def find(self, selector):
        """The first element that matches, once there is one."""
        return {
            "sharedId": wait_for(lambda: self._evaluate(f"document.querySelector({selector!r})").get("sharedId"), 60)
        }

    def wait_for_text(self, selector, text):
        wait_for(lambda: text in (self.value(f"document.querySelector({selector!r})?.innerText") or ""), 60)

    def pick(self, selector, paths):
        self.send("input.setFiles", context=self._tab, element=self.find(selector), files=list(map(str, paths)))

    def click(self, selector):
        self.find(selector)
        self._evaluate(f"document.querySelector({selector!r}).scrollIntoView({{block: 'nearest'}})")
        move = {"type": "pointerMove", "x": 0, "y": 0, "origin": {"type": "element", "element": self.find(selector)}}
        self._act("pointer", move, {"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0})

    def press(self, keys):
        self._act("key", *({"type": kind, "value": key} for key in keys for kind in ("keyDown", "keyUp")))

    def _act(self, device, *actions):
        self.send(
            "input.performActions", context=self._tab, actions=[{"type": device, "id": device, "actions": actions}]
        )


@contextmanager
def run_firefox(program, folder):
    """Its profile is kept in `folder`, and what it downloads in `folder / "downloads"`."""
    (folder / "downloads").mkdir()
    lines = [f'user_pref("{name}", {json.dumps(value)});\n' for name, value in PREFERENCES.items()]
    (folder / "user.js").write_text("".join(lines))
    command = [program, "--headless", "--no-remote", "--profile", folder, "--remote-debugging-port", "0"]

    async def connect(address):
        session = aiohttp.ClientSession()
        return session, await session.ws_connect(f"{address}/session")

    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stderr=log) as process,
        asyncio.Runner() as runner,
    ):
        try:
            address = wait_for(lambda: re.search(r"ws://127\.0\.0\.1:\d+", (folder / "log").read_text()), 120)[0]
            session, socket = runner.run(connect(address))
            try:
                yield Firefox(runner.run, socket, folder / "downloads")
            finally:
                runner.run(session.close())
        finally:
            process.kill()
