"""Each example is held to an independent oracle on every back end, and run as a command."""

import asyncio
import gzip
import io
import struct
import subprocess
import sys
from itertools import product

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import scipy.sparse.linalg
import tifffile
from conftest import SIMULATED
from PIL import Image
from scipy import ndimage, signal, special, stats
from support import ROOT, same

from runtime import normal4
from scheduler import Graph

sys.path.insert(0, str(ROOT / "examples"))

import audio
import conjugate_gradient
import histogram
import image_pipeline
import monte_carlo
import nearest_neighbours
import particles
import streaming

GREY = np.random.default_rng(0).integers(256, size=(5, 8), dtype="uint8")
GREY[0, :2] = 0, 255
# Two tags: an orientation of a quarter turn, and a resolution that is text instead of a fraction.
ODD_EXIF = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 2) + struct.pack(">HHIH2x", 274, 3, 1, 6)
ODD_EXIF += struct.pack(">HHI4s4x", 282, 2, 3, b"72")


def drawing(photo):
    def blur(sigma):
        radius = int(np.ceil(3 * sigma))
        return ndimage.gaussian_filter(np.float64(photo), sigma, mode="nearest", radius=radius)

    def edges(image):
        return np.hypot(*(ndimage.sobel(image, axis, mode="nearest") for axis in (0, 1)))

    branches = edges(blur(0.7)), edges(blur(2.0)), blur(1.2)
    fine, coarse, shade = ((each - each.min()) / (np.ptp(each) or 1) for each in branches)
    return 255 * (0.6 + 0.4 * shade) * (1 - np.minimum(1.2 * fine + 0.5 * coarse, 1))


def assert_draws(picture, photo):
    assert picture.dtype == "uint8"
    np.testing.assert_allclose(picture, drawing(photo), rtol=0, atol=0.51)


