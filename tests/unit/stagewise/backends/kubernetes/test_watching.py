"""A watch that breaks, against an API server whose pod changes without a word."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from devtools.waiting import wait_for
from stagewise.backends.kubernetes.cluster import api
from stagewise.backends.kubernetes.cluster.watch import Watch
from tests.unit.stagewise.backends.kubernetes.test_access import api_with, kubeconfig


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, watch = self.server, "watch" in self.path
        if watch:
            server.phase = "Failed"
        if watch and server.fault == "dropped":
            return
        self.send_response(200)
        self.end_headers()
        if not watch:
            pod = {"metadata": {"name": "pod"}, "phase": server.phase}
            self.wfile.write(json.dumps({"items": [pod], "metadata": {"resourceVersion": "1"}}).encode())
        elif server.fault == "expired":
            self.wfile.write(b'{"type": "ERROR", "object": {"code": 410, "reason": "Expired"}}\n')
        else:
            server.over.wait()

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("fault", ["expired", "dropped", "silent"])
def test_state_is_read_afresh(monkeypatch, fault):
    monkeypatch.setattr(api, "_WATCH_SECONDS", -9.7)  # The client waits ten seconds longer than this.
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fault, server.phase, server.over = fault, "Running", threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        watch = Watch(api_with(monkeypatch, kube_config=kubeconfig(server, "t")), api.PODS, dict, bool)
        try:
            wait_for(lambda: watch.items().get("pod", {}).get("phase") == "Failed", "the change", 20)
        finally:
            watch.close()
            server.over.set()
            server.shutdown()
