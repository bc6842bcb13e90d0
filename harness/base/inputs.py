"""Inputs that have the same bits on every device and in every version of torch.

Changing a value made here changes the input digests, which ends comparison with stored results.
"""

import functools
import hashlib
import math
from collections.abc import Callable
from statistics import NormalDist

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
_QUANTILE_BITS = 16
_CHUNK_ELEMENTS = 1 << 24


def _mix(words: Tensor) -> Tensor:
    """Scramble 32-bit words in place. They are held in int64, where no product overflows."""
    for shift, multiplier in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        words ^= words >> shift
        words.mul_(multiplier).bitwise_and_(_WORD)
    words ^= words >> 15
    return words


def hashed_vector(length: int, stream: str, device: torch.device) -> Tensor:
    """Give 32 pseudo-random bits for each index. Streams with different names are unrelated."""
    seed = int.from_bytes(hashlib.sha256(stream.encode()).digest()[:4], "little")
    return _mix(_mix(torch.arange(length, device=device)) ^ seed)


@functools.cache
def _normal_quantiles(device: torch.device) -> Tensor:
    count, inverse_cdf = 1 << _QUANTILE_BITS, NormalDist().inv_cdf
    quantiles = [inverse_cdf((index + 0.5) / count) for index in range(count)]
    return torch.tensor(quantiles, dtype=torch.float32).bfloat16().to(device)


def draw(table: Tensor, rows: int, columns: int, stream: str) -> Tensor:
    """Fill a matrix with entries of `table`, chosen by a hash of each position."""
    return _fill(
        table.new_empty(rows, columns), stream, lambda word: table[word * len(table) >> 32]
    )


def uniform(rows: int, columns: int, stream: str, device: torch.device) -> Tensor:
    """Give a float64 matrix of values in [0, 1)."""
    matrix = torch.empty(rows, columns, dtype=torch.float64, device=device)
    return _fill(matrix, stream, lambda word: word.double() * 2.0**-32)


def _fill(matrix: Tensor, stream: str, from_words: Callable[[Tensor], Tensor]) -> Tensor:
    rows, columns = matrix.shape
    row_keys = hashed_vector(rows, f"{stream}/rows", matrix.device)
    column_keys = hashed_vector(columns, f"{stream}/columns", matrix.device)
    step = rows_per_chunk(columns)
    for keys, target in zip(row_keys.split(step), matrix.split(step), strict=True):
        target.copy_(from_words(_mix(keys[:, None] ^ column_keys)))
    return matrix


def gaussian(rows: int, columns: int, stream: str, device: torch.device) -> Tensor:
    """Give a standard normal BF16 matrix."""
    return draw(_normal_quantiles(device), rows, columns, stream)


def with_outliers(rows: int, columns: int, stream: str, device: torch.device) -> Tensor:
    """Give a heavy-tailed BF16 matrix, in which about one column in 128 is 32 times larger."""
    factors = torch.tensor([32.0] + [1.0] * 127, dtype=torch.bfloat16, device=device)
    heavy_tailed = draw(_student_quantiles(device), rows, columns, stream)
    return heavy_tailed.mul_(draw(factors, 1, columns, f"{stream}/channels"))


@functools.cache
def _student_quantiles(device: torch.device) -> Tensor:
    """Give the quantiles of Student's t with four degrees of freedom, at unit variance.

    They have a formula.
    """
    count, quantiles = 1 << _QUANTILE_BITS, []
    for index in range(count):
        p = (index + 0.5) / count
        root = math.sqrt(4 * p * (1 - p))
        size = math.sqrt(2 * (math.cos(math.acos(root) / 3) / root - 1))
        quantiles.append(math.copysign(size, p - 0.5))
    return torch.tensor(quantiles, dtype=torch.float32).bfloat16().to(device)


def rows_per_chunk(columns: int) -> int:
    """Give how many rows of a large matrix to take at once, to bound a pass's temporaries."""
    return max(1, _CHUNK_ELEMENTS // max(1, columns))


@functools.cache
def _digest_weights(count: int, device: torch.device) -> Tensor:
    """Give the digest's weights. Their 21 bits keep the sum of 1024 products inside int64."""
    return (hashed_vector(count, "digest", device) >> 11) | 1


def digest(*tensors: Tensor) -> str:
    """Fingerprint the tensors' bits.

    Each 4 KiB page is reduced to an exact weighted sum where it lies, so little is copied to the
    host, and the digest is cheap enough to repeat after every kernel.
    """
    page_bytes, hasher = 4096, hashlib.sha256()
    for tensor in tensors:
        hasher.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        weights = _digest_weights(page_bytes // 4, tensor.device)
        for chunk in tensor.contiguous().view(-1).view(torch.uint8).split(4 * _CHUNK_ELEMENTS):
            pages = torch.nn.functional.pad(chunk, (0, -len(chunk) % page_bytes))
            words = pages.view(torch.int32).view(-1, len(weights))
            hasher.update((words * weights).sum(dim=1).cpu().numpy().astype("<i8").tobytes())
    return hasher.hexdigest()[:32]
