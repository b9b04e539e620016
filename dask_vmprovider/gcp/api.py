"""Calls to Google Cloud: connections, retries, pages, batches and operations."""

from __future__ import annotations

import contextlib
import functools
import http.client
import json
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, TypeVar
from urllib.parse import urljoin

from dask_vmprovider.errors import (
    ConfigurationError,
    CredentialsError,
    NetworkError,
    TransientError,
    VMProviderError,
)
from dask_vmprovider.gcp import names
from dask_vmprovider.gcp.auth import LOG_IN, Login, gcloud_setting
from dask_vmprovider.gcp.errors import from_operation, from_reply, from_status_reply
from dask_vmprovider.gcp.outages import SOME_ZONES, is_partial, partial_listing
from dask_vmprovider.retry import pauses, retrying
from dask_vmprovider.transport.dialers import DialError

Json = dict[str, Any]
T = TypeVar("T")

ENDPOINT = "https://compute.googleapis.com/compute/v1/"
CALL_SECONDS = 60
WAIT_SECONDS = 140
"""``operations.wait`` may be silent for two minutes."""
OPERATION_SECONDS = 600
BATCH_SIZE = 500
"""The service takes 1,000, but then needs too long to answer."""


_VERSIONS = {"tpu": "v2"}
_ENDPOINTS = {"compute": ENDPOINT, "storage": "https://storage.googleapis.com/storage/v1/"}


def _default_endpoint(service: str) -> str:
    return _ENDPOINTS.get(service, f"https://{service}.googleapis.com/")


@functools.cache
def _resource(service: str, path: str) -> Any:
    """It is slow to make and only builds requests, so all clusters and threads share it."""
    import httplib2
    from googleapiclient.discovery import build

    if path:
        parent, _, name = path.rpartition(".")
        return getattr(_resource(service, parent), name)()
    return build(
        service,
        _VERSIONS.get(service, "v1"),
        http=httplib2.Http(),
        static_discovery=True,
        cache_discovery=False,
        client_options={"api_endpoint": _default_endpoint(service)},
    )


def schemas() -> Json:
    """Compute Engine's, as the installed client knows them."""
    from googleapiclient.discovery_cache import get_static_doc

    return dict(json.loads(get_static_doc("compute", "v1"))["schemas"])


