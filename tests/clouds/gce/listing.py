"""Filters and pages."""

import base64
import re
from datetime import datetime, timedelta, timezone

from tests.clouds.gce import errors

_TERM = re.compile(r"""\s*([\w.-]+)(?:\s+(eq|ne)\s+|\s*(!=|=|:)\s*)("[^"]*"|'[^']*'|\S+)\s*""")
_BRACKETS = re.compile(r"""\s*(AND|OR)?\s*\(((?:"[^"]*"|'[^']*'|[^()"'])*)\)\s*""")


def timestamp(seconds):
    pacific = timezone(timedelta(hours=-8))
    return datetime.fromtimestamp(seconds, pacific).isoformat(timespec="milliseconds")


def matcher(text):
    """A filter as a predicate. As in Compute Engine, OR binds more tightly than AND."""
    refusal = errors.invalid("filter", text, "Invalid list filter expression.")
    if not text.strip():
        return lambda item: True
    if not text.lstrip().startswith("("):
        parts = [("", text)]
    elif _BRACKETS.sub("", text):
        raise refusal
    else:
        parts = _BRACKETS.findall(text)
    clauses, syntaxes = [], set()
    for joiner, part in parts:
        if not (term := _TERM.fullmatch(part)):
            raise refusal
        syntaxes.add(bool(term[2]))
        if joiner != "OR" or not clauses:
            clauses.append([])
        try:
            clauses[-1].append(_test(term[1], term[2] or term[3], term[4].strip("\"'")))
        except re.error:
            raise refusal from None
    if len(syntaxes) > 1:
        raise refusal
    return lambda item: all(any(test(item) for test in clause) for clause in clauses)


def _test(field, operator, wanted):
    pattern = re.compile(wanted if operator in ("eq", "ne") else re.escape(wanted))

    def test(item):
        for key in field.split("."):
            item = item.get(key) if isinstance(item, dict) else None
        if (operator, wanted) == (":", "*"):
            return item is not None
        text = str(item).lower() if isinstance(item, bool) else str(item)
        return bool(item is not None and pattern.fullmatch(text)) != (operator in ("ne", "!="))

    return test


def _page(query, items, page_size):
    if query.get("filter") and query.get("orderBy"):
        raise errors.bad_request("Specifying both a list filter and sort order is not supported.")
    size = query.get("maxResults") or 500
    if size > 500:
        raise errors.invalid("maxResults", size, "Must be less than or equal to 500")
    try:
        after = base64.urlsafe_b64decode(query.get("pageToken", "")).decode()
    except ValueError:
        raise errors.invalid("pageToken", query["pageToken"]) from None
    matches = matcher(query.get("filter", ""))
    rest = (item for item in items if item["selfLink"] > after and matches(item))
    rest = sorted(rest, key=lambda item: item["selfLink"])
    page = rest[: min(size, page_size)]
    if len(page) == len(rest):
        return page, {}
    return page, {"nextPageToken": base64.urlsafe_b64encode(page[-1]["selfLink"].encode()).decode()}


def listed(cloud, query, kind, items):
    page, more = _page(query, items, cloud.page_size)
    return {"kind": f"compute#{kind}List", **({"items": page} if page else {}), **more}


def paged(cloud, query, kind, items):
    """A page as the newer APIs give it."""
    start = int(query.get("pageToken") or 0)
    end = start + min(query.get("pageSize") or cloud.page_size, cloud.page_size)
    more = {"nextPageToken": str(end)} if end < len(items) else {}
    return {kind: items[start:end], **more} if items[start:end] else {}


def aggregated(cloud, query, kind, items):
    dead, sign = cloud.dead_zones, cloud.outage_sign
    if dead and sign == "error":
        raise errors.backend_error()
    items = (item for item in items if item["zone"].rpartition("/")[2] not in dead)
    page, more = _page(query, items, cloud.page_size)
    scopes = {}
    for zone in cloud.catalog.zones:
        found = [item for item in page if item["zone"].endswith("/" + zone)]
        message = f"There are no results for scope 'zones/{zone}' on this page."
        warning = {"warning": {"code": "NO_RESULTS_ON_PAGE", "message": message}}
        scopes[f"zones/{zone}"] = {kind + "s": found} if found else warning
    for zone in dead:
        del scopes[f"zones/{zone}"]
        if sign == "scope":
            scopes[f"zones/{zone}"] = {"warning": {"code": "UNREACHABLE"}}
        elif sign == "page":
            more["warning"] = {"code": "PARTIAL_SUCCESS"}
        else:
            more.setdefault("unreachables", []).append(f"zones/{zone}")
    return {"kind": f"compute#{kind}AggregatedList", "items": scopes, **more}
