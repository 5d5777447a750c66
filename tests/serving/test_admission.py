import asyncio
import contextlib
import pickle

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from faultline.serving.admission import AdmissionMiddleware, UploadBudget, UploadLimits
from faultline.serving.ray_proxy import LIMITS_PATH, ProxyAdmissionMiddleware

MEBIBYTE = 2**20
LIMITS = UploadLimits(max_megabytes=512, max_inflight_megabytes=640, upload_timeout_seconds=1)


async def echo_body(scope, receive, send):
    await Response(await Request(scope, receive).body())(scope, receive, send)


def post_content(app, content):
    async def send_request():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return await client.post("http://localhost/", content=content)

    return asyncio.run(send_request())


@given(st.lists(st.tuples(st.integers(0, 600 * MEBIBYTE), st.booleans()), max_size=64))
def test_budget_is_never_exceeded_and_is_fully_released(uploads):
    budget, held_bytes = UploadBudget(), 0
    with contextlib.ExitStack() as stack:
        for size, is_declared in uploads:
            with contextlib.suppress(HTTPException), contextlib.ExitStack() as upload:
                reserve = upload.enter_context(budget.reserve_bytes(size * is_declared, LIMITS))
                reserve(size // 2)
                reserve(size)
                held_bytes += size
                stack.push(upload.pop_all())
            assert budget.used_bytes == held_bytes <= 640 * MEBIBYTE
    assert budget.used_bytes == 0


@pytest.mark.parametrize("declared_megabytes", [1, 10, 60, 65, 128, 284, 512])
def test_64_stalled_uploads_leave_room_for_an_ordinary_one(declared_megabytes):
    budget = UploadBudget()
    with contextlib.ExitStack() as stack:
        for _ in range(64):
            with contextlib.suppress(HTTPException):
                stack.enter_context(budget.reserve_bytes(declared_megabytes * MEBIBYTE, LIMITS))(1)
        used_before = budget.used_bytes
        stack.enter_context(budget.reserve_bytes(30 * MEBIBYTE, LIMITS))(30 * MEBIBYTE)
        assert budget.used_bytes == used_before + 30 * MEBIBYTE


def test_budget_below_the_request_limit_still_admits_one_full_request():
    budget, limits = UploadBudget(), UploadLimits(1024, 640, 1)
    with budget.reserve_bytes(1024 * MEBIBYTE, limits), pytest.raises(HTTPException) as error:
        assert budget.used_bytes == 1024 * MEBIBYTE
        budget.reserve_bytes(1024 * MEBIBYTE, limits).__enter__()
    assert error.value.status_code == 503 and "serve.max_inflight_megabytes" in error.value.detail


@pytest.mark.parametrize("size", [0, 1, 4 * MEBIBYTE, 8 * MEBIBYTE + 1])
def test_admitted_body_reaches_the_application_unchanged(size):
    body = (bytes(range(251)) * (size // 251 + 1))[:size]
    assert post_content(AdmissionMiddleware(echo_body, LIMITS), body).content == body


def test_upload_below_the_minimum_rate_times_out():
    async def iterate_slowly():
        for _ in range(100):
            yield b"x"
            await asyncio.sleep(0.1)

    response = post_content(AdmissionMiddleware(echo_body, LIMITS), iterate_slowly())
    assert response.status_code == 408 and "KiB/s" in response.json()["detail"]


def test_proxy_releases_a_chunk_only_after_the_previous_one_is_pickled():
    received = []

    async def read_eagerly(scope, receive, send):
        if scope["path"] == LIMITS_PATH:
            return await JSONResponse(vars(LIMITS))(scope, receive, send)
        first_message = await receive()
        next_message = asyncio.create_task(receive())
        await asyncio.wait([next_message], timeout=0.2)
        assert not next_message.done()
        received.extend([pickle.loads(pickle.dumps(first_message)), await next_message])
        return await Response()(scope, receive, send)

    post_content(ProxyAdmissionMiddleware(read_eagerly), bytes(5 * MEBIBYTE))
    sizes = [(type(message), len(message["body"])) for message in received]
    assert sizes == [(dict, 4 * MEBIBYTE), (dict, MEBIBYTE)]
