"""The workloads as loops fused by hand, which `peers` has Numba compile with fastmath."""

import math

import monte_carlo
import numpy as np
from image_pipeline import COARSE, FINE, SHADE, gaussian
from numba import njit, prange
from particles import SOFTENING

ZERO, FOUR = np.float32(0), np.float32(4)
BOOKS, STRIKES, RATE = np.array(monte_carlo.BOOKS), monte_carlo.STRIKES, monte_carlo.RATE
WEIGHTS = tuple(gaussian(sigma) for sigma in (FINE, COARSE, SHADE))
BLOCK = 256  # values that a loop keeps in cache, so that its inner loop can be vectorised
helper = njit(fastmath=True, nogil=True)


def total(x):
    result = ZERO
    for i in prange(len(x)):
        result += x[i]
    return result


def statistics(x):
    blocks = (len(x) + 16 * BLOCK - 1) // (16 * BLOCK)
    result, low, high = 0.0, x[0], x[0]
    for block in prange(blocks):
        part = x[block * 16 * BLOCK : (block + 1) * 16 * BLOCK]
        total, least, greatest = ZERO, part[0], part[0]
        for i in range(len(part)):
            total += part[i]
            least = part[i] if part[i] < least else least
            greatest = part[i] if part[i] > greatest else greatest
        result += total
        low, high = min(low, least), max(high, greatest)
    return result, low, high


def axpy(x, y, out):
    for i in prange(len(x)):
        out[i] = np.float32(2) * x[i] + y[i]
    return out


def squares(x, y):
    result = ZERO
    for i in prange(len(x)):
        result += x[i] * x[i] - y[i] * y[i]
    return result


