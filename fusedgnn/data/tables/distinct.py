"""Numbering the distinct texts of a column.

Arrow's `dictionary_encode` waits for memory at each row once its table outgrows the caches. So a table with one text
in each slot is looked up first, for a whole chunk at a time, and Arrow gets only the texts that found no place there.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_CHUNK = 2**15
_MAX_WORDS = 12
_MIXERS = np.random.default_rng(0).integers(2**64, size=2 * _MAX_WORDS, dtype=np.uint64) | np.uint64(1)


def _words(chunk: pa.Array, padding: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each text's first bytes as a row of 64-bit words, and whether that is all of it."""
    width = len(padding) - 1
    offsets = np.frombuffer(chunk.buffers()[1], np.int32, len(chunk) + 1, 4 * chunk.offset).astype(np.intp)
    content = b"".join([memoryview(chunk.buffers()[2] or b"")[offsets[0] : offsets[-1]], bytes(width)])
    windows = np.ndarray(len(content) - width + 1, f"V{width}", content, strides=(1,))
    words, lengths = windows[offsets[:-1] - offsets[0]].view(np.uint64).reshape(len(chunk), -1), np.diff(offsets)
    words |= padding.take(lengths, axis=0, mode="clip")
    return words, lengths <= width


def encode(column: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """For each row its position among the distinct texts, and those, in no particular order. None may be null."""
    width = 8 * min(-(-(pc.max(pc.binary_length(column)).as_py() or 1) // 8), _MAX_WORDS)
    # No UTF-8 text holds the byte 255, so texts are equal where their padded words are.
    padding = np.triu(np.full((width + 1, width), 255, np.uint8)).view(np.uint64)
    bits = (len(column) // 4 + 1).bit_length()
    slots = np.zeros(2**bits, np.int32 if bits < 31 else np.int64)  # A text's position plus 1, or 0 for none.
    known = np.zeros((2**bits + 1, width // 8), np.uint64)
    codes, texts, homeless, count, start = np.empty(len(column), np.int64), [], [], 0, 0
    for chunk in (whole[i : i + _CHUNK] for whole in column.chunks for i in range(0, len(whole), _CHUNK)):
        words, fits = _words(chunk, padding)
        hashes = np.zeros(len(chunk), np.uint64)
        for word, mixer in zip(words.T, _MIXERS, strict=False):
            hashes = (hashes ^ word) * mixer
            hashes ^= hashes >> np.uint64(32)
        places = (hashes * _MIXERS[-1] >> np.uint64(64 - bits)).view(np.int64)
        found = slots.take(places)
        if len(new := np.flatnonzero((found == 0) & fits)):
            slots[places[new]] = new
            winners = new[slots[places[new]] == new]  # One row for each slot that several want.
            slots[places[winners]] = np.arange(count + 1, count + 1 + len(winners))
            known[count + 1 : count + 1 + len(winners)] = words[winners]
            found[new], count = slots[places[new]], count + len(winners)
            texts.append(chunk.take(winners))
        for same in (known.take(found, axis=0) == words).T:
            fits &= same
        np.multiply(found, fits, out=found)
        np.subtract(found, 1, out=codes[start : start + len(chunk)])
        homeless.append(chunk.take(np.flatnonzero(~fits)))
        start += len(chunk)
    rest = pa.chunked_array(homeless, pa.string()).combine_chunks().dictionary_encode()
    codes[codes < 0] = rest.indices.to_numpy().astype(np.int64) + count
    return codes, pa.concat_arrays([*texts, rest.dictionary])
