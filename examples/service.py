"""Serve the image pipeline over HTTP, for photos of any size, and with --model a classifier too.

curl --data-binary @photo.jpg http://127.0.0.1:8000/edges -o edges.png
curl --data-binary @photo.jpg http://127.0.0.1:8000/classify
"""

import io
import socket
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

import anyio
import cli
import image_pipeline
import numpy as np
import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from PIL import Image
from starlette.requests import ClientDisconnect

from runtime import Busy, DeviceError, OutOfMemory, Runner
from scheduler import Graph


@dataclass(frozen=True)
class Limits:
    side: int = 4096  # a larger photo is scaled down to fit
    upload_bytes: int = 32 << 20
    pixels: int = 64_000_000  # a small file can unpack to gigabytes
    seconds: float = 30  # from the first byte of a request to its answer
    instances: int = 2  # runs on the device at once
    waiting: int = 8  # runs in line behind those
    batch: int = 16  # photos that the classifier takes in one run
    requests: int = 32  # in any stage, which bounds the memory that uploads and photos hold


def create_app(policy, limits, classifier=None):
    codecs = anyio.CapacityLimiter(4)
    places = anyio.CapacityLimiter(limits.requests)

    @asynccontextmanager
    async def lifespan(app):
        g = Graph()
        image_pipeline.build(g, (g.size(limits.side, "height"), g.size(limits.side, "width")))
        async with Runner(policy) as runner:
            app.state.plan = await g.compile(
                runner, instances=limits.instances, max_waiting=limits.waiting
            )
            if classifier:
                app.state.classify = await classifier.open(
                    runner, limits.batch, instances=limits.instances
                )
            yield

    app = FastAPI(title="Edges", lifespan=lifespan)

    in_thread = partial(anyio.to_thread.run_sync, limiter=codecs)

    @asynccontextmanager
    async def upload(request):
        """Give the request's body, and turn whatever goes wrong with it into a status."""
        try:
            if not places.available_tokens:
                raise Busy(f"{limits.requests} requests are already being served")
            async with places:
                with anyio.fail_after(limits.seconds):
                    yield await receive(request, limits.upload_bytes)
        except (Busy, OutOfMemory, DeviceError) as error:
            raise HTTPException(503, str(error), {"Retry-After": "1"}) from None
        except TimeoutError:
            raise HTTPException(504, f"no answer within {limits.seconds} s") from None
        except ClientDisconnect:
            raise HTTPException(400, "the upload was cut short") from None

    @app.post("/edges")
    async def edges(request: Request):
        """The body is a photo, and the answer a PNG."""
        async with upload(request) as body:
            photo = await in_thread(lambda: shrunk(decode(body, limits), limits.side))
            result = await app.state.plan(photo=photo)
            return Response(await in_thread(encode, result["picture"]), media_type="image/png")

    @app.post("/classify")
    async def classify(request: Request):
        """The body is a photo, and the answer its five likeliest classes."""
        if not classifier:
            raise HTTPException(404, "start the service with --model to classify photos")
        async with upload(request) as body:
            photo = await in_thread(lambda: classifier.resized(decode(body, limits, True)))
            top = await app.state.classify(photo=photo)
        pairs = zip(top["classes"].tolist(), top["chances"].tolist(), strict=True)
        return [{"class": k, "label": classifier.labels[k], "chance": p} for k, p in pairs]

    @app.get("/health")
    async def health():
        plan = app.state.plan
        healthy = plan.runner.healthy
        report = {"healthy": healthy, "device": plan.runner.device.name}
        return JSONResponse(report | plan.statistics()._asdict(), 200 if healthy else 503)

    return app


async def receive(request, limit):
    """The bytes are counted as they come, since a chunked body declares no length."""
    too_large = HTTPException(413, f"the upload is over {limit:,} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise HTTPException(415, "send the photo itself as the body, not a form")
    body = io.BytesIO()
    async for chunk in request.stream():
        if body.tell() + len(chunk) > limit:
            raise too_large
        body.write(chunk)
    return body


def decode(body, limits, in_colour=False):
    try:
        return image_pipeline.load(body, limits.pixels, in_colour)
    except Image.DecompressionBombError as error:
        raise HTTPException(413, str(error)) from None
    except ValueError as error:
        raise HTTPException(400, str(error)) from None


def shrunk(photo, side):
    if max(photo.shape) <= side:
        return photo
    image = Image.fromarray(photo)
    image.thumbnail((side, side), Image.Resampling.BOX, reducing_gap=None)
    return np.asarray(image)


def encode(picture):
    file = io.BytesIO()
    Image.fromarray(picture).save(file, "PNG", compress_level=1)
    return file.getvalue()


async def main(options):
    if not 0 <= options.port <= 65535:
        raise ValueError(f"a port is from 0 to 65535, not {options.port}")
    if options.weights and not options.model:
        raise ValueError("--weights needs the --model that they are for")
    classifier = None
    async with Runner(options.policy) as runner:  # so that a missing device is not a server's log
        if options.model:
            from classifier import Classifier

            classifier = Classifier(runner, options.model, options.weights)
        app = create_app(runner.policy, Limits(side=options.side), classifier)
    with socket.create_server(("127.0.0.1", options.port)) as listener:
        print(f"POST photos to http://127.0.0.1:{listener.getsockname()[1]}/edges", flush=True)
        await uvicorn.Server(uvicorn.Config(app, lifespan="on")).serve([listener])


if __name__ == "__main__":
    parser = cli.arguments(__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free port")
    parser.add_argument(
        "--side", type=cli.positive, default=Limits.side, help="larger photos are scaled to fit"
    )
    parser.add_argument("--model", help="a torchvision architecture, such as resnet18")
    parser.add_argument("--weights", help="its state dict, from torch.save (default: random)")
    cli.run(main, parser)
