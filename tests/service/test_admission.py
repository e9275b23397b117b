import gc
import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from histovote.imaging.picture import Header
from histovote.imaging.windows import Windows
from histovote.model.model import Model
from histovote.service.admission import Admission, Reservation
from histovote.service.errors import HttpError
from histovote.service.uploads import Upload
from tests.serving import encode, form, wait_for
from tests.synthetic import make_tile

URL = "/api/v1/predict"
TILE = encode(make_tile())
REGION = encode(make_tile(size=1100), "JPEG")


@given(st.lists(st.tuples(st.integers(0, 1000), st.integers(1, 5000)), max_size=60))
def test_budgets_are_never_passed_and_all_comes_back(requests):
    admission = Admission(max_bytes=1000, max_tiles=160)
    with ExitStack() as stack:
        for size, tiles in requests:
            with suppress(HttpError):
                reservation = stack.enter_context(Reservation(admission, size))
                reservation.add_bytes(size)
                reservation.add_work(tiles)
            assert admission.bytes.used <= 1000
            assert admission.tiles.used <= 160
    assert admission.bytes.used == admission.tiles.used == 0


@pytest.mark.parametrize(("size", "tiles"), [(100, 1), (1, 10**6)])
def test_large_requests_leave_room_for_a_small_one(size, tiles):
    admission = Admission(max_bytes=1000, max_tiles=160)
    with ExitStack() as stack:

        def enter(size, tiles):
            reservation = stack.enter_context(Reservation(admission, size))
            reservation.add_bytes(size)
            reservation.add_work(tiles)

        with pytest.raises(HttpError):
            for _ in range(20):
                enter(size, tiles)
        enter(5, 1)


def test_a_body_larger_than_the_queue_and_a_small_one_do_not_shut_each_other_out():
    admission = Admission(max_bytes=1600, max_tiles=160)
    with Reservation(admission, 50) as early, Reservation(admission, 2000) as large:
        early.add_bytes(50)
        large.add_bytes(2000)
        with Reservation(admission, 50) as late:
            late.add_bytes(50)
        with pytest.raises(HttpError), Reservation(admission, 500):
            pass


def test_an_idle_service_takes_a_request_larger_than_its_queue(start):
    client = start(queue_tiles=2, queue_mb=1)
    assert client.post(URL, files=form([encode(make_tile(size=256), "BMP")] * 8)).status_code == 200


@pytest.mark.parametrize(
    ("limit", "held"),
    [({"queue_tiles": 2}, TILE), ({"queue_mb": 1}, encode(make_tile(size=640), "BMP"))],
    ids=["work", "bytes"],
)
def test_a_full_queue_answers_503_and_probes_still_answer(start, gate, limit, held):
    client = start(**limit)
    with ThreadPoolExecutor() as threads:
        first = threads.submit(client.post, URL, content=held)
        wait_for(lambda: gate.batches)
        refused = client.post(URL, content=held)
        probes = [client.get(path).status_code for path in ("/health/live", "/health/ready", "/metrics")]
        gate.opened.set()
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "overloaded")
    assert refused.headers["retry-after"] == "1"
    assert probes == [200, 200, 200]
    assert first.result().status_code == client.post(URL, content=TILE).status_code == 200


@pytest.mark.parametrize("side", [640, 1100])
def test_small_files_of_many_windows_are_charged_as_their_windows(start, gate, side):
    client = start(queue_tiles=16 * 10)
    image = encode(make_tile(size=side), "JPEG", quality=5)
    with ExitStack() as stack:
        for _ in range(15):
            stack.enter_context(Reservation(client.app.state.service.admission, 0)).add_work(10)
        gate.opened.set()
        assert client.post(URL, content=image).status_code == 503
        assert not gate.batches
        assert client.post(URL, content=TILE).status_code == 200


@pytest.mark.parametrize(("limit", "scored"), [("MAX_WINDOWS", True), ("MAX_REGION_PIXELS", False)])
def test_one_request_can_ask_for_only_so_much_work(client, gate, monkeypatch, limit, scored):
    monkeypatch.setattr(f"histovote.service.admission.{limit}", {"MAX_WINDOWS": 1000}.get(limit, 4_000_000))
    gate.opened.set()
    response = client.post(URL, files=form([REGION] * 4))
    assert (response.status_code, response.json()["error"]["code"]) == (413, "too_much_work")
    assert bool(gate.batches) == scored
    assert client.post(URL, files=form([REGION] * 3)).status_code == 200


def test_no_upload_outlives_its_request_however_that_ends(client, monkeypatch):
    def held():
        objects = gc.get_objects()
        files = [each for each in objects if type(each) is io.BytesIO and not each.closed and each.getvalue() == tiff]
        return files + [each for each in objects if type(each) in (Upload, Header, Windows)]

    tiff = encode(make_tile(size=1100), "TIFF", compression="tiff_lzw")
    gc.freeze()  # Hides what other tests hold.
    gc.disable()
    try:
        assert client.post(URL, files=form([TILE, b"bad", REGION, REGION[:5000], tiff])).status_code == 200
        whole = client.build_request("POST", URL, files=form([TILE, TILE]))
        headers = {"content-type": whole.headers["content-type"]}
        assert client.post(URL, content=whole.read()[:-50], headers=headers).status_code == 400
        monkeypatch.setattr(Model, "score", lambda *_, **__: 1 / 0)
        for file in (TILE, REGION):
            assert client.post(URL, files=form([file, file])).status_code == 500
        wait_for(lambda: not held(), 5)
    finally:
        gc.enable()
        gc.unfreeze()