def chain(x):
    result = ZERO
    for block in prange((len(x) + BLOCK - 1) // BLOCK):
        part = x[block * BLOCK : (block + 1) * BLOCK]
        y = part.copy()
        for _ in range(128):
            for i in range(len(y)):
                y[i] = y[i] * np.float32(0.75) + part[i]
        result += y.sum()
    return result


def features(x):
    out = np.empty(8, np.float32)
    for branch in prange(8):
        result = ZERO
        for i in range(len(x)):
            result += np.tanh(x[i] * np.float32(branch + 1)) ** 2
        out[branch] = result
    return out


@helper
def _smoothed_sum(image):
    height, width = image.shape
    p = _padded(image)
    q = np.zeros_like(p)
    for _ in range(8):
        for i in range(height):
            up, row, down, out = p[i], p[i + 1], p[i + 2], q[i + 1]
            for j in range(width):
                out[j + 1] = np.float32(0.25) * (up[j + 1] + down[j + 1] + row[j] + row[j + 2])
        p, q = q, p
    result, flat = 0.0, p.ravel()
    for i in range(len(flat)):
        result += flat[i]
    return result


def images(*pictures):
    out = np.empty(len(pictures))
    for k in prange(len(pictures)):
        out[k] = _smoothed_sum(pictures[np.int64(k)])
    return out


def histogram(values):
    parts = np.zeros((16, 256), np.int64)
    for part in prange(16):
        for value in values[part * len(values) // 16 : (part + 1) * len(values) // 16]:
            parts[part, value] += 1
    return parts.sum(axis=0)


def conjugate_gradient(b, limit):
    n = len(b)
    x, r, q, p = np.zeros_like(b), b.copy(), np.empty_like(b), np.zeros((n + 2, n + 2))
    p[1:-1, 1:-1] = b
    rr = (b * b).sum()
    for _ in range(limit[0]):
        pq = 0.0
        for i in prange(n):
            up, row, down = p[i], p[i + 1], p[i + 2]
            for j in range(n):
                q[i, j] = value = 4 * row[j + 1] - up[j + 1] - down[j + 1] - row[j] - row[j + 2]
                pq += value * row[j + 1]
        step, next_rr = rr / pq, 0.0
        for i in prange(n):
            for j in range(n):
                x[i, j] += step * p[i + 1, j + 1]
                r[i, j] -= step * q[i, j]
                next_rr += r[i, j] * r[i, j]
        bend, rr = next_rr / rr, next_rr
        for i in prange(n):
            for j in range(n):
                p[i + 1, j + 1] = r[i, j] + bend * p[i + 1, j + 1]
        if not rr > 0:
            break
    return x.sum()


@helper
def _padded(u):
    wide = np.zeros((u.shape[0] + 2, u.shape[1] + 2), np.float32)
    wide[1:-1, 1:-1] = u
    return wide


@helper
def _curvature(u, i, j):
    """Of the padded `u`, at the place that was `i, j` before it was padded."""
    return u[i, j + 1] + u[i + 2, j + 1] + u[i + 1, j] + u[i + 1, j + 2] - FOUR * u[i + 1, j + 1]


def heat(start, steps):
    u, after = _padded(start), _padded(start)
    for _ in range(steps[0]):
        for row in prange(len(start)):
            i = np.int64(row)
            for j in range(start.shape[1]):
                after[i + 1, j + 1] = u[i + 1, j + 1] + np.float32(0.2) * _curvature(u, i, j)
        u, after = after, u
    return u[1:-1, 1:-1]


def waves(start, steps):
    u, other = _padded(start), _padded(start)
    for _ in range(steps[0]):
        for row in prange(len(start)):
            i = np.int64(row)
            for j in range(start.shape[1]):
                now, before = u[i + 1, j + 1], other[i + 1, j + 1]
                other[i + 1, j + 1] = now + now - before + _curvature(u, i, j) / FOUR
        u, other = other, u
    return u[1:-1, 1:-1]


def prices(paths, generators):
    out = np.empty(len(BOOKS))
    for book in prange(len(BOOKS)):
        spot, volatility, years = BOOKS[book]
        drift, spread, payoff = (RATE - volatility**2 / 2) * years, volatility * years**0.5, 0.0
        generator = generators[np.int64(book)]  # in Numba, its float32 draws are the slower ones
        for _ in range(paths[0]):
            final = spot * np.exp(np.float32(drift + spread * generator.standard_normal()))
            for strike in STRIKES:
                payoff += max(final - strike, 0.0)
        out[book] = math.exp(-RATE * years) * payoff / paths[0]
    return out.sum()


@helper
def _blurred_row(photo, weights, i, out):
    """Row `i` of the blurred photo, with each end repeated once."""
    (height, width), radius = photo.shape, len(weights) // 2
    wide = np.zeros(width + 2 * radius, np.float32)
    middle, inner = wide[radius : radius + width], out[1:-1]
    for k in range(len(weights)):
        row, weight = photo[min(max(i + k - radius, 0), height - 1)], weights[k]
        for j in range(width):
            middle[j] += weight * row[j]
    wide[:radius], wide[radius + width :] = middle[0], middle[-1]
    inner[:] = 0
    for k in range(len(weights)):
        row, weight = wide[k : k + width], weights[k]
        for j in range(width):
            inner[j] += weight * row[j]
    out[0], out[-1] = inner[0], inner[-1]


def drawing(photo):
    height, width = photo.shape
    blurred = np.empty((height, width + 2), np.float32)
    branches = np.empty((3, height, width), np.float32)
    lows, scales, two = np.empty(3, np.float32), np.empty(3, np.float32), np.float32(2)
    for branch in range(3):
        weights, low, high = WEIGHTS[branch], np.float32(1e30), np.float32(-1e30)
        for i in prange(height):
            _blurred_row(photo, weights, np.int64(i), blurred[i])
        for i in prange(height):
            at, out = np.int64(i), branches[branch, i]
            up, row, down = blurred[max(at - 1, 0)], blurred[at], blurred[min(at + 1, height - 1)]
            for j in range(width):
                dx = up[j + 2] - up[j] + two * (row[j + 2] - row[j]) + down[j + 2] - down[j]
                dy = down[j] - up[j] + two * (down[j + 1] - up[j + 1]) + down[j + 2] - up[j + 2]
                out[j] = row[j + 1] if branch == 2 else np.sqrt(dx * dx + dy * dy)
            low, high = min(low, out.min()), max(high, out.max())
        lows[branch], scales[branch] = low, 1 / (high - low)
    picture, f = np.empty((height, width), np.uint8), np.float32
    for i in prange(height):
        for j in range(width):
            fine = (branches[0, i, j] - lows[0]) * scales[0]
            coarse = (branches[1, i, j] - lows[1]) * scales[1]
            shade = (branches[2, i, j] - lows[2]) * scales[2]
            ink = min(f(1.2) * fine + f(0.5) * coarse, f(1))
            picture[i, j] = np.uint8(f(255) * (f(0.6) + f(0.4) * shade) * (f(1) - ink) + f(0.5))
    return picture


def leapfrog(positions, velocities, masses, steps):
    (x, y, z), velocities = positions.T.copy(), velocities.copy()
    dt, half, softening = np.float32(0.01), np.float32(0.005), np.float32(SOFTENING)
    for _ in range(steps[0]):
        for axis, places in enumerate((x, y, z)):
            for i in range(len(x)):
                places[i] += half * velocities[i, axis]
        for i in prange(len(x)):
            ax = ay = az = ZERO
            for j in range(len(x)):
                dx, dy, dz = x[j] - x[i], y[j] - y[i], z[j] - z[i]
                squared = dx * dx + dy * dy + dz * dz + softening
                pull = masses[j] / (squared * np.sqrt(squared))
                ax, ay, az = ax + pull * dx, ay + pull * dy, az + pull * dz
            velocities[i, 0] += dt * ax
            velocities[i, 1] += dt * ay
            velocities[i, 2] += dt * az
        for axis, places in enumerate((x, y, z)):
            for i in range(len(x)):
                places[i] += half * velocities[i, axis]
    return np.stack((x, y, z), 1)
