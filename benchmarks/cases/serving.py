"""Concurrent requests that share runs, beside the best that a caller with full batches can do."""

from functools import partial

import numpy as np

from benchmarks.cases import case
from benchmarks.cases.arrays import features
from benchmarks.harness import OURS
from benchmarks.peers import LIBRARIES, Work, ours
from runtime import torch_task
from scheduler import Graph

BATCH = 32


@case
async def batching(bench):
    n, requests = (999, BATCH) if bench.quick else (16_384, 10 * BATCH)
    row = bench.row(f"Request: {n:,} host values, from 32 clients, batched", per=requests)
    g, values = Graph(), bench.random(n)
    batch = g.size(BATCH)
    g.output("features", features(ours(g), g.input("x", (batch, n), "float32")).T)
    plan = await row.compile(g)
    for name, call in [
        (OURS, partial(plan.batched(batch), x=values)),
        (f"{OURS}, a run for each", partial(plan, x=values[None])),
    ]:
        role = "ours" if name == OURS else "other"
        await row.time(name, partial(row.crowd, [call] * BATCH), role, lambda out: out["features"])
    await row.peers(Work(features, uploaded=[values], loops="features"), clients=BATCH)
    if bench.gpu:
        row.target(2.2, "the fastest awaited peer", role="awaited")


@case
async def resnet(bench):
    if not bench.wants("torch"):
        return
    side, most = (32, 2) if bench.quick else (224, BATCH)
    crowded = bench.row(f"ResNet-18, an image from each of {2 * most} clients", per=4 * most)
    lone = bench.row("ResNet-18, a lone image")
    with crowded.attempt("torchvision"):
        import pytorch_stage
        import torchvision

        model = torchvision.models.resnet18().eval().requires_grad_(False)
        model.to(pytorch_stage.device_of(bench.runner))
        photo = bench.rng.integers(256, size=(3, side, side), dtype="uint8")
        g = Graph()
        photos = g.input("photo", (batch := g.size(most), *photo.shape), "uint8")
        logits = g.zeros((batch, 1000), "float32")
        g.add(torch_task(model, photos.astype("float32") / 255, out=logits))
        g.output("top", g.top_k(logits, 5)[0])
        classify = partial((await crowded.compile(g, instances=2)).batched(batch), photo=photo)

        def top(xp, photos):
            return model(photos.float() / 255).topk(5).values[-1]

        def full_batches(lane):
            return [lane.inline() for _ in range(crowded.per // most)][-1]

        for row, call in (crowded, partial(crowded.crowd, [classify] * 2 * most)), (lone, classify):
            row.rtol = row.atol = 0.01  # convolutions choose their method by the batch's size
            await row.time(OURS, call, "ours", lambda outputs: outputs["top"])
        peer = "torch graph" if bench.gpu else "torch eager"
        lane = LIBRARIES[peer](Work(top, uploaded=[np.stack([photo] * most)]), bench.gpu)()
        await crowded.time(f"{peer}, full batches", partial(full_batches, lane), "inline")
        crowded.target(0.9, "PyTorch on full batches", "full batches")
        await lone.peers(Work(top, uploaded=[photo[None]]), only=[peer])
        lone.target(0.9, "PyTorch on one image", "torch")
