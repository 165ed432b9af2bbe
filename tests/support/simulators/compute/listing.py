"""Filtering, ordering and paging, which all list methods share."""

import base64
import json

from .discovery import document
from .errors import invalid, invalid_field, require
from .filters import compile_filter

LARGEST_PAGE = 500


def page_of(resources, schema, parameters, page_size, *, aggregated=False):
    """Return one page of `resources`, and the fields that lead to the next."""
    text, order = parameters.get("filter", ""), parameters.get("orderBy", "")
    size = parameters.get("maxResults") or LARGEST_PAGE
    require(size <= LARGEST_PAGE, "maxResults", size, f"Must be less than or equal to {LARGEST_PAGE}.")
    require(order in ("", "name", "creationTimestamp desc"), "orderBy", order, "Unsupported sort order.")
    if text and order and not aggregated:
        raise invalid("Specifying both a list filter and sort order is not currently supported.")
    newest_first = order.endswith("desc")

    def key(resource):
        return [-int(resource.get("id", 0)) if newest_first else 0, resource["selfLink"]]

    matching = sorted(
        filter(compile_filter(text, document()["schemas"][schema]["properties"]), resources), key=key
    )
    if token := parameters.get("pageToken"):
        last = _last_key(token, text)
        matching = [resource for resource in matching if key(resource) > last]
    page = matching[: min(size, page_size)]
    if len(page) == len(matching):
        return page, {}
    return page, {
        "nextPageToken": base64.urlsafe_b64encode(json.dumps([text, key(page[-1])]).encode()).decode()
    }


def _last_key(token, filter_text):
    try:
        issued_for, last = json.loads(base64.urlsafe_b64decode(token))
    except (ValueError, TypeError):
        raise invalid_field("pageToken", token, "Supplied an invalid page token.") from None
    require(issued_for == filter_text, "pageToken", token, "The token belongs to another filter.")
    return last
