"""Connections and refusals, against an API server that gives set answers."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from devtools.waiting import wait_for
from stagewise import Kubernetes
from stagewise.backends.kubernetes.cluster.api import PODS, Api, ClusterError, refusal
from stagewise.backends.kubernetes.cluster.watch import Watch
from stagewise.backends.kubernetes.driver import _REFUSED_SECONDS, _Backoff
from stagewise_worker.common.errors import ConfigError


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.headers["Authorization"])
        if (status := self.server.statuses.pop(0) if self.server.statuses else 200) is None:
            return  # Hangs up.
        self.send_response(status)
        self.send_header("Retry-After", "1")
        self.end_headers()
        if "watch" not in self.path:
            self.wfile.write(b'{"items": [], "metadata": {"resourceVersion": "1"}}')

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.statuses = [], []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def api_with(monkeypatch, **extra):
    monkeypatch.setenv("AIRFLOW_CONN_PODS", json.dumps({"conn_type": "kubernetes", "extra": extra}))
    return Api(Kubernetes(store="gs://acme", kubernetes_conn_id="pods").platform.connect)


def kubeconfig(server, token):
    return {
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "clusters": [{"name": "a", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
        "users": [{"name": "a", "user": {"token": token}}],
    }


def test_a_token_may_end_in_a_line_break(monkeypatch, server):
    api_with(monkeypatch, kube_config=kubeconfig(server, "hunter2\n")).list(PODS)
    assert server.seen == ["Bearer hunter2"]


@pytest.mark.parametrize(
    ("extra", "fix"),
    [
        ({"kube_config": "/home/hunter2/config"}, "its path as kube_config_path"),
        ({"kube_config": "token: [hunter2"}, "valid kubeconfig"),
        ({"kube_config": "{}", "kube_config_path": "/absent"}, "Keep one"),
    ],
)
def test_a_broken_connection_is_not_waited_for(monkeypatch, extra, fix):
    with pytest.raises(ClusterError, match=fix) as caught:
        api_with(monkeypatch, **extra).list(PODS)
    assert not caught.value.retryable
    assert "hunter2" not in str(caught.value)


def test_a_watch_checks_a_refusal_soon_after_an_outage(monkeypatch, server):
    pauses = []
    server.statuses = [503] * 6 + [403]

    class Hurried(threading.Event):
        def wait(self, timeout=None):
            pauses.append(timeout)
            return super().wait(0.01)

    watch = Watch(api_with(monkeypatch, kube_config=kubeconfig(server, "a")), PODS, dict, lambda: None)
    watch._closed = Hurried()
    wait_for(lambda: watch.current, "a listing")
    after_outage, after_refusal = [pause for pause in pauses if pause != 0.2][-2:]  # 0.2 is between watches.
    watch.close()
    assert after_refusal < 1 < after_outage


def test_a_request_checks_a_refusal_soon_after_an_outage():
    backoff = _Backoff(refusal(503, {}))
    for _ in range(10):
        backoff.cooldown.begin()
    backoff.extend(refusal(403, {}))
    wait_for(lambda: backoff.cooldown.is_over, "the pause to end", _REFUSED_SECONDS / 5)


def test_only_refused_credentials_make_a_request_go_again(monkeypatch, server):
    api = api_with(monkeypatch, kube_config=kubeconfig(server, "a"))
    server.statuses = [401, 200, 503, 429, None]
    api.list(PODS)
    for _ in range(3):
        with pytest.raises(ClusterError) as caught:
            api.list(PODS)
        assert caught.value.retryable
    assert len(server.seen) == 5


@pytest.mark.parametrize(
    ("template", "place"),
    [
        ({"spec": {"containers": [{"env": {"A": "b"}}]}}, r"containers\[0\].env"),
        ({"spec": {"terminationGracePeriodSeconds": "30"}}, "spec.terminationGracePeriodSeconds"),
        ({"metadata": {"labels": ["a"]}}, "metadata.labels"),
    ],
)
def test_a_misshapen_template_is_refused_as_it_is_given(template, place):
    with pytest.raises(ConfigError, match=place):
        Kubernetes(store="gs://acme", pod_template=template)
