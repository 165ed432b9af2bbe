"""What every request passes on its way to a method: routing, credentials, checks, faults and replay."""

import re
import uuid
from collections import Counter
from dataclasses import dataclass

from tests.support.simulators.server import ApiError, Response

from . import discovery
from .catalog import GPUS_BY_ZONE
from .errors import api_disabled, forbidden, not_found, rate_limited, require
from .methods import Call, Methods

PERMISSIONS = {
    "instances.bulkInsert": "instances.create",
    "instances.aggregatedList": "instances.list",
    "zoneOperations.wait": "zoneOperations.get",
    "regionInstanceTemplates.get": "instanceTemplates.get",
}
CUSTOM_VERB = re.compile("(/(?:instances|operations)/[^/]+)/[^/]+$")


@dataclass
class RateLimit:
    method: str | None
    times: float

    def clear(self):
        self.times = 0


class Gateway:
    def __init__(self, compute):
        self._compute = compute
        self.handlers = Methods(compute).handlers
        self.requests = Counter()
        self.rate_limits = []
        self._by_request_id = {}

    def answer(self, request):
        routed = discovery.route(self.handlers, request.method, request.path)
        assert routed, f"{request.method} {request.path} is not simulated"
        method, path_parameters = routed
        with self._compute.timeline.lock:
            self.requests[method] += 1
            principal = self._compute.tokens.authenticate(request)
            parameters = discovery.checked_parameters(method, path_parameters, request.query)
            path = CUSTOM_VERB.sub(r"\1", request.path.removeprefix("/compute/v1/"))
            call = Call(method, path, parameters, discovery.checked_body(method, request.body), principal)
            self._authorise(call, request.headers["Authorization"].removeprefix("Bearer "))
            self._check_available(call)
            return Response.json(self._once(call))

    def _authorise(self, call, token):
        compute = self._compute
        if not compute.enabled:
            raise api_disabled(compute.project)
        if compute.hypervisor and token in compute.hypervisor.out_of_scope_tokens:
            raise ApiError(403, "insufficientPermissions", "Request had insufficient authentication scopes.")
        permission = f"compute.{PERMISSIONS.get(call.method, call.method)}"
        public = call.parameters["project"] == "cos-cloud" or call.method.endswith("testIamPermissions")
        if not public and not compute.tokens.holds(call.principal, permission):
            raise forbidden(permission, call.path)

    def _check_available(self, call):
        for limit in self.rate_limits:
            if limit.times > 0 and limit.method in (None, call.method):
                limit.times -= 1
                raise rate_limited()
        project, zone = call.parameters["project"], call.parameters.get("zone")
        if project != self._compute.project and not call.method.startswith(("images.", "subnetworks.")):
            raise not_found(f"projects/{project}")
        if zone and call.method != "zones.get":
            require(zone in GPUS_BY_ZONE, "zone", zone, "Unknown zone.")
        if zone in self._compute.unreachable_zones:
            raise ApiError(503, "backendError", f"The zone '{zone}' is unavailable.")

    def _once(self, call):
        """Answer the call, unless its request id has an operation already."""
        request_id = call.parameters.get("requestId")
        key = (call.method, call.path, request_id)
        if request_id is not None:
            valid = re.fullmatch("(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", request_id)
            require(valid and uuid.UUID(request_id).int, "requestId", request_id, "Must be a non-zero UUID.")
            if key in self._by_request_id:
                return self._by_request_id[key]
        answer = self.handlers[call.method](call)
        if answer.get("kind") == "compute#operation":
            answer.setdefault("user", call.principal)
        if request_id:
            answer["clientOperationId"] = request_id
            self._by_request_id[key] = answer
        return answer
