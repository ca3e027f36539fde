"""The service example, over a real loopback socket."""

import asyncio
import io
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import numpy as np
import pytest
import simulator
from conftest import SIMULATED
from PIL import Image
from support import ROOT, import_torchvision, until
from test_examples import GREY, ODD_EXIF, assert_draws, encoded

from runtime import Runner, host_task

sys.path.insert(0, str(ROOT / "examples"))

httpx, uvicorn = pytest.importorskip("httpx"), pytest.importorskip("uvicorn")
service = pytest.importorskip("service")

PHOTO = encoded(Image.fromarray(GREY), "PNG")


@asynccontextmanager
async def serving(policy, classifier=None, **limits):
    app = service.create_app(policy, service.Limits(side=64, **limits), classifier)
    server = uvicorn.Server(uvicorn.Config(app, lifespan="on", log_config=None, ws="none"))
    watched = simulator.watch_thread(True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        task = asyncio.ensure_future(server.serve([listener]))
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            async with httpx.AsyncClient(base_url=url, timeout=100, trust_env=False) as client:
                assert (await client.get("/health")).json()["healthy"]
                client.plan, client.state = app.state.plan, app.state
                yield client
        finally:
            server.should_exit = True
            await task
            simulator.watch_thread(watched)


def picture(response):
    assert response.status_code == 200, response.text
    with Image.open(io.BytesIO(response.content)) as image:
        return np.asarray(image)


async def send(client, body, declared):
    """A request on a bare socket, which the test can abandon at any point."""
    reader, writer = await asyncio.open_connection("127.0.0.1", client.base_url.port)
    head = f"POST /edges HTTP/1.1\r\nHost: test\r\nContent-Length: {declared}\r\n\r\n"
    writer.write(head.encode() + body)
    await writer.drain()
    return reader, writer


async def test_concurrent_photos_of_any_size_each_get_their_own_picture(policy):
    rng = np.random.default_rng(0)
    shapes = [(64, 64), (1, 1), (3, 50), (41, 2), (17, 19), (30, 31)]
    photos = [rng.integers(256, size=shape, dtype="uint8") for shape in shapes]
    async with serving(policy) as client:
        loads = client.plan.runner.stats.loads
        posts = [client.post("/edges", content=encoded(Image.fromarray(p), "PNG")) for p in photos]
        for response, photo in zip(await asyncio.gather(*posts), photos, strict=True):
            assert_draws(picture(response), photo)
        doubled = Image.fromarray(photos[0][:20].repeat(2, 0).repeat(2, 1))
        response = await client.post("/edges", content=encoded(doubled, "PNG"))
        assert_draws(picture(response), photos[0][:20])
        assert client.plan.runner.stats.loads == loads


async def test_concurrent_photos_are_classified_in_batches_as_eager_pytorch_would(policy, tmp_path):
    if policy in SIMULATED:
        pytest.skip("PyTorch cannot use a simulated device")
    torchvision, torch = import_torchvision(), pytest.importorskip("torch")
    from classifier import Classifier

    torch.manual_seed(0)
    model = torchvision.models.resnet18().eval().requires_grad_(False)
    torch.save(model.state_dict(), weights := tmp_path / "weights.pth")
    async with Runner(policy) as runner:
        classifier = Classifier(runner, "resnet18", weights)
        with pytest.raises(ValueError, match="is not a state dict of alexnet"):
            Classifier(runner, "alexnet", weights)
    sample = Image.open(io.BytesIO(service.image_pipeline.SAMPLE.read_bytes()))
    photos = [sample.crop((20 * k, 0, 512, 100 + 45 * k)) for k in range(9)]
    photos += [sample.convert("L"), sample.convert("P"), sample.resize((1, 1))]
    bodies = [encoded(photo, "PNG") for photo in photos]
    async with serving(policy, classifier, batch=4) as client:
        posts = [client.post("/classify", content=body) for body in [*bodies, b"words"]]
        *responses, refused = await asyncio.gather(*posts)
        calls, runs, _ = client.state.classify.statistics()
        sliver = encoded(Image.new("RGB", (60_000, 1)), "PNG")
        assert (await client.post("/classify", content=sliver)).status_code == 200
    assert refused.status_code == 400 and runs < calls == len(photos)
    prepare = torchvision.models.ResNet18_Weights.DEFAULT.transforms()
    for response, photo in zip(responses, photos, strict=True):
        want = model(prepare(photo.convert("RGB"))[None])[0].softmax(0)
        classes, chances = ([each[key] for each in response.json()] for key in ("class", "chance"))
        np.testing.assert_allclose(chances, want.topk(5).values, rtol=5e-3)
        np.testing.assert_allclose(chances, want[classes], rtol=5e-3)


async def test_a_bad_upload_is_refused_with_the_cause():
    async def chunks():
        for _ in range(20):
            yield bytes(1000)

    bomb = encoded(Image.new("1", (3000, 3000)), "PNG")
    async with serving("thread", upload_bytes=10_000, pixels=1_000_000) as client:
        for content, status, cause in [
            (b"", 400, "not an image"),
            (b"words", 400, "not an image"),
            (PHOTO[:60], 400, "truncated"),
            (bytes(10_001), 413, "10,000 bytes"),
            (chunks(), 413, "10,000 bytes"),
            (bomb, 413, "3000 x 3000"),
        ]:
            response = await client.post("/edges", content=content)
            assert (response.status_code, cause in response.json()["detail"]) == (status, True)
        assert (await client.post("/edges", files={"photo": PHOTO})).status_code == 415
        odd = encoded(Image.fromarray(GREY), "PNG", exif=ODD_EXIF)
        assert_draws(picture(await client.post("/edges", content=odd)), np.rot90(GREY, -1))
        assert_draws(picture(await client.post("/edges", content=PHOTO)), GREY)


async def test_clients_that_disconnect_leave_nothing_behind(policy, caplog):
    async with serving(policy, requests=16) as client:
        for turn in range(8):
            _, writer = await send(client, PHOTO[: 30 if turn % 2 else None], len(PHOTO))
            writer.close()
            await writer.wait_closed()
        assert_draws(picture(await client.post("/edges", content=PHOTO)), GREY)
        await until(lambda: not client.plan.statistics().running)
        health = (await client.get("/health")).json()
        assert (health["healthy"], health["failed"]) == (True, 0)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


async def test_a_stalled_upload_holds_its_place_only_until_the_timeout():
    async with serving("thread", requests=1, seconds=1) as client:
        reader, writer = await send(client, PHOTO[:30], len(PHOTO))
        await client.get("/health")
        assert (await client.post("/edges", content=PHOTO)).status_code == 503
        assert b" 504 " in await reader.readline()
        writer.close()
        await writer.wait_closed()
        assert_draws(picture(await client.post("/edges", content=PHOTO)), GREY)


async def test_a_busy_plan_answers_503_and_recovers(policy):
    async with serving(policy, instances=1, waiting=0) as client:
        runner, release = client.plan.runner, asyncio.Event()

        async def fill_late(values):
            await release.wait()

        # A run whose input is not ready holds the only instance.
        late = runner.zeros((4, 4), "float32")
        await runner.queue().submit(host_task(fill_late, late))
        run = await client.plan.submit(photo=late)
        response = await client.post("/edges", content=PHOTO)
        release.set()
        await run
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert_draws(picture(await client.post("/edges", content=PHOTO)), GREY)


@pytest.mark.parametrize("policy", SIMULATED[:1])
async def test_a_device_fault_shows_in_the_health_route(policy):
    async with serving(policy) as client:
        simulator.fault()
        assert (await client.post("/edges", content=PHOTO)).status_code == 503
        assert (await client.get("/health")).status_code == 503


def test_the_service_starts_with_one_command_and_stops_on_an_interrupt():
    line = [sys.executable, ROOT / "examples" / "service.py", "--port", "0"]
    with subprocess.Popen(
        line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert_draws(
                picture(httpx.post(url, content=PHOTO, timeout=100, trust_env=False)), GREY
            )
        finally:
            server.send_signal(signal.SIGINT)
        _, log = server.communicate(timeout=60)
    assert "shutdown complete" in log and "Traceback" not in log
