"""The model server and the page in a browser, on the loopback address. `make test-slow` sets them up."""

import contextlib
import functools
import http.client
import http.server
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from support import assert_close, perturbed

import tfrnnpolicy as trp

ROOT = Path(__file__).resolve().parents[2]
KSERVE, RUNTIME = ROOT / ".peers/kserve/bin/python", ROOT / ".peers/browser/node_modules/onnxruntime-web"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")

pytestmark = pytest.mark.slow


def post(port, body):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", "/v1/models/policy:predict", body, {"Content-Type": "application/json"})
        reply = connection.getresponse()
        return reply.status, json.loads(reply.read())


@contextlib.contextmanager
def serving(export):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [KSERVE, ROOT / "examples/kserve_server/serve.py", export, "--http_port", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, **quiet) as server:
        try:
            for _ in range(600):
                assert server.poll() is None, "the server has stopped"
                with (
                    contextlib.suppress(ConnectionRefusedError),
                    socket.create_connection(("127.0.0.1", port)),
                ):
                    break
                time.sleep(0.2)
            yield port
        finally:
            server.kill()


@pytest.mark.skipif(not KSERVE.exists(), reason="needs `make .peers/kserve/installed`")
def test_kserve_holds_a_hundred_episodes_and_a_bad_request_harms_no_other(tmp_path):
    policy = perturbed(trp.LSTMPolicy(spaces.Box(-5, 5, (2,)), spaces.Box(-1, 1, (1,)), units=16, seed=0))
    seen = np.random.default_rng(0).normal(size=(100, 8, 2)).astype("float32")
    bad = ["{", '{"instances": []}', '{"instances": [{"observation": [1]}]}']
    bad += ['{"instances": [{"observation": [1, 2], "state": "AAAA"}]}']

    def play(client):
        state, actions = None, []
        for observation in seen[client].tolist():
            if client % 10 == 0:
                assert post(port, bad[client // 10 % len(bad)])[0] in (400, 422)
            instances = [
                {"observation": [None, 0], "state": state},
                {"observation": observation, "state": state},
            ]
            _, reply = post(port, json.dumps({"instances": instances}))
            spoiled, answer = reply["predictions"]
            assert answer["valid"] and not spoiled["valid"] and reply["version"] == 3
            state = answer["state"]
            actions.append(answer["action"])
        return actions

    with serving(policy.export(tmp_path, "onnx", version=3)) as port, ThreadPoolExecutor(100) as clients:
        actions = np.array(list(clients.map(play, range(100))))
    assert_close(actions, policy.unroll(seen).distribution.mode())
    assert subprocess.run([KSERVE, "-c", "import tensorflow"], capture_output=True, check=False).returncode


@pytest.mark.skipif(not (CHROMIUM and RUNTIME.exists()), reason="needs Chromium and `make test-slow`")
def test_the_manuals_page_balances_the_pole_until_its_memory_is_wiped(tmp_path):
    from playwright.sync_api import expect, sync_playwright

    subprocess.run([sys.executable, "-m", "mkdocs", "build", "-q", "-d", tmp_path], cwd=ROOT, check=True)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)

    def from_disk(route):
        """Nothing leaves this machine: the runtime's files come from its npm package."""
        if match := re.search(r"onnxruntime-web@[^/]+/(.+)", route.request.url):
            route.fulfill(path=RUNTIME / match[1], headers={"Access-Control-Allow-Origin": "*"})
        else:
            route.abort()

    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        sync_playwright() as playwright,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        page.route(lambda url: not url.startswith("http://127.0.0.1"), from_disk)
        page.goto(f"http://127.0.0.1:{server.server_port}/browser.html")
        status = page.locator("#status")
        expect(status).to_have_text(re.compile(r"Step [34]\d\d of 500. Wipes: 0. Falls: 0"), timeout=90_000)
        page.screenshot(path=tmp_path / "page.png")
        page.click("#wipe")
        expect(status).to_contain_text("Wipes: 1")
        page.check("#amnesia")
        expect(status).to_have_text(re.compile(r"Falls: [2-9]"), timeout=60_000)
        server.shutdown()
