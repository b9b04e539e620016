"""Calls to Azure Resource Manager, as plain JSON: retries, pages and operations."""

from __future__ import annotations

import collections
import functools
import threading
import time
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, urlencode

from dask_vmprovider.agent.clouds import azure_release
from dask_vmprovider.azure import errors, names
from dask_vmprovider.azure.auth import Login
from dask_vmprovider.azure.names import Json
from dask_vmprovider.errors import (
    APIDisabledError,
    ConfigurationError,
    PermissionDeniedError,
    TransientError,
    VMProviderError,
)
from dask_vmprovider.retry import pauses, retrying

if TYPE_CHECKING:
    import requests

_TIMEOUTS = 10, 120
_LONGEST_THROTTLE = 30
_QUEUE_SECONDS = 120
_OPERATION_SECONDS = 600
_CONNECTIONS = 64


class Reply(NamedTuple):
    status: int
    body: Json
    operation: str | None
    """The URL that tells how the call ends, if it goes on."""


class Api:
    def __init__(self, subscription: str | None) -> None:
        self.login = Login(subscription)
        self._subscription: str | None = None
        self._lock = threading.Lock()
        self._served: collections.Counter[str] = collections.Counter()

    @functools.cached_property
    def session(self) -> requests.Session:
        import requests.adapters

        session = requests.Session()
        for scheme in ("http://", "https://"):
            session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=_CONNECTIONS))
        return session

    @property
    def subscription_id(self) -> str:
        with self._lock:
            self._subscription = self._subscription or self.login.subscription() or self._only_one()
            return self._subscription

    @property
    def subscription(self) -> str:
        return f"/subscriptions/{self.subscription_id}"

    def group(self, name: str) -> str:
        return f"{self.subscription}/resourceGroups/{name}"

    def attempt(self, method: str, path: str, body: Json | None = None, **query: str) -> Reply:
        """Send it once. ``path`` may also be a URL that Azure gave."""
        url = path if "://" in path else _url(path, query)
        try:
            return self._send_in_turn(method, url, body, token := self.login.token())
        except VMProviderError as error:
            if errors.refusal_of(error).status != 401:
                raise
        self.login.forget(token)
        return self._send_in_turn(method, url, body, self.login.token())

    def call(self, method: str, path: str, body: Json | None = None, **query: str) -> Reply:
        """With retries. As Azure's own tools do, it registers a service on its first use."""
        send = functools.partial(self.attempt, method, path, body, **query)
        try:
            return retrying(send)
        except APIDisabledError as error:
            self.register(errors.namespace_in(errors.refusal_of(error)))
        return retrying(send)

    def find(self, path: str, **query: str) -> Json | None:
        """None if it does not exist, as nothing does of a service that was never registered."""
        try:
            return retrying(lambda: self.attempt("GET", path, None, **query)).body
        except ConfigurationError as error:
            refusal = errors.refusal_of(error)
            is_absent = refusal.status == 404 and refusal.code != "SubscriptionNotFound"
            if is_absent or isinstance(error, APIDisabledError):
                return None
            raise

    def pages(self, path: str, **query: str) -> list[Json]:
        return self._items(self.call("GET", path, None, **query).body)

    def existing(self, path: str, **query: str) -> list[Json]:
        """As ``pages``, but empty if the resource group or the registration is missing."""
        return self._items(self.find(path, **query) or {})

    def put(self, path: str, body: Json) -> Json:
        """Create something, and wait until it can be used."""

        def create() -> Json:
            reply = self.call("PUT", path, body)
            self.finish(reply)
            return reply.body

        return retrying(create, attempts=3)

    def delete(self, path: str, **query: str) -> Reply:
        """Azure answers 204 for what is not there, and 404 if its group is not."""
        try:
            return retrying(lambda: self.attempt("DELETE", path, None, **query))
        except ConfigurationError as error:
            if errors.refusal_of(error).status != 404:
                raise
        return Reply(204, {}, None)

    def finish(self, reply: Reply) -> None:
        """Wait for the call's operation, and raise its error."""
        deadline, pause = time.monotonic() + _OPERATION_SECONDS, pauses(0.2, 5)
        while reply.operation:
            operation = self.call("GET", reply.operation).body
            status = str(operation.get("status", "")).lower()
            if status == "succeeded":
                return
            if status in ("failed", "canceled"):
                raise errors.translate(400, {"error": {"code": "Canceled"}, **operation})
            if time.monotonic() > deadline:
                raise TransientError("Azure did not finish an operation.", "Try again soon.")
            time.sleep(next(pause))

    def register(self, namespace: str) -> None:
        """Registration is free, and is done once for a subscription."""
        path = f"{self.subscription}/providers/{namespace}"
        deadline, pause = time.monotonic() + _OPERATION_SECONDS, pauses(0.2, 5)
        try:
            state = retrying(lambda: self.attempt("POST", f"{path}/register")).body
        except PermissionDeniedError as error:
            raise APIDisabledError(
                f"This subscription has not registered {namespace}, and you may not do it.",
                f"Have an administrator run `az provider register --namespace {namespace}`.",
            ) from error
        while state.get("registrationState") != "Registered":
            if time.monotonic() > deadline:
                raise TransientError(f"{namespace} is still being registered.", "Try again soon.")
            time.sleep(next(pause))
            state = self.find(path) or {}

    def _items(self, page: Json) -> list[Json]:
        items = list(page.get("value") or ())
        while link := page.get("nextLink"):
            page = self.call("GET", link).body
            items += page.get("value") or ()
        return items

    def _only_one(self) -> str:
        listed = self.pages(f"{azure_release.endpoint()}/subscriptions?api-version=2022-12-01")
        found = [each["subscriptionId"] for each in listed if each.get("state") == "Enabled"]
        if len(found) != 1:
            raise ConfigurationError(
                f"This login has {len(found)} subscriptions, and none is chosen.",
                "Pass subscription_id, or run `az account set --subscription ID`.",
            )
        return str(found[0])

    def _send_in_turn(self, method: str, url: str, body: Json | None, token: str) -> Reply:
        """A throttle uses up no retry while our other calls of the kind are getting through."""
        deadline = time.monotonic() + _QUEUE_SECONDS
        while True:
            served = self._served[method]
            try:
                reply = self._send(method, url, body, token)
            except TransientError as error:
                is_queued = errors.refusal_of(error).status == 429 and self._served[method] > served
                if not is_queued or time.monotonic() > deadline:
                    raise
            else:
                self._served[method] += 1
                return reply

    def _send(self, method: str, url: str, body: Json | None, token: str) -> Reply:
        import requests

        def sign(request: Any) -> Any:  # as a header, an entry of ~/.netrc would replace it
            request.headers["Authorization"] = f"Bearer {token}"
            return request

        try:
            response = self.session.request(method, url, json=body, auth=sign, timeout=_TIMEOUTS)
        except requests.RequestException as error:
            raise TransientError(
                f"Azure did not answer ({type(error).__name__}).",
                "Check this computer's connection, and its proxy settings.",
            ) from None
        try:
            data = response.json() if response.content else {}
        except ValueError:  # such as a gateway's page
            if response.ok:
                raise TransientError("Azure's reply was not JSON.", "Check your proxy.") from None
            data = {"message": response.reason}
        if not response.ok:
            wait = response.headers.get("Retry-After", "")
            if response.status_code == 429 and wait.isdecimal():
                time.sleep(min(int(wait), _LONGEST_THROTTLE))
            raise errors.translate(response.status_code, data)
        data = data if isinstance(data, dict) else {"value": data}
        return Reply(response.status_code, data, response.headers.get("Azure-AsyncOperation"))


def _url(path: str, query: dict[str, str]) -> str:
    kind = path.rpartition("/providers/")[2]
    is_resource = "/" in kind and not kind.endswith("/register")
    version = names.api_version(kind if is_resource else "")
    # OData's own parameters begin with a dollar.
    given = {f"${k}" if k in ("filter", "top", "orderby") else k: v for k, v in query.items()}
    encoded = urlencode({"api-version": version, **given}, quote_via=quote, safe="$")
    return f"{azure_release.endpoint()}{quote(path)}?{encoded}"
