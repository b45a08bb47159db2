"""Small files in the layouts of the official CIFAR-100 archives."""

import io
import pickle
import struct
import tarfile

import numpy as np


def sample(rows, seed):
    """(rows, 3072) colour planes, and labels that cover the classes in turn."""
    return np.random.default_rng(seed).integers(256, size=(rows, 3072), dtype=np.uint8), np.arange(rows) % 100


SAMPLES = {"train": sample(200, 0), "test": sample(30, 1)}


def python2_pickle(planes, labels):
    """What Python 2 wrote for the official files, opcode by opcode: Python 3 cannot write its byte strings."""

    def string(raw):
        return (b"U" + bytes([len(raw)]) if len(raw) < 256 else b"T" + struct.pack("<i", len(raw))) + raw

    def numbers(values):
        return b"]q\x07(" + b"".join(b"K" + bytes([value]) for value in values) + b"e"

    return b"".join(
        [
            b"\x80\x02}q\x01(",
            string(b"filenames") + b"](" + string(b"a.png") * len(labels) + b"e",
            string(b"batch_label") + string(b"training batch 1 of 1"),
            string(b"fine_labels") + b"q\x05" + numbers(labels),
            string(b"coarse_labels") + numbers(labels // 5),
            string(b"data") + b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85" + string(b"b"),
            b"\x87R(K\x01M" + struct.pack("<H", len(labels)) + b"M\x00\x0c\x86cnumpy\ndtype\n" + string(b"u1"),
            b"K\x00K\x01\x87R(K\x03" + string(b"|") + b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89",
            string(planes.tobytes()) + b"tbu.",
        ]
    )


def python3_pickle(planes, labels, protocol):
    return pickle.dumps({b"data": planes, b"fine_labels": labels.tolist(), b"coarse_labels": [0]}, protocol)


def binary(planes, labels):
    return np.column_stack([labels // 5, labels, planes]).astype(np.uint8).tobytes()


def archive(write=python2_pickle, name="cifar-100-python/{}"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as tar:
        for part, arrays in SAMPLES.items():
            content, member = write(*arrays), tarfile.TarInfo(name.format(part))
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
