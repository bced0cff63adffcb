import numpy as np

from fastnn.config import validate
from fastnn.core.arrays import assign
from fastnn.core.backend import get_backend
from fastnn.data import load_preprocessor, open_dataset
from fastnn.data.base import ModelNeeds, Shard
from fastnn.data.catalog import DataSettings

ALONE = Shard()


def opened(needs=None, seed=0, fitted=None, **settings):
    return open_dataset(validate(DataSettings, settings, ("data",)), needs or ModelNeeds(), seed, fitted)


def draw(batches, steps, device="cpu", seed=0):
    """Inputs and targets for each of `steps`, through a replayed graph as in training."""
    backend = get_backend(device)
    key, kept = backend.upload(np.zeros(2, np.int64)), []
    outs = [backend.empty(spec.shape, spec.dtype) for spec in batches.specs.values()]

    def work():
        for out, tensor in zip(outs, batches.batch(key).values(), strict=True):
            assert (tensor.shape, tensor.dtype) == (out.shape, out.dtype)
            assign(out, tensor.array)

    replay = backend.replayable(work)
    try:
        for step in steps:
            backend.write(key, np.array([seed, step]))
            batches.prepare(step)
            replay()
            kept.append([backend.download(out) for out in outs])
    finally:
        batches.close()
    return [np.stack(part) for part in zip(*kept, strict=True)]


def training(dataset, batch_size, steps, device="cpu", seed=0, shard=ALONE):
    return draw(dataset.train_batches(get_backend(device), batch_size, seed, shard), steps, device, seed)


def validation(dataset, batch_size=7, device="cpu", shard=ALONE, split="val"):
    """All of this rank's inputs and targets, without the padding."""
    batches = dataset.eval_batches(split, get_backend(device), batch_size, shard)
    parts = draw(batches, range(len(batches)), device)
    counts = [len(batches.sample_ids(step)) for step in range(len(batches))]
    return [np.concatenate([batch[:count] for batch, count in zip(part, counts, strict=True)]) for part in parts]


def stored_and_loaded(dataset, folder):
    folder.mkdir()
    for name, content in dataset.preprocessor.files().items():
        (folder / name).write_bytes(content)
    return load_preprocessor(folder)


def read_all(preprocessor, *inputs):
    names, batches = zip(*preprocessor.read([str(each) for each in inputs], 4), strict=True)
    return [name for part in names for name in part], np.concatenate(batches)