class Api:
    """Thread-safe. Raises only our errors. All but `send` and `send_batch` retry."""

    def __init__(self, login: Login) -> None:
        self.project = login.project
        self._login = login
        self._endpoints: dict[str, str] = {}
        self._local = threading.local()

    def endpoint(self, service: str = "compute") -> str:
        if service not in self._endpoints:
            chosen = gcloud_setting("api_endpoint_overrides", service)
            self._endpoints[service] = (chosen or _default_endpoint(service)).rstrip("/") + "/"
        return self._endpoints[service]

    def request(self, method: str, **parameters: Any) -> Any:
        """Build Compute Engine's ``COLLECTION.VERB``, or another's ``SERVICE:COLLECTION.VERB``."""
        service, _, method = method.rpartition(":")
        if not service:
            service, parameters = "compute", {"project": self.project, **parameters}
        collection, _, verb = method.rpartition(".")
        build = getattr(_resource(service, collection), verb)
        try:
            request = build(**parameters)
        except TypeError as error:  # how the client refuses a malformed name
            raise ConfigurationError(f"A name is not valid in Google Cloud: {error}.") from error
        request.uri = self.endpoint(service) + request.uri.removeprefix(_default_endpoint(service))
        return request

    def call(self, method: str, **parameters: Any) -> Json:
        """A mutation must have a ``requestId``, which makes it safe to send twice."""
        request = self.request(method, **parameters)
        seconds = WAIT_SECONDS if method.endswith(".wait") else CALL_SECONDS
        return retrying(lambda: self.send(request, seconds))

    def items(self, method: str, fields: str, **parameters: Any) -> Iterator[Json]:
        """These fields of everything in a ``list``."""
        parameters["fields"] = f"nextPageToken,warning/code,items({fields})"
        for page in self.pages(method, **parameters):
            if is_partial(page):
                raise partial_listing([parameters.get("zone", SOME_ZONES)])
            yield from page.get("items", ())

    def pages(self, method: str, **parameters: Any) -> Iterator[Json]:
        while True:
            yield (page := self.call(method, **parameters))
            if not page.get("nextPageToken"):
                return
            parameters["pageToken"] = page["nextPageToken"]

    def batch(self, requests: Sequence[Any]) -> list[Json | VMProviderError]:
        """Each request's reply or error. Only the parts that met a passing fault are resent."""
        results: dict[int, Json | VMProviderError] = {}
        pending = list(range(len(requests)))

        def send_pending() -> None:
            for start in range(0, len(pending), BATCH_SIZE):
                chunk = pending[start : start + BATCH_SIZE]
                results.update(self.send_batch({index: requests[index] for index in chunk}))
            # What a busy resource means is for the caller to find out.
            pending[:] = [index for index in pending if type(results[index]) is TransientError]
            if pending:
                raise TransientError(f"{len(pending)} parts of a batch: {results[pending[0]]}")

        with contextlib.suppress(TransientError):
            retrying(send_pending)
        return [results[index] for index in range(len(requests))]

    def finish(self, operation: Json) -> Json:
        """Wait until an operation is done, which is not to say that it succeeded."""
        deadline = time.monotonic() + OPERATION_SECONDS
        collection, parameters = locate(operation)
        pause = pauses(0.1, 2)
        while operation["status"] != "DONE":
            asked = time.monotonic()
            if asked > deadline:
                raise TransientError(
                    f"Operation {operation['name']} on {names.path_of(operation['targetLink'])} "
                    f"is still {operation['status']} after {OPERATION_SECONDS} s.",
                    "`gcloud compute operations list` shows how it ends.",
                )
            operation = self.call(f"{collection}.wait", **parameters)
            if operation["status"] != "DONE":  # a busy server returns at once
                time.sleep(max(0, asked + next(pause) - time.monotonic()))
        return operation

    def finish_all(self, replies: Sequence[Json | VMProviderError]) -> list[Json | VMProviderError]:
        """Wait for a batch's operations, with one call a round and not one each."""
        results, pause = list(replies), pauses(0.1, 3)
        deadline = time.monotonic() + OPERATION_SECONDS
        while running := {
            index: locate(each)
            for index, each in enumerate(results)
            if isinstance(each, dict) and each["status"] != "DONE"
        }:
            if time.monotonic() > deadline:
                raise TransientError(
                    f"{len(running)} operations are unfinished after {OPERATION_SECONDS} s.",
                    "`gcloud compute operations list` shows how they end.",
                )
            time.sleep(next(pause))
            looks = [self.request(f"{name}.get", **where) for name, where in running.values()]
            for index, reply in zip(running, self.batch(looks), strict=True):
                results[index] = reply
        return results

    def complete(self, operation: Json) -> None:
        """Wait for an operation, and raise its error."""
        if error := self.failure(self.finish(operation)):
            raise error

    def failure(self, operation: Json) -> VMProviderError | None:
        return from_operation(operation, self.project)

    def token(self, renew: bool = False) -> str:
        """The access token in use, while it lasts."""
        credentials = self._login.credentials
        return str(credentials.token) if credentials.valid and not renew else self.fresh_token()[0]

    def fresh_token(self) -> tuple[str, float]:
        """An access token, and when it expires."""
        from google_auth_httplib2 import Request

        def refresh() -> Any:
            with self._translating():
                authorized = self._http(CALL_SECONDS)
                authorized.credentials.refresh(Request(authorized.http))
            return authorized.credentials

        credentials = retrying(lambda: self._with_newest_login(refresh))
        expiry = credentials.expiry
        expires = expiry.replace(tzinfo=UTC).timestamp() if expiry else time.time() + 3600
        return credentials.token, expires

    def send(self, request: Any, seconds: float = CALL_SECONDS) -> Json:
        """Try once."""
        return self._with_newest_login(lambda: self._execute(request, seconds))

    def _with_newest_login(self, attempt: Callable[[], T]) -> T:
        used = self._login.credentials
        try:
            return attempt()
        except CredentialsError:
            self._login.reload()
            if self._login.credentials is used:
                raise
        return attempt()

    def _execute(self, request: Any, seconds: float) -> Json:
        with self._translating(getattr(request, "methodId", "compute").partition(".")[0]):
            try:
                reply: Json = request.execute(http=self._http(seconds))
            except (KeyboardInterrupt, SystemExit):
                # Teardown comes next, and must not reuse a connection in mid-exchange.
                vars(self._local).pop("connections", None)
                raise
        return reply

    def send_batch(
        self, requests: Mapping[int, Any], seconds: float = CALL_SECONDS
    ) -> dict[int, Json | VMProviderError]:
        """Try once."""
        from googleapiclient.http import BatchHttpRequest

        results: dict[int, Json | VMProviderError] = {}

        def note(index: str, reply: Json, error: Any) -> None:
            results[int(index)] = reply if error is None else self._refusal(error)

        # The client's own batch address ignores an endpoint's scheme.
        address = urljoin(self.endpoint(), "../../batch/compute/v1")

        def attempt() -> None:
            batch = BatchHttpRequest(callback=note, batch_uri=address)
            for index, request in requests.items():
                batch.add(request, request_id=str(index))
            self._execute(batch, seconds)
            refusals = [each for each in results.values() if isinstance(each, CredentialsError)]
            if refusals and len(refusals) == len(requests):
                raise refusals[0]

        try:
            self._with_newest_login(attempt)
        except VMProviderError as error:
            return dict.fromkeys(requests, error)
        return results

    def _http(self, seconds: float) -> Any:
        from google_auth_httplib2 import AuthorizedHttp

        from dask_vmprovider.gcp.connection import Http

        # httplib2 is not thread-safe.
        connections = vars(self._local).setdefault("connections", {})
        if seconds not in connections:
            connections[seconds] = AuthorizedHttp(None, http=Http(timeout=seconds))
        connections[seconds].credentials = self._login.credentials
        return connections[seconds]

    def _refusal(self, error: Any, service: str = "compute") -> VMProviderError:
        if service != "compute":
            return from_status_reply(service, error.resp.status, error.content, self.project)
        return from_reply(error.resp.status, error.content, self.project)

    @contextlib.contextmanager
    def _translating(self, service: str = "compute") -> Iterator[None]:
        from google.auth.exceptions import GoogleAuthError, TransportError
        from googleapiclient.errors import BatchError, HttpError
        from httplib2 import HttpLib2Error

        broken = (OSError, http.client.HTTPException, HttpLib2Error, TransportError, BatchError)
        try:
            yield
        except ssl.SSLCertVerificationError as error:
            raise ConfigurationError(
                f"Google Cloud's certificate was not accepted ({error}).",
                "Behind a proxy that inspects TLS, set HTTPLIB2_CA_CERTS to its CA bundle.",
            ) from error
        except broken as error:
            if isinstance(error, DialError) and error.is_final:
                raise NetworkError(error.cause, error.remedy) from error
            # httplib2 would send the next request down the same half-used connection.
            for each in vars(self._local).pop("connections", {}).values():
                each.close()
            raise TransientError(
                f"No answer came from {self.endpoint(service)} ({type(error).__name__}: {error}).",
                "Check this computer's connection.",
            ) from error
        except HttpError as error:
            raise self._refusal(error, service) from error
        except GoogleAuthError as error:
            said = error.args[0] if error.args else type(error).__name__
            if error.retryable:
                raise TransientError(f"Google's login service failed ({said}).") from error
            raise CredentialsError(
                f"The Google Cloud credentials have expired or were revoked ({said}).", LOG_IN
            ) from error


def creation_time(resource: Json) -> float:
    return datetime.fromisoformat(resource["creationTimestamp"]).timestamp()


def locate(operation: Json) -> tuple[str, dict[str, str]]:
    """The collection that holds an operation, and the parameters that name it there."""
    project = names.part(names.path_of(operation["selfLink"]), "projects") or ""
    parameters = {"project": project, "operation": operation["name"]}
    for scope in ("zone", "region"):
        if scope in operation:
            return f"{scope}Operations", {**parameters, scope: names.last(operation[scope])}
    return "globalOperations", parameters
