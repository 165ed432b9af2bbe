"""The metadata server of one VM, or the stand-in that GKE gives to pods."""

import threading

from tests.support.simulators.server import HangUp, Response, Server

WORKER_ACCOUNT = "worker@acme.iam.gserviceaccount.com"


class MetadataServer(Server):
    """Without a `name` it is GKE's, which hides the VM. It hangs up on the first `refusals` requests."""

    def __init__(
        self,
        tokens,
        *,
        name=None,
        principal=WORKER_ACCOUNT,
        project="acme",
        zone="europe-west1-b",
        instance_id=1,
        attributes=None,
        refusals=0,
        host="127.0.0.1",
        port=0,
    ):
        self.tokens, self.principal, self.refusals = tokens, principal, refusals
        self.attributes = {} if attributes is None else attributes
        self._changed = threading.Condition()
        self._closed = False
        self._values = {
            "project/project-id": project,
            "project/numeric-project-id": "123456789012",
            "instance/id": str(instance_id),
            "instance/zone": f"projects/123456789012/zones/{zone}",
        }
        if principal:
            self._values["instance/service-accounts/default/email"] = principal
        if name:
            self._values["instance/name"] = name
            self._values["instance/hostname"] = f"{name}.{zone}.c.{project}.internal"
            self._values["instance/preempted"] = "FALSE"
        super().__init__(self, host=host, port=port)

    @property
    def env(self):
        return {"GCE_METADATA_HOST": self.address, "GCE_METADATA_IP": self.address}

    def preempt(self):
        with self._changed:
            self._values["instance/preempted"] = "TRUE"
            self._changed.notify_all()

    def close(self):
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        super().close()

    def routes(self):
        return [
            ("GET", "/", lambda _: _text("computeMetadata/\n")),
            ("GET", "/computeMetadata/v1/(.*)", self._get),
        ]

    def _get(self, request, key):
        with self._changed:
            if self.refusals:
                self.refusals -= 1
                raise HangUp
        if request.headers.get("Metadata-Flavor") != "Google":
            return _text("Missing Metadata-Flavor:Google header.", 403)
        if "X-Forwarded-For" in request.headers:
            return _text("Requests through a proxy are refused.", 403)
        if key == "instance/service-accounts/default/token" and self.principal:
            token, lifetime = self.tokens.issue(self.principal)
            answer = Response.json({"access_token": token, "expires_in": lifetime, "token_type": "Bearer"})
            answer.headers["Metadata-Flavor"] = "Google"
            return answer
        with self._changed:
            if self._value(key) is None:
                return _text(f"{key} was not found.", 404)
            if request.query.get("wait_for_change") == "true":
                self._wait_for_change(key, request.query)
            return _text(self._value(key), ETag=self._etag(key))

    def _wait_for_change(self, key, query):
        # Without `last_etag`, a change that has already happened is not reported.
        seen = query.get("last_etag", self._etag(key))
        timeout = float(query["timeout_sec"]) if "timeout_sec" in query else None
        self._changed.wait_for(lambda: self._closed or self._etag(key) != seen, timeout)
        if self._closed:
            raise HangUp

    def _value(self, key):
        if key.startswith("instance/attributes/"):
            return self.attributes.get(key.removeprefix("instance/attributes/"))
        return self._values.get(key)

    def _etag(self, key):
        return f"{hash(self._value(key)) % 2**64:016x}"


def _text(value, status=200, **headers):
    headers |= {"Metadata-Flavor": "Google", "Content-Type": "application/text"}
    return Response(status, value.encode(), headers)