def encoded(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def command(directory, name, *arguments):
    line = [sys.executable, ROOT / "examples" / f"{name}.py", *arguments]
    return subprocess.run(line, capture_output=True, text=True, cwd=directory, timeout=150)


async def test_the_image_pipeline_agrees_with_scipy_at_every_size(runner):
    g, sample = Graph(), image_pipeline.load(image_pipeline.SAMPLE)
    plan = await image_pipeline.build(g, (g.size(64), g.size(64))).compile(runner, instances=1)
    for photo in sample[::8, ::9], GREY, GREY[:1], GREY[:, :1], GREY[:1, :1], np.full((9, 7), 77):
        assert_draws((await plan(photo=photo))["picture"], photo)


@pytest.mark.parametrize(
    ("mode", "format"),
    [("L", "PNG"), ("P", "GIF"), ("RGB", "BMP"), ("RGBA", "PNG"), ("LA", "PNG"), ("CMYK", "TIFF")],
)
def test_an_image_has_the_same_brightness_in_every_mode(mode, format):
    file = encoded(Image.fromarray(GREY).convert(mode), format)
    same(image_pipeline.load(io.BytesIO(file)), np.float32(GREY))


@pytest.mark.parametrize(
    ("dtype", "scale", "format"),
    [("<u2", 257, "PNG"), (">u2", 16, "TIFF"), ("i4", 9999, "TIFF"), ("f4", 1e35, "TIFF")],
)
def test_deep_images_are_not_clipped(dtype, scale, format):
    file = encoded(Image.fromarray((GREY * np.float64(scale)).astype(dtype)), format)
    np.testing.assert_allclose(image_pipeline.load(io.BytesIO(file)), GREY / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("values", "wanted"), [([np.nan, 2, 4, np.inf], [0, 0, 1, 0]), ([np.nan], [0]), ([3], [0])]
)
def test_gaps_in_a_float_image_are_dark(values, wanted):
    file = encoded(Image.fromarray(np.float32([values])), "TIFF")
    same(image_pipeline.load(io.BytesIO(file)), np.float32([wanted]))


def test_an_image_is_read_as_a_viewer_shows_it():
    def load(image, format, **options):
        return image_pipeline.load(io.BytesIO(encoded(image, format, **options)))

    image, exif = Image.fromarray(GREY), Image.Exif()
    exif[0x0112] = 6
    same(load(image, "PNG", exif=exif), np.float32(np.rot90(GREY, -1)))
    same(load(image, "GIF", save_all=True, append_images=[image.rotate(180)]), np.float32(GREY))
    same(load(image, "PNG", transparency=0), np.float32(np.where(GREY, GREY, 255)))
    same(load(Image.new("RGBA", (1, 1), (0, 0, 0, 0)), "PNG"), np.float32([[255]]))
    same(load(Image.fromarray(GREY > 99), "PNG"), np.float32(255 * (GREY > 99)))


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.webp"])
def test_a_file_is_turned_as_its_orientation_says(tmp_path, name):
    flipped = GREY[:, ::-1]
    shown = [GREY, flipped, GREY[::-1, ::-1], GREY[::-1], GREY.T]
    shown += [np.rot90(GREY, -1), np.rot90(flipped, -1), np.rot90(GREY)]
    for orientation, wanted in enumerate(shown, 1):
        (exif := Image.Exif())[0x0112] = orientation
        Image.fromarray(GREY).save(tmp_path / name, exif=exif, lossless=True)
        same(image_pipeline.load(tmp_path / name), np.float32(wanted))


def test_an_odd_tag_does_not_keep_a_photo_from_being_turned():
    file = encoded(Image.fromarray(GREY), "PNG", exif=ODD_EXIF)
    same(image_pipeline.load(io.BytesIO(file)), np.float32(np.rot90(GREY, -1)))


def test_the_transparent_value_of_a_deep_image_is_white():
    file = encoded(Image.fromarray(np.uint16([[0, 100, 400]])), "PNG", transparency=0)
    same(image_pipeline.load(io.BytesIO(file)), np.float32([[1, 0.25, 1]]))


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f4"])
def test_a_tiff_of_any_layout_is_read_rightly_or_refused(tmp_path, dtype):
    span = np.iinfo("i2" if dtype == "f4" else dtype)
    values = (span.min + np.int64(GREY) * ((span.max - span.min) // 255)).astype(dtype)
    layouts = [("minisblack", values, 1), ("miniswhite", values, -1), ("rgb", [values] * 3, 1)]
    loaded = 0
    for (kind, data, sign), order, compression in product(layouts, "<>", [None, "zlib"]):
        options = {"photometric": kind, "byteorder": order, "compression": compression}
        planes = "separate" if kind == "rgb" else None
        tifffile.imwrite(tmp_path / "a.tif", np.array(data), planarconfig=planes, **options)
        try:
            photo = image_pipeline.load(tmp_path / "a.tif")
        except ValueError as error:
            assert "not supported" in str(error) or "not an image" in str(error)
        else:
            loaded += 1
            assert sign * np.corrcoef(photo.ravel(), GREY.ravel())[0, 1] > 0.9999, options
    assert loaded >= {"u1": 12, "u2": 8, "i1": 0, "u4": 0}.get(dtype, 3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF", "GIF", "WEBP", "DDS"])
def test_a_damaged_image_raises_only_the_errors_that_callers_report(format):
    rng, refused = np.random.default_rng(0), 0
    whole = encoded(Image.fromarray(GREY).convert("RGB"), format)
    for _ in range(200):
        damaged = np.frombuffer(whole, "uint8")[: rng.choice([None, rng.integers(20, 99)])].copy()
        damaged[rng.integers(len(damaged), size=2)] = rng.integers(256, size=2)
        try:
            assert image_pipeline.load(io.BytesIO(damaged), 10_000).ndim == 2
        except (ValueError, Image.DecompressionBombError):
            refused += 1
    assert refused > 50


def test_postscript_is_never_run():
    with pytest.raises(ValueError, match="EPS is not supported"):
        image_pipeline.load(io.BytesIO(encoded(Image.fromarray(GREY), "EPS")))


@pytest.mark.parametrize("length", [0, 1, 40_001])
async def test_the_histogram_agrees_with_numpy(runner, length):
    values = np.random.default_rng(0).integers(256, size=length, dtype="uint8")
    plan = await histogram.build(length).compile(runner, instances=1)
    for each in values, values // 100:
        same((await plan(values=each))["counts"], np.bincount(each, minlength=256))


async def test_streamed_frames_come_back_in_order(runner):
    g, photo = Graph(), np.random.default_rng(0).random((12, 32), "float32")
    plan = await image_pipeline.build(g, (g.size(64), g.size(64))).compile(runner, instances=3)
    async with plan.map(streaming.pan(photo, 7), 3) as results:
        pictures = [outputs["picture"] async for outputs in results]
    assert len(pictures) == 7
    for step, picture in enumerate(pictures):
        assert_draws(picture, np.roll(photo, 4 * step, axis=1))


async def test_audio_streams_filtered_in_chunks_agree_with_scipy_on_the_whole(runner):
    plan, rng = await audio.build().compile(runner), np.random.default_rng(0)
    streams = [rng.standard_normal((length, 2), "float32") for length in (1, 9000, 20_000)]
    heard = await asyncio.gather(*(audio.filtered(plan, audio.packets(x, rng)) for x in streams))
    for clean, samples in zip(heard, streams, strict=True):
        want = signal.sosfilt(audio.SECTIONS, np.float64(samples), axis=0)
        np.testing.assert_allclose(clean, want, atol=1e-6)


async def test_pytorch_works_between_kernels(runner):
    if runner.policy in SIMULATED:
        pytest.skip("PyTorch cannot use a simulated device")
    pytest.importorskip("torch")
    import pytorch_stage

    projection, model = pytorch_stage.random_model(runner)
    weight, bias = (each.detach().cpu().numpy() for each in model.parameters())
    plan = await pytorch_stage.build(33, projection, model).compile(runner)
    for x in np.random.default_rng(0).normal(size=(3, 33, pytorch_stage.FEATURES)):
        hidden = np.maximum(np.sign(x) * np.log1p(abs(x)) @ projection, 0)
        wanted = special.softmax(hidden @ weight.T + bias, axis=1)
        np.testing.assert_allclose((await plan(x=x))["chances"], wanted, atol=1e-4)


async def test_conjugate_gradient_agrees_with_scipy(runner):
    matrix, b, steps = conjugate_gradient.poisson(7), np.random.default_rng(0).random(49), []
    wanted, _ = scipy.sparse.linalg.cg(matrix, b, rtol=1e-9, callback=steps.append)
    x, iterations, residual = await conjugate_gradient.solve(runner, matrix, b, 1e-9, 100)
    np.testing.assert_allclose(x, wanted, rtol=1e-8)
    assert iterations == len(steps)
    assert residual == pytest.approx(np.linalg.norm(b - matrix @ x) / np.linalg.norm(b))
    with pytest.raises(ValueError, match=r"no convergence.* after 3 iterations"):
        await conjugate_gradient.solve(runner, matrix, b, 1e-9, 3)
    with pytest.raises(ValueError, match="no convergence"):
        await conjugate_gradient.solve(runner, 0 * matrix, b, 1e-9, 100)


@pytest.mark.parametrize("name", ["a.mtx", "a.mtx.gz"])
@pytest.mark.parametrize("symmetry", ["general", "symmetric"])
@pytest.mark.parametrize("dense", [False, True])
def test_a_matrix_is_read_in_every_form(tmp_path, name, symmetry, dense):
    matrix = conjugate_gradient.poisson(3).astype("int64")
    scipy.io.mmwrite(file := io.BytesIO(), matrix.toarray() if dense else matrix, symmetry=symmetry)
    content = gzip.compress(file.getvalue()) if name.endswith(".gz") else file.getvalue()
    (tmp_path / name).write_bytes(content)
    same(conjugate_gradient.load(tmp_path / name).toarray(), np.float64(matrix.toarray()))


@pytest.mark.parametrize(
    ("rows", "cause"),
    [([[1.0, 2]], "1 x 2"), ([[1j]], "real"), ([[np.nan]], "finite"), ([[1, 2], [0, 1]], "symm")],
)
def test_an_unfit_matrix_is_refused(tmp_path, rows, cause):
    scipy.io.mmwrite(tmp_path / "a.mtx", np.array(rows))
    with pytest.raises(ValueError, match=cause):
        conjugate_gradient.load(tmp_path / "a.mtx")


def matrix_file(directory, text):
    (path := directory / "a.mtx").write_bytes(b"%%MatrixMarket matrix " + text.encode())
    return path


@pytest.mark.parametrize("end", ["", " ", "\t", "\r", "\r\n", "\n\n "])
def test_a_matrix_may_end_in_any_white_space_and_have_fortrans_exponents(tmp_path, end):
    path = matrix_file(tmp_path, "coordinate real general\n% one, by one\n1 1 1\n1 1 1.5D+03" + end)
    assert conjugate_gradient.load(path).toarray().tolist() == [[1500]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("coordinate real general\n1 1 1\n1 1 1,5", "'1,5'"),
        ("coordinate real general\n1 1 1\n1 1 1.0+03", r"'1\.0\+03'"),
        ("coordinate real general\n1 1 1\n1 1 2\0", "int64 int64 float64"),
        ("coordinate real general\n1 1 1\n1 1 2 500", "3 columns but 4"),
        ("coordinate real general\n1 1 1\n1 1.5 3", r"'1\.5'"),
        ("coordinate integer general\n1 1 1\n1 1 2.5", r"'2\.5'"),
        ("coordinate pattern general\n1 1 1\n1 1 2", "2 columns but 3"),
        ("coordinate real symmetric\n2 2 2\n1 2 1\n2 1 1", "one triangle"),
        ("array real symmetric\n2 2\n2\n0", "3 entries, and 2 lines"),
        ("array real symmetric\n1 3\n2\n0\n1", "1 x 3"),
        ("array real general\n0 0", "0 x 0"),
        ("coordinate real general\n2 2 0", "no entries"),
    ],
)
def test_a_matrix_file_that_scipy_would_misread_or_crash_on_is_refused(tmp_path, text, cause):
    with pytest.raises(ValueError, match=cause):
        conjugate_gradient.load(matrix_file(tmp_path, text))


async def test_monte_carlo_agrees_with_black_scholes(runner):
    paths = 400_000 if runner.policy not in SIMULATED else 4_000
    result = await monte_carlo.build(paths).run(runner, seed=1)
    spot, volatility, years = np.array(monte_carlo.BOOKS).T
    strikes, spread = np.array(monte_carlo.STRIKES)[:, None], volatility * np.sqrt(years)
    discounted = strikes * np.exp(-monte_carlo.RATE * years)
    d = np.log(spot / discounted) / spread + spread / 2
    wanted = (spot * stats.norm.cdf(d) - discounted * stats.norm.cdf(d - spread)).sum(axis=0)
    assert (abs(result["values"] - wanted) < 4 * result["errors"]).all()
    assert (result["errors"] < 3 * wanted / np.sqrt(paths)).all()
    assert result["total"] == pytest.approx(result["values"].sum())


@pytest.mark.parametrize("paths", [1, 2, 3, 4, 5, 1023])
async def test_monte_carlo_follows_exactly_the_paths_asked_for(runner, paths):
    result = await monte_carlo.build(paths).run(runner, seed=5)
    for k, (spot, volatility, years) in enumerate(monte_carlo.BOOKS):
        shocks = np.float64([normal4(5, i, k) for i in range(paths // 4 + 1)]).ravel()[:paths]
        drift = (monte_carlo.RATE - volatility**2 / 2) * years
        finals = spot * np.exp(drift + volatility * np.sqrt(years) * shocks)
        payoffs = np.maximum(finals[:, None] - monte_carlo.STRIKES, 0).sum(axis=1)
        values = np.exp(-monte_carlo.RATE * years) * payoffs
        wanted = pytest.approx([values.mean(), values.std() / np.sqrt(paths)], rel=1e-4, abs=1e-4)
        assert [result["values"][k], result["errors"][k]] == wanted


async def test_nearest_neighbours_agree_with_numpy_at_every_batch_size(runner):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(301, 5))
    plan = await nearest_neighbours.build(points, 16).compile(runner, instances=1)
    for batch in 16, 1, 0, 7:
        queries = rng.normal(size=(batch, 5))
        allowed = rng.random(len(points)) < (0.02 if batch == 1 else 0.5)
        distances = np.linalg.norm(queries[:, None] - points[allowed], axis=2)
        wanted = np.flatnonzero(allowed)[distances.argsort(axis=1)[:, :10]]
        wanted = np.pad(wanted, [(0, 0), (0, 10 - wanted.shape[1])], constant_values=-1)
        same((await plan(queries=queries, allowed=allowed))["nearest"], wanted)


@pytest.mark.parametrize(("count", "steps"), [(1, 2), (70, 0), (70, 5)])
async def test_particles_agree_with_numpy(runner, count, steps):
    stars = particles.cluster(count)
    result = await particles.build(count, dt=0.1).run(runner, **stars, steps=steps)
    positions, velocities, masses = (each.astype(float) for each in stars.values())
    for _ in range(steps):
        positions += 0.05 * velocities
        gaps = positions - positions[:, None]
        cubes = ((gaps**2).sum(2) + particles.SOFTENING) ** 1.5
        velocities += 0.1 * np.einsum("ijk,ij->ik", gaps, masses / cubes)
        positions += 0.05 * velocities
    np.testing.assert_allclose(result["positions"], positions, atol=1e-5)
    np.testing.assert_allclose(result["velocities"], velocities, atol=1e-5)


def test_the_main_job_runs_as_a_command(tmp_path):
    done = command(tmp_path, "image_pipeline")
    assert (done.returncode, done.stderr) == (0, "")
    assert all(word in done.stdout for word in ("Device: ", "stream 1", "Time: "))
    with Image.open(tmp_path / "edges.png") as picture:
        assert_draws(np.asarray(picture), image_pipeline.load(image_pipeline.SAMPLE))


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("audio", "Stream 3: 96,000 samples"),
        ("histogram", "1,000,000 bytes"),
        ("streaming", "3 in flight"),
        ("pytorch_stage", "Rows in each class"),
        ("conjugate_gradient", "true residual"),
        ("monte_carlo", "total"),
        ("nearest_neighbours", "37 of 37"),
        ("particles", "energy"),
    ],
)
def test_an_example_runs_with_no_arguments(tmp_path, name, says):
    if name == "pytorch_stage":
        pytest.importorskip("torch")
    done = command(tmp_path, name)
    assert (done.returncode, done.stderr) == (0, "")
    assert says in done.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("image_pipeline absent.png", "absent.png: No such file"),
        ("image_pipeline notes.txt", "notes.txt: not an image"),
        ("image_pipeline cut.png", "cut.png: damaged"),
        ("image_pipeline edges.png", "is the input"),
        ("image_pipeline -o out.text", "must end in a format"),
        ("conjugate_gradient notes.txt", "Not a Matrix Market file"),
        ("monte_carlo --paths 0", "at least 1"),
        ("nearest_neighbours 300", "256"),
    ],
)
def test_bad_input_gets_one_line_with_the_cause(tmp_path, arguments, cause):
    photo = encoded(Image.fromarray(GREY), "PNG")
    for name, content in {"edges.png": photo, "cut.png": photo[:60], "notes.txt": b"x"}.items():
        (tmp_path / name).write_bytes(content)
    done = command(tmp_path, *arguments.split())
    (line,) = done.stderr.splitlines()
    assert done.returncode and cause in line
    assert (tmp_path / "edges.png").read_bytes() == photo
