"""Tiny decoders, and onnxruntime with their caches passed by hand."""

import functools

import numpy as np
import onnxruntime

import tactica
from benchmarks.decoders import SIZES, decoder

TINY, CAPACITY = SIZES["tiny"], 12


@functools.cache
def stateful(layout, device, precision="fp32"):
    return tactica.build(decoder(layout), None, device, precision, effort=0, state="auto", capacity=CAPACITY)


@functools.cache
def _session(layout):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(decoder(layout).SerializeToString(), options, ["CPUExecutionProvider"])


class Reference:
    def __init__(self, layout, batch):
        self._session, self._batch, self.seen = _session(layout), batch, 0
        shape = batch, TINY.kv_heads, CAPACITY * (layout == "static"), TINY.head
        self.caches = dict.fromkeys(TINY.caches, np.zeros(shape, np.float32))

    def inputs(self, ids):
        """Those of the next call, other than the caches."""
        total = self.seen + ids.shape[1]
        made = {"input_ids": ids, "attention_mask": np.ones((self._batch, total), np.int64)}
        made["position_ids"] = np.tile(np.arange(self.seen, total), (self._batch, 1))
        return {spec.name: made[spec.name] for spec in self._session.get_inputs() if spec.name in made}

    def logits(self, ids):
        logits, *presents = self._session.run(None, self.inputs(ids) | self.caches)
        self.caches, self.seen = dict(zip(self.caches, presents, strict=True)), self.seen + ids.shape[1]
        return logits


def tokens(batch, count, seed=0):
    return np.random.default_rng([seed, batch, count]).integers(TINY.vocabulary, size=(batch, count))


def greedy(layout, prompt, count):
    reference, ids, found = Reference(layout, 1), np.array([prompt]), []
    for _ in range(count):
        ids = reference.logits(ids)[:, -1:].argmax(-1)
        found.append(ids.item())
    return found
