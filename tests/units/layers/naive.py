"""Slow, obvious references, which share no code with the product."""

import math

import numpy as np


def conv(x, weights, stride, padding, dilation, groups):
    (top, bottom), (left, right) = padding
    x = np.pad(x, [(0, 0), (top, bottom), (left, right), (0, 0)])
    kernel_rows, kernel_columns, channels, filters = weights.shape
    rows = (x.shape[1] - (kernel_rows - 1) * dilation[0] - 1) // stride[0] + 1
    columns = (x.shape[2] - (kernel_columns - 1) * dilation[1] - 1) // stride[1] + 1
    y = np.zeros((len(x), rows, columns, filters))
    for row, column, ky, kx, f in np.ndindex(rows, columns, kernel_rows, kernel_columns, filters):
        first = f // (filters // groups) * channels
        pixel = x[:, row * stride[0] + ky * dilation[0], column * stride[1] + kx * dilation[1]]
        y[:, row, column, f] += pixel[:, first : first + channels] @ weights[ky, kx, :, f]
    return y


def deconv(x, weights, stride, padding, dilation, groups, output_padding):
    kernel_rows, kernel_columns, filters, channels = weights.shape
    size = [
        (x.shape[1 + i] - 1) * stride[i] + (weights.shape[i] - 1) * dilation[i] + 1 + output_padding[i] for i in (0, 1)
    ]
    y = np.zeros((len(x), *size, filters * groups))
    for row, column, ky, kx, c in np.ndindex(*x.shape[1:3], kernel_rows, kernel_columns, channels):
        first = c // (channels // groups) * filters
        pixel = y[:, row * stride[0] + ky * dilation[0], column * stride[1] + kx * dilation[1]]
        pixel[:, first : first + filters] += np.outer(x[:, row, column, c], weights[ky, kx, :, c])
    (top, bottom), (left, right) = padding
    return y[:, top : max(0, size[0] - bottom), left : max(0, size[1] - right)]


def windows(size, kernel, stride, padding, dilation, ceil_mode):
    """Along one axis, each window's cells inside the image, and how many lie inside the padded image."""
    before, after = padding
    count = (math.ceil if ceil_mode else math.floor)((size + before + after - (kernel - 1) * dilation - 1) / stride) + 1
    fitting = (size + before + after - (kernel - 1) * dilation - 1) // stride + 1
    if count > fitting and (count - 1) * stride >= size + before:
        count -= 1
    taps = [[i * stride - before + k * dilation for k in range(kernel)] for i in range(count)]
    return [([t for t in window if 0 <= t < size], sum(t < size + after for t in window)) for window in taps]


def farthest(cells, key):
    return max(cells, key=lambda cell: abs(key(cell)))


def pool(x, kind, kernel, stride, padding, dilation, ceil_mode, count_padding=True):
    """The values and, unless `kind` is `sum`, the offsets. None if there is no window, or an empty one."""
    rows, columns = (windows(x.shape[1 + i], kernel[i], stride[i], padding[i], dilation[i], ceil_mode) for i in (0, 1))
    if not rows or not columns or not all(cells for cells, _ in rows + columns):
        return None
    y = np.zeros((len(x), len(rows), len(columns), x.shape[3]))
    offsets = np.zeros(y.shape, int)
    for n, i, j, c in np.ndindex(y.shape):
        cells = [(n, row, column, c) for row in rows[i][0] for column in columns[j][0]]
        if kind is sum:
            y[n, i, j, c] = sum(x[cell] for cell in cells) / (
                rows[i][1] * columns[j][1] if count_padding else len(cells)
            )
        else:
            winner = kind(cells, key=x.__getitem__)
            y[n, i, j, c], offsets[n, i, j, c] = x[winner], np.ravel_multi_index(winner, x.shape)
    return y, offsets
