"""The service's errors: those it answers with at once, and those it puts in an operation."""

from tests.support.simulators.server import ApiError

STOCK_OUT_CODES = (
    "ZONE_RESOURCE_POOL_EXHAUSTED",
    "ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS",
    "RESOURCE_POOL_EXHAUSTED",
    "INSUFFICIENT_CAPACITY",
)
NO_STOCK = "The zone '{}' does not have enough resources available to fulfill the request."
# For each code in an operation: the HTTP status it reports, and its message about a resource.
OPERATION_ERRORS = dict.fromkeys(STOCK_OUT_CODES, (503, NO_STOCK)) | {
    "QUOTA_EXCEEDED": (403, "Quota exceeded for '{}'."),
    "VM_MIN_COUNT_NOT_REACHED": (503, "The requested minimum count of VMs could not be created in '{}'."),
    "RESOURCE_ALREADY_EXISTS": (409, "The resource '{}' already exists"),
    "RESOURCE_NOT_FOUND": (404, "The resource '{}' was not found"),
    "IP_SPACE_EXHAUSTED": (400, "IP space of '{}' is exhausted."),
    "IP_SPACE_EXHAUSTED_WITH_DETAILS": (400, "IP space of '{}' is exhausted."),
    "RESOURCE_OPERATION_RATE_EXCEEDED": (403, "Operation rate exceeded for resource '{}'."),
    "UNSUPPORTED_OPERATION": (400, "Instance failed to start due to preemption."),
    "OPERATION_CANCELED_BY_USER": (400, "The operation on '{}' was canceled by a user."),
    "INTERNAL_ERROR": (503, "Internal error for '{}'. Please try again or contact Google Support."),
}


def operation_error(code, resource):
    return {"code": code, "message": OPERATION_ERRORS[code][1].format(resource)}


def quota_error(metric, limit, region):
    details = {"metricName": f"compute.googleapis.com/{metric.lower()}", "limit": limit}
    details |= {
        "limitName": f"{metric.replace('_', '-')}-per-project-region",
        "dimensions": {"region": region},
    }
    return {
        "code": "QUOTA_EXCEEDED",
        "message": f"Quota '{metric}' exceeded.  Limit: {limit:.1f} in region {region}.",
        "errorDetails": [{"quotaInfo": details}],
    }


def at_once(error):
    """The immediate form of an operation's stock-out or quota error."""
    if error["code"] == "QUOTA_EXCEEDED":
        return ApiError(403, "quotaExceeded", error["message"], "usageLimits")
    return ApiError(503, "insufficientCapacity", error["message"])


def invalid(message, reason="invalid"):
    return ApiError(400, reason, message)


def invalid_field(field, value, why):
    return invalid(f"Invalid value for field '{field}': '{str(value)[:200]}'. {why}")


def require(condition, field, value, why):
    if not condition:
        raise invalid_field(field, value, why)


def not_found(path):
    return ApiError(404, "notFound", f"The resource '{path}' was not found")


def not_ready(path):
    return invalid(f"The resource '{path}' is not ready", reason="resourceNotReady")


def rate_limited(message="Rate Limit Exceeded"):
    return ApiError(403, "rateLimitExceeded", message, "usageLimits")


def api_disabled(project):
    message = f"Compute Engine API has not been used in project {project} before or it is disabled."
    return ApiError(403, "accessNotConfigured", message, "usageLimits")


def forbidden(permission, path):
    return ApiError(403, "forbidden", f"Required '{permission}' permission for '{path}'")
