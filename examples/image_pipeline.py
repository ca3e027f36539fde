"""Turn a photo into an ink drawing: three filter branches, each normalised, then combined.

photo -+- blur - gradient - min, max -+
       +- blur - gradient - min, max -+- combine - picture
       +- blur ------------ min, max -+
"""

import io
import math
import time
from importlib.resources import files
from pathlib import Path

import cli
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from runtime import Runner, kernel
from scheduler import Graph

Floats = NDArray[np.float32]
Index = tuple[int, int]
SAMPLE = files("skimage") / "data" / "astronaut.png"
FINE, COARSE, SHADE = 0.7, 2.0, 1.2  # the standard deviation of each branch's blur, in pixels


@kernel
def blur_across(index: Index, image: Floats, weights: Floats, out: Floats) -> None:
    i, j = index
    total = np.float32(0)
    for k in range(len(weights)):
        total += weights[k] * pixel(image, i, j + k - len(weights) // 2)
    out[i, j] = total


@kernel
def blur_down(index: Index, image: Floats, weights: Floats, out: Floats) -> None:
    i, j = index
    total = np.float32(0)
    for k in range(len(weights)):
        total += weights[k] * pixel(image, i + k - len(weights) // 2, j)
    out[i, j] = total


@kernel
def gradient(index: Index, image: Floats, out: Floats) -> None:
    """The length of Sobel's gradient."""
    i, j = index
    across = down = np.float32(0)
    for k in range(-1, 2):
        across += (2 - abs(k)) * (pixel(image, i + k, j + 1) - pixel(image, i + k, j - 1))
        down += (2 - abs(k)) * (pixel(image, i + 1, j + k) - pixel(image, i - 1, j + k))
    out[i, j] = math.sqrt(across * across + down * down)


def pixel(image: Floats, i: int, j: int) -> np.float32:
    """Beyond the border, the nearest pixel. Kernels may call plain functions such as this one."""
    height, width = image.shape
    return np.float32(image[min(max(i, 0), height - 1), min(max(j, 0), width - 1)])


def gaussian(sigma):
    radius = math.ceil(3 * sigma)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return np.float32(weights / weights.sum())


def normalised(image):
    low, high = image.min(), image.max()
    return np.where(high > low, (image - low) / (high - low), 0)


def build(g, shape):
    """Add the pipeline to `g`. No edge is written down: they follow from the buffers."""

    def filtered(function, *arguments):
        g.add(function.command(shape, *arguments, out := g.zeros(shape, "float32")))
        return out

    def branch(name, sigma, edges):
        with g.scope(name):
            weights = g.constant(gaussian(sigma))
            image = filtered(blur_down, filtered(blur_across, photo, weights), weights)
            return normalised(filtered(gradient, image) if edges else image)

    photo = g.input("photo", shape, "float32")
    ink = np.minimum(1.2 * branch("fine", FINE, True) + 0.5 * branch("coarse", COARSE, True), 1)
    paper = 0.6 + 0.4 * branch("shade", SHADE, False)
    g.output("picture", (255 * paper * (1 - ink) + 0.5).astype("uint8"))
    return g


def load(file, max_pixels=Image.MAX_IMAGE_PIXELS, in_colour=False):
    """A photo's first frame as a viewer shows it: upright, and on white.

    It is an array of brightness, or `in_colour` an RGB image.
    """
    try:
        # Given a path, Pillow maps the file, and then scrambles a TIFF that is stored rotated.
        source = file if hasattr(file, "read") else io.BytesIO(Path(file).read_bytes())
        with Image.open(source) as image:
            tiff_tags = getattr(image, "tag_v2", {})
            if kind := _unsupported(image.format, tiff_tags):
                raise ValueError(f"{kind} is not supported: convert it to PNG")
            if image.width * image.height > max_pixels:
                size = f"{image.width} x {image.height}"
                raise Image.DecompressionBombError(f"{size} is over {max_pixels:,} pixels")
            return (_colours if in_colour else _brightness)(_upright(image), tiff_tags)
    except UnidentifiedImageError:
        raise ValueError("not an image in any format that Pillow reads") from None
    except (ValueError, MemoryError, Image.DecompressionBombError):
        raise
    except Exception as error:  # each decoder reports damage in its own way
        raise ValueError(getattr(error, "strerror", None) or f"damaged image: {error}") from None


def _unsupported(format, tiff_tags):
    """What Pillow opens but decodes wrongly, and PostScript, which it would run."""
    if format != "TIFF":
        return format if format in ("EPS", "FITS") else None
    bits = tiff_tags.get(Tag.BitsPerSample, [1])[0]
    number = {1: "unsigned", 2: "signed"}.get(tiff_tags.get(Tag.SampleFormat, [1])[0], "float")
    compressed = tiff_tags.get(Tag.Compression, 1) != 1
    planes = (
        tiff_tags.get(Tag.PlanarConfiguration) == 2 and tiff_tags.get(Tag.SamplesPerPixel, 1) > 1
    )
    if (number, bits) in [("signed", 8), ("unsigned", 32)]:
        return f"a TIFF of {number} {bits}-bit values"
    if compressed and tiff_tags.prefix == b"MM" and number != "unsigned":
        return f"a compressed, big-endian TIFF of {number} values"
    if planes and bits > 8 and not compressed:
        return f"a TIFF with a {bits}-bit plane for each colour"
    if planes and compressed and tiff_tags[Tag.SamplesPerPixel] == 2:
        return "a compressed TIFF with planes for grey and alpha"
    return None


def _upright(image):
    """Pillow rewrites the metadata as it turns an image, and fails on odd tags, so drop those."""
    plain = image.copy()
    plain.info = {key: value for key, value in image.info.items() if key == "transparency"}
    plain.getexif()[Tag.Orientation] = image.getexif().get(Tag.Orientation)
    return ImageOps.exif_transpose(plain)


def _is_deep(image):
    return Image.getmodetype(image.mode) != "L" or image.mode.startswith("I")


def _colours(image, tiff_tags):
    if _is_deep(image):
        image = Image.fromarray(np.uint8(255 * _brightness(image, tiff_tags) + 0.5))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _brightness(image, tiff_tags):
    if _is_deep(image):
        # Converting would clip these to 8 bits. Their scale is arbitrary, and NaN marks a gap.
        stored = np.asarray(image)
        values = np.ma.masked_invalid(stored.astype("float64"))
        if tiff_tags.get(Tag.PhotometricInterpretation) == 0:  # white is zero
            values = -values
        values = np.ma.filled((values - values.min()) / (np.ma.ptp(values) or 1), 0)
        return np.float32(np.where(stored == image.info.get("transparency"), 1, values))
    return np.asarray(_colours(image, tiff_tags).convert("L"), "float32")


async def main(options):
    if Image.registered_extensions().get(options.output.suffix.lower()) not in Image.SAVE:
        raise ValueError(f"{options.output}: the name must end in a format, such as .png or .jpg")
    try:
        photo = load(options.image)
    except (ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"{options.image}: {error}") from None
    if options.output.exists() and options.output.samefile(options.image):
        raise ValueError(f"{options.output} is the input; choose another output with -o")
    async with Runner(options.policy) as runner:
        start = time.perf_counter()
        plan = await build(Graph(), photo.shape).compile(runner, instances=1)
        compiled = time.perf_counter()
        result = await plan(photo=photo)
        finished = time.perf_counter()
        print(f"Device: {runner.device.name} ({runner.policy})\nSchedule: {plan.schedule}")
    Image.fromarray(result["picture"]).save(options.output)
    print(f"Time: {1e3 * (finished - compiled):.2f} ms, after {compiled - start:.2f} s to compile")
    print(f"Wrote {options.output}, {photo.shape[1]} x {photo.shape[0]}")


if __name__ == "__main__":
    parser = cli.arguments(__doc__.splitlines()[0])
    parser.add_argument("image", nargs="?", type=Path, default=SAMPLE, help="default: a sample")
    parser.add_argument("-o", "--output", type=Path, default="edges.png", help="default: edges.png")
    cli.run(main, parser)
